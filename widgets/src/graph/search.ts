import { type BySide, type GraphDoc, type Selection, SIDES } from "../documents";

export interface Hit extends Selection {
  op: string;
  /** What matched, if it is neither the name nor the op. */
  where: string;
}

function find(graphs: BySide<GraphDoc | null>, matches: (text: string) => boolean): Hit[] {
  const best: Hit[] = [];
  const rest: Hit[] = [];
  for (const side of SIDES.toReversed()) {
    const graph = graphs[side];
    for (const { name, op, scope, inputs, outputs } of graph?.nodes ?? []) {
      if (matches(op) || matches(name)) {
        best.push({ side, name, op, where: scope ?? "" });
        continue;
      }
      // A computed value is found at the node that makes it, and any other at those that use it.
      const fed = inputs
        .flatMap((at) => graph?.values[at] ?? [])
        .filter((v) => v.kind === "weight" || v.kind === "input");
      const texts = [
        ...outputs.map((at) => graph?.values[at]?.name),
        ...fed.map((v) => v.name),
        scope,
      ];
      const where = texts.find((text) => text && matches(text));
      if (where) rest.push({ side, name, op, where });
    }
  }
  return [...best, ...rest];
}

/** Text is matched as it is. It is read as a regex between slashes, or if that finds nothing. */
export function search(graphs: BySide<GraphDoc | null>, query: string): Hit[] {
  const text = query.trim();
  if (!text) return [];
  const wanted = text.toLowerCase();
  const explicit = /^\/(.+)\/$/.exec(text)?.[1];
  const literal = find(graphs, (candidate) => candidate.toLowerCase().includes(wanted));
  if (literal.length) return literal;
  try {
    const pattern = new RegExp(explicit ?? text, "i");
    return find(graphs, (candidate) => pattern.test(candidate));
  } catch {
    return [];
  }
}
