/** Which items of a pane stay in float32, and the request that changes it. */

import type { Side } from "../documents";
import type { Item, Tree } from "../graph/tree";
import type { NodeDoc } from "../protocol";
import type { Store } from "../store";

export type Pin = "on" | "some" | "off";

/** A node of the exported graph has no origins but itself. */
export const exportedNames = (tree: Tree, node: NodeDoc): string[] =>
  node.origins ?? (tree.doc.name === "exported" ? [node.name] : []);

/** For each item, how much of it is blocked. Null while there is no precision stage. */
export function pins(store: Store, tree: Tree): Map<Item, Pin> | null {
  const lowering = store.docs.state.value?.lowering;
  if (!lowering) return null;
  const blocked = new Set(lowering.blocked);
  const found = new Map<Item, Pin>();
  for (const node of tree.doc.nodes.filter(({ constant }) => !constant)) {
    const names = exportedNames(tree, node);
    if (!names.length) continue;
    const own = names.some((name) => blocked.has(name)) ? "on" : "off";
    for (let item: Item | null | undefined = tree.items.get(node.name); item; item = item.parent) {
      found.set(item, (found.get(item) ?? own) === own ? own : "some");
    }
  }
  return found;
}

/** A scope goes by its own name, which outlasts another export. */
export function togglePin(store: Store, side: Side, item: Item) {
  const tree = store.trees[side].value;
  if (!tree) return;
  const within = (at: Item): string[] => [
    ...(at.node ? exportedNames(tree, at.node) : []),
    ...at.children.flatMap(within),
  ];
  const entries = item.box?.kind === "scope" ? [item.box.id] : within(item);
  store.viewports.touch();
  store.ask("block", { entries, on: pins(store, tree)?.get(item) !== "on" });
}
