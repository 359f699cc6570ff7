import { expect, test } from "vitest";
import { buildTree } from "../src/graph/tree";
import type { Level } from "../src/layout/level";
import { layOutScene } from "../src/layout/scene";
import type { GraphDoc } from "../src/protocol";
import { layOut } from "./graphs";

/** `past.N` → Neg, in two boxes that lie in a third → one Sum → y */
function wide(count: number): GraphDoc {
  const all = Array.from({ length: count }, (_, at) => at);
  const names = [...all.map((at) => `past.${at}`), ...all.map((at) => `v${at}`), "y"];
  return {
    count: count + 1,
    nodes: [
      ...all.map((at) => ({
        name: `neg${at}`,
        op: "Neg",
        inputs: [at],
        outputs: [count + at],
        box: 1 + (at % 2),
      })),
      { name: "sum", op: "Sum", inputs: all.map((at) => count + at), outputs: [2 * count] },
    ],
    values: names.map((name, at) => ({ name, type: at < count ? 0 : 1 })),
    types: (["input", "activation"] as const).map((kind) => ({ kind, shape: [2] })),
    boxes: [
      { id: "outer", label: "outer", kind: "block" },
      { id: "even", label: "even", kind: "block", parent: 0 },
      { id: "odd", label: "odd", kind: "block", parent: 0 },
    ],
    sources: [],
    inputs: all,
    outputs: [2 * count],
  };
}

test("many inputs fold by name, and a few stay as they are", () => {
  const inputs = (count: number) =>
    buildTree(wide(count)).root.children.filter((item) => item.kind === "input");
  expect(inputs(16)).toHaveLength(16);
  expect(inputs(600).map((item) => item.label)).toEqual(["600 × past.*"]);
});

test("values that cross a wall together share a port, and none is lost", async () => {
  const levels: Level[] = [];
  const { edges } = await layOutScene(buildTree(wide(600)), new Set(["box:outer"]), (level) => {
    levels.push(level, ...Object.values(level.inner ?? {}));
    return layOut(level);
  });
  expect(Math.max(...levels.map((level) => level.sizes.length))).toBeLessThan(8);
  for (const value of [0, 599, 600, 1199]) {
    const pieces = edges.filter((edge) => edge.values.includes(value));
    pieces.sort((a, b) => a.top - b.top);
    expect(pieces.map((piece) => piece.arrow)).toEqual([false, true]);
    const end = /([\d.]+),[\d.]+V[\d.]+$/.exec(pieces[0]?.path ?? "");
    const start = /^M([\d.]+),/.exec(pieces[1]?.path ?? "");
    expect(Number(start?.[1])).toBeCloseTo(Number(end?.[1]));
  }
});
