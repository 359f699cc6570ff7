import { instance } from "@viz-js/viz";
import { type Level, nestedLayout } from "../src/layout/level";
import type { DiffDoc, GraphDoc, NodeDoc } from "../src/protocol";

const graphviz = await instance();
const nested = nestedLayout((dot) => graphviz.renderString(dot, { format: "json0" }));
export const layOut = async (level: Level) => nested(level);

/** x → [block: Conv(w) → [inner: Sin → Cos]] → [alone: Relu] → Add(x) → y */
export function residual(): GraphDoc {
  const node = (op: string, inputs: number[], output: number, box?: number): NodeDoc => ({
    name: op.toLowerCase(),
    op,
    inputs,
    outputs: [output],
    box,
    origins: [op.toLowerCase()],
  });
  const names = ["x", "w", "a", "b", "c", "d", "y"];
  return {
    name: "exported",
    count: 5,
    nodes: [
      node("Conv", [0, 1], 2, 0),
      node("Sin", [2], 3, 1),
      node("Cos", [3], 4, 1),
      node("Relu", [4], 5, 2),
      node("Add", [5, 0], 6),
    ],
    values: names.map((name, at) => ({ name, type: Math.min(at, 2) })),
    types: (["input", "weight", "activation"] as const).map((kind) => ({ kind, shape: [2, 3] })),
    boxes: [
      { id: "block", label: "block", kind: "scope" },
      { id: "block.inner", label: "inner", kind: "scope", parent: 0 },
      { id: "alone", label: "alone", kind: "scope" },
    ],
    sources: [],
    inputs: [0],
    outputs: [6],
  };
}

/** The same, with Sin and Cos fused and Relu gone. */
export function fused(): GraphDoc {
  const graph = residual();
  const [conv, , , , add] = graph.nodes as NodeDoc[];
  const wave = {
    name: "wave",
    op: "Wave",
    inputs: [2],
    outputs: [5],
    box: 1,
    origins: ["sin", "cos"],
  };
  return {
    ...graph,
    name: "optimized",
    nodes: [conv, wave, add] as NodeDoc[],
  };
}

export const FUSED_DIFF: DiffDoc = {
  left: { sin: "removed", cos: "removed", relu: "removed" },
  right: { wave: "added" },
};
