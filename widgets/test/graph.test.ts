import { expect, test } from "vitest";
import { figure, shapeText, typeText } from "../src/format";
import { Lineage } from "../src/graph/lineage";
import { search } from "../src/graph/search";
import { buildTree } from "../src/graph/tree";
import { FUSED_DIFF, fused, residual } from "./graphs";

test("weights fold into their node, and a scope of one node into a note", () => {
  const { root, items } = buildTree(residual());
  expect(root.children.map((child) => child.label)).toEqual(["x", "block", "Relu", "Add", "y"]);
  expect([items.get("conv")?.detail, items.get("relu")?.note]).toEqual(["⟨2×3⟩", "alone"]);
});

test("an edge is cut at each wall that it crosses", () => {
  const { items } = buildTree(residual());
  const inner = items.get("cos")?.parent;
  const leaving = [inner, inner?.parent, inner?.parent?.parent].map((box) =>
    box?.links.find((link) => link.value === 4),
  );
  expect(leaving.map((link) => [link?.from?.label, link?.to?.label])).toEqual([
    ["Cos", undefined],
    ["inner", undefined],
    ["block", "Relu"],
  ]);
});

test("changes come in the exported order, and a fusion counts once", () => {
  const lineage = new Lineage(residual(), fused(), FUSED_DIFF);
  expect(lineage.changes).toEqual([
    { side: "right", name: "wave" },
    { side: "left", name: "relu" },
  ]);
  expect(lineage.counterparts({ side: "left", name: "cos" })).toEqual(["wave"]);
  expect(lineage.stateOf("left", "constructor")).toBeUndefined();
});

test("two later graphs correspond through the exported nodes that they share", () => {
  const middle = residual();
  middle.name = "onnxscript";
  for (const node of middle.nodes) node.name = `new_${node.name}`;
  const lineage = new Lineage(fused(), middle, null);
  expect(lineage.counterparts({ side: "left", name: "wave" })).toEqual(["new_sin", "new_cos"]);
  expect(lineage.counterparts({ side: "right", name: "new_cos" })).toEqual(["wave"]);
  expect(lineage.counterparts({ side: "right", name: "new_relu" })).toEqual([]);
});

const found = (graphs: Parameters<typeof search>[0], query: string) =>
  search(graphs, query).hits.map((hit) => hit.name);

test("search takes text and regexes, and says what is wrong with a broken one", () => {
  const graphs = { left: residual() };
  expect(found(graphs, "CO")).toEqual(["conv", "cos"]);
  expect(found(graphs, "/^(sin|add)$/")).toEqual(["sin", "add"]);
  expect(found(graphs, "w")).toEqual(["conv"]);
  expect(search(graphs, "/(/")).toEqual({
    hits: [],
    problem: "Not a valid regex: unterminated group.",
  });
  expect(search(graphs, "/tanh/")).toEqual({ hits: [] });
});

test("an op is found before a name that holds it, and in the model's order", () => {
  const node = (name: string, op: string, origin: string) => ({
    name,
    op,
    inputs: [],
    outputs: [],
    origins: [origin],
  });
  const nodes = [
    node("MatMulAddFusion", "Gemm", "conv"),
    node("bias", "BiasAdd", "conv"),
    node("late", "Add", "relu"),
    node("early", "Add", "sin"),
  ];
  expect(found({ left: residual(), right: { ...fused(), nodes } }, "Add")).toEqual([
    "early",
    "late",
    "add",
    "bias",
    "MatMulAddFusion",
  ]);
});

test.each([
  ["left", "conv", "wave", "relu"],
  ["right", "conv", "wave", "relu"],
  ["left", "sin", "relu", "relu"],
  ["right", "wave", "relu", "relu"],
  ["left", "relu", "wave", "wave"],
  ["right", "add", "wave", "relu"],
] as const)("from %s %s the next change is %s, and the previous %s", (side, name, ...wanted) => {
  const lineage = new Lineage(residual(), fused(), FUSED_DIFF);
  const steps = ([1, -1] as const).map((by) => lineage.changeFrom({ side, name }, by)?.name);
  expect(steps).toEqual(wanted);
});

test("the next change from an unchanged node is the one after it, and not the first", () => {
  const diff = { left: { conv: "changed", add: "changed" }, right: {} } as const;
  const lineage = new Lineage(
    residual(),
    { ...residual(), name: "optimized" },
    {
      ...diff,
      right: diff.left,
    },
  );
  expect(lineage.changeFrom({ side: "right", name: "cos" }, 1)?.name).toBe("add");
  expect(lineage.changeFrom({ side: "left", name: "cos" }, -1)?.name).toBe("conv");
});

test("figures and types are short", () => {
  expect([0.12345, 123456.7, 7, "nan", null].map(figure)).toEqual([
    "0.123",
    "1.2e+5",
    "7",
    "NaN",
    "–",
  ]);
  expect(["bfloat16", "uint8", "int64"].map((dtype) => typeText(dtype, [1]))).toEqual([
    "bf16[1]",
    "u8[1]",
    "i64[1]",
  ]);
  expect(shapeText({ name: "", kind: "input", shape: ["batch_size", "sequence_length", 8] })).toBe(
    "batch×seq×8",
  );
});
