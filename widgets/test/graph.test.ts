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

test("search takes text and regexes, and survives a broken regex", () => {
  const found = (query: string) => search({ left: residual() }, query).map((hit) => hit.name);
  expect(found("CO")).toEqual(["conv", "cos"]);
  expect(found("/^(sin|add)$/")).toEqual(["sin", "add"]);
  expect(found("w")).toEqual(["conv"]);
  expect(found("(")).toEqual([]);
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
