import { expect, test } from "vitest";
import { buildTree } from "../src/graph/tree";
import { layOutScene, visible } from "../src/layout/scene";
import { contains, follow, zoomed } from "../src/panes/camera";
import { layOut, residual } from "./graphs";

const allOpen = new Set(["box:block", "box:block.inner"]);

test("every item lies inside its box and clear of its siblings", async () => {
  const { placed } = await layOutScene(buildTree(residual()), allOpen, layOut);
  expect(placed.size).toBe(9);
  for (const a of placed.values()) {
    const box = a.item.parent && placed.get(a.item.parent);
    if (box) expect(contains(box, a)).toBe(true);
    for (const b of [...placed.values()].filter(
      (b) => b !== a && b.item.parent === a.item.parent,
    )) {
      const apart =
        a.x + a.width <= b.x ||
        b.x + b.width <= a.x ||
        a.y + a.height <= b.y ||
        b.y + b.height <= a.y;
      expect(apart).toBe(true);
    }
  }
});

test("the pieces of an edge meet at the walls", async () => {
  const { edges } = await layOutScene(buildTree(residual()), allOpen, layOut);
  const pieces = edges.filter((edge) => edge.values.includes(4)).sort((a, b) => a.top - b.top);
  expect(pieces.map((piece) => piece.arrow)).toEqual([false, false, true]);
  for (const [at, next] of pieces.slice(1).entries()) {
    const end = /([\d.]+),[\d.]+V([\d.]+)$/.exec(pieces[at]?.path ?? "");
    const start = /^M([\d.]+),([\d.]+)/.exec(next.path);
    for (const axis of [1, 2]) expect(Number(start?.[axis])).toBeCloseTo(Number(end?.[axis]));
  }
});

test("a hidden node is stood for by its closed box", async () => {
  const scene = await layOutScene(buildTree(residual()), new Set(), layOut);
  expect(visible(scene, scene.tree.items.get("sin"))?.item.label).toBe("block");
});

test("zooming holds the point under the pointer, and following takes the nearest pair", () => {
  const after = zoomed({ x: 10, y: 0, zoom: 1 }, 2, { x: 100, y: 0 });
  expect(after.x + 100 / after.zoom).toBeCloseTo(110);
  const at = (y: number) => ({ x: 0, y });
  expect(
    follow(at(1005), [
      [at(0), at(0)],
      [at(1000), at(300)],
    ]).y,
  ).toBeCloseTo(305, 1);
});
