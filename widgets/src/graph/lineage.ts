/** How the nodes of the two panes correspond: through the exported nodes that they came from. */

import { entry, type NodeState, otherSide, type Selection, type Side } from "../documents";
import type { DiffDoc, GraphDoc } from "../protocol";

interface Descent {
  origins: Map<string, string[]>;
  /** By exported node. */
  heirs: Map<string, string[]>;
}

/** A switch leaves the left graph as it is. */
const descents = new WeakMap<GraphDoc, Descent>();

function descentOf(graph: GraphDoc | null): Descent {
  const known = graph && descents.get(graph);
  if (known) return known;
  const { origins, heirs }: Descent = { origins: new Map(), heirs: new Map() };
  if (graph) descents.set(graph, { origins, heirs });
  for (const node of graph?.nodes ?? []) {
    const own = graph?.name === "exported" ? [node.name] : (node.origins ?? []);
    origins.set(node.name, own);
    for (const origin of own) {
      if (!heirs.get(origin)?.push(node.name)) heirs.set(origin, [node.name]);
    }
  }
  return { origins, heirs };
}

export class Lineage {
  private readonly descent: Record<Side, Descent>;
  /** For each left node, how many changes come before it. */
  private readonly passed = new Map<string, number>();
  private listed?: Selection[];

  constructor(
    private readonly left: GraphDoc | null,
    private readonly right: GraphDoc | null,
    private readonly diff: DiffDoc | null,
  ) {
    this.descent = { left: descentOf(left), right: descentOf(right) };
  }

  /** Every difference, in the left graph's order. The first picture needs only the first few. */
  private *eachChange(): Generator<Selection, void> {
    const seen = { left: new Set<string>(), right: new Set<string>() };
    const isNew = (side: Side, name: string) =>
      !seen[side].has(name) && this.stateOf(side, name) && seen[side].add(name);
    for (const { name, constant } of (this.diff && this.left?.nodes) ?? []) {
      this.passed.set(name, seen.left.size + seen.right.size);
      if (constant) continue;
      const heirs = this.counterparts({ side: "left", name });
      if (!heirs.length && isNew("left", name)) yield { side: "left", name };
      for (const heir of heirs) if (isNew("right", heir)) yield { side: "right", name: heir };
    }
    for (const { name, constant } of this.right?.nodes ?? [])
      if (!constant && isNew("right", name)) yield { side: "right", name };
  }

  get changes(): Selection[] {
    this.listed ??= [...this.eachChange()];
    return this.listed;
  }

  get hasChanges(): boolean {
    return !this.eachChange().next().done;
  }

  /** The nodes of the other pane that this one came from, or became. */
  counterparts({ side, name }: Selection): string[] {
    const { heirs } = this.descent[otherSide(side)];
    const origins = this.descent[side].origins.get(name) ?? [];
    if (origins.length === 1) return heirs.get(origins[0] as string) ?? [];
    return [...new Set(origins.flatMap((origin) => heirs.get(origin) ?? []))];
  }

  /** The change that follows or precedes a node, which need not be a change itself. */
  changeFrom(from: Selection | null, by: 1 | -1): Selection | undefined {
    const { changes } = this;
    if (!from) return changes.at(by > 0 ? 0 : -1);
    const twins = this.counterparts(from);
    const own = from.side === "right" || !twins.length ? [from.name] : twins;
    const side = twins.length ? "right" : from.side;
    const isOwn = (change: Selection) => change.side === side && own.includes(change.name);
    const at = by > 0 ? changes.findLastIndex(isOwn) : changes.findIndex(isOwn);
    const passed = this.passed.get((from.side === "left" ? from.name : twins[0]) ?? "") ?? 0;
    return changes.at((at >= 0 ? at + by : by > 0 ? passed : passed - 1) % changes.length);
  }

  stateOf(side: Side, name: string): NodeState | undefined {
    return entry(this.diff?.[side], name);
  }

  /** Where the first picture opens: at the first fusion, or else at the first change. */
  get mostTelling(): Selection | undefined {
    for (const change of this.eachChange())
      if (change.side === "right" && this.counterparts(change).length > 1) return change;
    return this.changes[0];
  }
}
