/** What is open, and what is in the middle, before the user has touched anything. */

import { type Selection, SIDES, type Side } from "../documents";
import type { Item, Tree } from "../graph/tree";

const SMALL_GRAPH = 24;

/** A training step opens on the first of its largest activations. */
export function mostKept(trees: (Tree | null)[]): Selection | undefined {
  const at = trees.findLastIndex((tree) => tree?.doc.training);
  const kept = Object.entries(trees[at]?.doc.training?.kept ?? {});
  const [name] = kept.reduce((a, b) => (b[1] > a[1] ? b : a), ["", 0]);
  return name ? { side: SIDES[at] as Side, name } : undefined;
}

/** All of a small graph, and of any other the boxes that hold the whole of it. */
export function openAtFirst(trees: (Tree | null)[]): string[] {
  const [left] = trees;
  const all = (item: Item): string[] => [...item.keys, ...item.children.flatMap(all)];
  if (left && left.root.size <= SMALL_GRAPH)
    return trees.flatMap((tree) => (tree ? all(tree.root) : []));
  const keys = [];
  let main = left?.root;
  while (main?.children.filter((child) => child.size).length === 1) {
    main = main.children.find((child) => child.size);
    keys.push(...(main?.box ? main.keys : []));
  }
  return keys;
}

/** Another target, mode or provider brings other nodes or boxes, so no old place is worth keeping. */
export function isAnotherExport(old: Tree | null, now: Tree | null): boolean {
  if (old === now || old?.doc.name !== "exported" || now?.doc.name !== "exported") return false;
  const isBoxed = (tree: Tree) => tree.doc.boxes.some((box) => box.kind === "partition");
  if (isBoxed(old) !== isBoxed(now)) return true;
  return 2 * now.doc.nodes.filter(({ name }) => old.nodes.has(name)).length < now.nodes.size;
}
