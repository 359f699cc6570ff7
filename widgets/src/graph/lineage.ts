/** How the nodes of the two graphs correspond. */

import { entry, type GraphDoc, type NodeState, type Selection, type Side } from "../documents";

export class Lineage {
  private readonly related: Record<Side, Map<string, string[]>>;
  /** Every difference, in the exported graph's order. */
  readonly changes: Selection[];

  constructor(
    exported: GraphDoc | null,
    private readonly optimized: GraphDoc | null,
  ) {
    const right = optimized?.nodes ?? [];
    const heirs = new Map<string, string[]>();
    for (const node of right) {
      for (const origin of node.origins ?? []) {
        if (!heirs.get(origin)?.push(node.name)) heirs.set(origin, [node.name]);
      }
    }
    this.related = {
      exported: heirs,
      optimized: new Map(right.map((node) => [node.name, node.origins ?? []])),
    };

    const changes = new Map<string, Selection>();
    const note = (side: Side, name: string) => {
      if (this.stateOf(side, name)) changes.set(`${side}:${name}`, { side, name });
    };
    for (const { name } of exported?.nodes.filter((node) => !node.constant) ?? []) {
      if (!heirs.has(name)) note("exported", name);
      for (const heir of heirs.get(name) ?? []) note("optimized", heir);
    }
    for (const node of right.filter((node) => !node.constant)) note("optimized", node.name);
    this.changes = [...changes.values()];
  }

  /** The nodes of the other graph that this one came from, or became. */
  counterparts({ side, name }: Selection): string[] {
    return this.related[side].get(name) ?? [];
  }

  stateOf(side: Side, name: string): NodeState | undefined {
    return entry(this.optimized?.[`${side}States`], name);
  }

  /** Where the first picture opens: at the first fusion, or else at the first change. */
  get mostTelling(): Selection | undefined {
    const isFusion = (change: Selection) =>
      change.side === "optimized" && this.counterparts(change).length > 1;
    return this.changes.find(isFusion) ?? this.changes[0];
  }
}
