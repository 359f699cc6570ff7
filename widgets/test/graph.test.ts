import { expect, test } from "vitest";
import { figure, shapeText, typeText } from "../src/format";
import { Lineage } from "../src/graph/lineage";
import { search } from "../src/graph/search";
import { buildTree } from "../src/graph/tree";
import { fused, residual } from "./graphs";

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
  const lineage = new Lineage(residual(), fused());
  expect(lineage.changes).toEqual([
    { side: "optimized", name: "wave" },
    { side: "exported", name: "relu" },
  ]);
  expect(lineage.counterparts({ side: "exported", name: "cos" })).toEqual(["wave"]);
  expect(lineage.stateOf("exported", "constructor")).toBeUndefined();
});

test("search takes text and regexes, and survives a broken regex", () => {
  const found = (query: string) => search({ exported: residual() }, query).map((hit) => hit.name);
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
