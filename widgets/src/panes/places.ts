/** Finding one place in two scenes: the two panes', or one pane's before and after a change. */

import type { Lineage } from "../graph/lineage";
import type { Item, Tree } from "../graph/tree";
import type { Level, LevelLayout } from "../layout/level";
import { layOutScene, type Placed, type Scene } from "../layout/scene";
import { type Camera, centreOf, type Point, topOf } from "./camera";

/** An optimizer names its nodes anew under each setting, so a node is known by what it came from. */
const identity = ({ node, key }: Item): string =>
  node?.origins?.length ? `${node.op} ${node.origins}` : key;

/** The camera that keeps the item with the key `held`, or else the most central, where it was. */
export function carry(camera: Camera, from: Scene, to: Scene, held: string | null = null): Camera {
  const keyOf = from.tree === to.tree ? (item: Item) => item.key : identity;
  const now = new Map([...to.placed.values()].map((placed) => [keyOf(placed.item), placed]));
  const distance = (placed: Placed) =>
    placed.item.key === held ? -1 : Math.hypot(topOf(placed).x - camera.x, placed.y - camera.y);
  // Nodes that share an identity are told apart by their key alone.
  const byKey = new Map([...to.placed.values()].map((placed) => [placed.item.key, placed]));
  const twinOf = ({ item }: Placed) => {
    const named = byKey.get(item.key);
    return named && keyOf(named.item) === keyOf(item) ? named : now.get(keyOf(item));
  };
  const kept = [...from.placed.values()].filter(twinOf);
  const old = kept.reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), kept[0]);
  const moved = old && twinOf(old);
  if (!old || !moved) return camera;
  const [dx, dy] = [topOf(moved).x - topOf(old).x, moved.y - old.y];
  return { x: camera.x + dx, y: camera.y + dy, zoom: camera.zoom };
}

/** Finds what the left scene draws in the place of an item of the right tree. */
function leftTwins(left: Scene, lineage: Lineage): (item: Item) => Placed | undefined {
  const byKey = new Map<string, Placed>();
  for (const placed of left.placed.values())
    for (const key of placed.item.keys) byKey.set(key, placed);
  return ({ node, keys }) =>
    byKey.get(
      node
        ? `node:${lineage.counterparts({ side: "right", name: node.name }).at(-1)}`
        : `${keys[0]}`,
    );
}

/** Places that are the same in both scenes: left first. */
export function pairsOf(left: Scene, right: Scene, lineage: Lineage): [Point, Point][] {
  const twinOf = leftTwins(left, lineage);
  return [...right.placed.values()].flatMap((placed): [Point, Point][] => {
    const twin = twinOf(placed.item);
    return twin ? [[topOf(twin), topOf(placed)]] : [];
  });
}

/** The left scene comes first, since the right one takes the order of its siblings from it. */
export async function layOutBoth(
  [left, right]: (Tree | null)[],
  open: ReadonlySet<string>,
  lineage: Lineage,
  layOut: (level: Level) => Promise<LevelLayout>,
): Promise<(Scene | null)[]> {
  const first = left ? await layOutScene(left, open, layOut) : null;
  const twinOf = first && leftTwins(first, lineage);
  const across = (item: Item) => {
    const twin = twinOf?.(item);
    return twin && centreOf(twin).x;
  };
  return [first, right ? await layOutScene(right, open, layOut, across) : null];
}
