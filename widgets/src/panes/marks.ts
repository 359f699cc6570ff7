/** What is painted onto the items of a pane: the diff, and the open panel's overlay. */

import { entry, type NodeState, type Side } from "../documents";
import { bytes, figure, seconds } from "../format";
import type { Lineage } from "../graph/lineage";
import type { Item, Tree } from "../graph/tree";
import { itemOf } from "../partitions/lookup";
import { shownMisses, tagOf } from "../passes/misses";
import type { Store } from "../store";

export interface Mark {
  tone: "heat" | "wrong" | "lit" | "stop" | "plain";
  /** From 0 to 1. */
  strength: number;
  text: string;
}

export type Tally = Record<NodeState | "offDevice", number>;

/** For each item, a figure over the nodes that it holds. */
function gather(
  tree: Tree,
  figures: Iterable<[string, number]>,
  join: (a: number, b: number) => number,
) {
  const totals = new Map<Item, number>();
  for (const [name, amount] of figures) {
    for (let item: Item | null | undefined = tree.items.get(name); item; item = item.parent) {
      totals.set(item, join(totals.get(item) ?? 0, amount));
    }
  }
  return totals;
}

/** Counts an item's nodes when it is first asked for, since few items are ever drawn. */
export function tallies(tree: Tree, side: Side, lineage: Lineage): (item: Item) => Tally {
  const found = new Map<Item, Tally>();
  function add({ node, children }: Item, tally: Tally): Tally {
    const state = node && lineage.stateOf(side, node.name);
    if (state) tally[state]++;
    if (node && entry(tree.doc.offDevice, node.name)) tally.offDevice++;
    for (const child of children) add(child, tally);
    return tally;
  }
  return (item) => {
    const tally = found.get(item) ?? add(item, { added: 0, changed: 0, removed: 0, offDevice: 0 });
    found.set(item, tally);
    return tally;
  };
}

/** What waits for the backward pass, what is made again, and where gradients stop. */
function trainingMarks(tree: Tree): Map<Item, Mark> {
  const { kept = {}, stops = {}, frozen = {}, repeats = {} } = tree.doc.training ?? {};
  const sum = (figures: [string, number][]) => gather(tree, figures, (a, b) => a + b);
  const tally = (record: object) => sum(Object.keys(record).map((name) => [name, 1]));
  const held = sum(Object.entries(kept));
  const largest = Object.values(kept).reduce((a, b) => Math.max(a, b), 1);
  const marks = new Map<Item, Mark>();
  for (const [item] of tally(frozen))
    if (item.node) marks.set(item, { tone: "stop", strength: 0, text: "frozen" });
  for (const [item, total] of tally(repeats)) {
    const text = item.node ? "recomputed" : `${total} recomputed`;
    marks.set(item, { tone: "lit", strength: 0.3, text });
  }
  for (const [item, total] of held) {
    const strength = 0.7 * Math.sqrt(total / (item.node ? largest : (held.get(tree.root) ?? 1)));
    marks.set(item, { tone: "heat", strength, text: `keeps ${bytes(total)}` });
  }
  for (const [item] of tally(stops)) {
    const text = [marks.get(item)?.text, "⊘ gradient stops"].filter(Boolean).join(" · ");
    marks.set(item, { tone: "stop", strength: item.node ? 0.3 : 0, text });
  }
  return marks;
}

function partitionTimes(store: Store, tree: Tree): Map<Item, Mark> {
  const marks = new Map<Item, Mark>();
  for (const part of store.docs.partitions.value?.parts ?? []) {
    const item = part.seconds === null ? undefined : itemOf(tree, part);
    if (item) marks.set(item, { tone: "plain", strength: 0, text: seconds(part.seconds ?? 0) });
  }
  return marks;
}

/** The exported nodes that stopped a pattern. */
function missMarks(store: Store, tree: Tree): Map<Item, Mark> {
  const misses = tree.doc.name === "exported" ? shownMisses(store).reverse() : [];
  const tags = new Map(misses.flatMap((miss) => miss.nodes.map((name) => [name, tagOf(miss)])));
  const totals = gather(
    tree,
    [...tags.keys()].map((name) => [name, 1]),
    (a, b) => a + b,
  );
  return new Map(
    [...totals].map(([item, total]): [Item, Mark] => {
      const own = item.node && tags.get(item.node.name);
      const text = own ?? `${total} near ${total === 1 ? "miss" : "misses"}`;
      return [item, { tone: "heat", strength: own ? 0.6 : 0.15, text }];
    }),
  );
}

export function overlay(store: Store, tree: Tree, side: Side): Map<Item, Mark> {
  const marks = (totals: Map<Item, number>, mark: (total: number, item: Item) => Mark) =>
    new Map([...totals].map(([item, total]) => [item, mark(total, item)]));
  const tab = store.tab.value;
  if (tab === "Profile") {
    const rows = store.bySide(store.docs.profile.value)[side]?.nodes ?? [];
    const own = rows.filter((row) => tree.nodes.get(row.name)?.step !== undefined);
    const totals = gather(
      tree,
      own.map((row) => [row.name, row.seconds]),
      (a, b) => a + b,
    );
    const [slowest, whole] = [rows[0]?.seconds || 1, totals.get(tree.root) || 1];
    return marks(totals, (total, item) => ({
      tone: "heat",
      strength: Math.sqrt(total / (item.node ? slowest : whole)),
      text: seconds(total) + (item.box?.kind === "partition" ? " on the CPU" : ""),
    }));
  }
  if (tab === "Changes" || tab === "Run")
    return new Map([...missMarks(store, tree), ...partitionTimes(store, tree)]);
  if (tab === "Compare") {
    const rows = store.bySide(store.docs.compare.value)[side]?.rows ?? [];
    const errors = rows.map((row): [string, number] => [
      row.node ?? "",
      row.status === "wrong" ? Infinity : typeof row.relative === "number" ? row.relative : 0,
    ]);
    return marks(gather(tree, errors, Math.max), (error) =>
      error === Infinity
        ? { tone: "wrong", strength: 1, text: "✕ wrong" }
        : {
            tone: "heat",
            strength: Math.min(1, Math.max(0, 1 + Math.log10(error) / 7)),
            text: error ? figure(error) : "exact",
          },
    );
  }
  if (tab === "Tune" && tree.doc.name === "exported") {
    const effects = (store.docs.tune.value?.optimized?.layers ?? []).flatMap(({ nodes, effect }) =>
      nodes.map((name): [string, number] => [name, typeof effect === "number" ? effect : Infinity]),
    );
    const totals = gather(tree, effects, Math.max);
    return marks(totals, (effect) => ({
      tone: "heat",
      strength: effect === Infinity ? 1 : effect / (totals.get(tree.root) || 1),
      text: figure(effect === Infinity ? "inf" : effect),
    }));
  }
  if (tab === "Recompute") return trainingMarks(tree);
  const lit = store.lit.value;
  if (tab !== "Memory" || lit?.side !== side) return partitionTimes(store, tree);
  const counts = gather(
    tree,
    lit.names.map((name) => [name, 1]),
    (a, b) => a + b,
  );
  return marks(counts, (total, item) => ({
    tone: "lit",
    strength: 1,
    text: item.node ? "in cluster" : `${total} in cluster`,
  }));
}
