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

test("siblings in a row stand in the order that is asked for, whichever that is", async () => {
  for (const order of [
    [0, 1, 2],
    [0, 2, 1],
    [1, 0, 2],
    [1, 2, 0],
    [2, 0, 1],
    [2, 1, 0],
  ]) {
    // A source feeds three siblings. Two of them meet before the third joins.
    const edges: [number, number][] = [
      [3, 0],
      [3, 1],
      [3, 2],
      [0, 4],
      [1, 4],
      [4, 5],
      [2, 6],
      [6, 5],
    ];
    const sizes = Array.from({ length: 7 }, (): [number, number] => [100, 30]);
    const { nodes, routes } = await layOut({ sizes, top: [], bottom: [], edges, order });
    const xs = nodes.slice(0, 3).map(({ x }) => x);
    expect(xs.map((x) => xs.filter((other) => other < x).length)).toEqual(order);
    expect(routes).toHaveLength(edges.length);
  }
});

test("a shape is written on an edge where it is new, and not again along a chain", async () => {
  const graph = residual();
  const labelOf = async (value: number) => {
    const { edges } = await layOutScene(buildTree(graph), allOpen, layOut);
    return edges.find((edge) => edge.label && edge.values.includes(value))?.label?.text;
  };
  expect([await labelOf(3), await labelOf(4)]).toEqual(["2×3", undefined]);
  graph.values[4] = { name: "c", type: graph.types.push({ kind: "activation", shape: [6] }) - 1 };
  expect(await labelOf(4)).toBe("6");
});
