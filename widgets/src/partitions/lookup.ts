/** Which partition a node or a drawn item belongs to. */

import type { Selection } from "../documents";
import type { Item, Tree } from "../graph/tree";
import type { PartitionDoc } from "../protocol";
import type { Store } from "../store";

export function partitionAt(store: Store, at: Selection | null): PartitionDoc | undefined {
  const graph = at && store.graphOn(at.side);
  if (!at || (graph !== "exported" && graph !== "optimized")) return undefined;
  const members = graph === "exported" ? "nodes" : "steps";
  return store.docs.partitions.value?.parts.find((part) => part[members].includes(at.name));
}

/** The box or the single node that stands for a partition, if one does. */
export function itemOf(tree: Tree, part: PartitionDoc): Item | undefined {
  const names = tree.doc.name === "optimized" ? part.steps : part.nodes;
  const first = tree.items.get(names[0] ?? "");
  for (let item: Item | null | undefined = first; item; item = item.parent) {
    if (item.box?.id === part.name) return item;
  }
  return names.length === 1 ? first : undefined;
}
