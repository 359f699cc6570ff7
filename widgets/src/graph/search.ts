import { type BySide, type Selection, SIDES, type Side } from "../documents";
import type { GraphDoc } from "../protocol";

export interface Hit extends Selection {
  op: string;
  /** What matched, if it is neither the name nor the op. */
  where: string;
}

interface Entry {
  hit: Hit;
  /** What else finds the node: a computed value at its maker, any other at its users. */
  others: string[];
  /** Lower case, for the node itself and for `others`. */
  own: string;
  rest: string;
}

const indexes = new WeakMap<GraphDoc, Entry[]>();

/** Made once for each graph, so that a key press only looks through strings. */
export function indexOf(graph: GraphDoc, side: Side): Entry[] {
  const index =
    indexes.get(graph) ??
    graph.nodes.map(({ name, op, scope = "", inputs, outputs }) => {
      const others = outputs.map((at) => graph.values[at]?.name ?? "");
      for (const at of inputs) {
        const value = graph.values[at];
        if (value?.kind === "weight" || value?.kind === "input") others.push(value.name);
      }
      others.push(scope);
      return {
        hit: { side, name, op, where: scope },
        others,
        own: `${op}\n${name}`.toLowerCase(),
        rest: others.join("\n").toLowerCase(),
      };
    });
  indexes.set(graph, index);
  return index;
}

function find(
  graphs: BySide<GraphDoc | null>,
  isOwn: (entry: Entry) => boolean,
  other: (entry: Entry) => string | undefined,
): Hit[] {
  const best: Hit[] = [];
  const rest: Hit[] = [];
  for (const side of SIDES.toReversed()) {
    const graph = graphs[side];
    for (const entry of graph ? indexOf(graph, side) : []) {
      if (isOwn(entry)) best.push(entry.hit);
      else {
        const where = other(entry);
        if (where) rest.push({ ...entry.hit, where });
      }
    }
  }
  return best.concat(rest);
}

/** Text is matched as it is. It is read as a regex between slashes, or if that finds nothing. */
export function search(graphs: BySide<GraphDoc | null>, query: string): Hit[] {
  const text = query.trim();
  if (!text) return [];
  const wanted = text.toLowerCase();
  const explicit = /^\/(.+)\/$/.exec(text)?.[1];
  const literal = find(
    graphs,
    ({ own }) => own.includes(wanted),
    ({ rest, others }) =>
      rest.includes(wanted)
        ? others.find((other) => other.toLowerCase().includes(wanted))
        : undefined,
  );
  if (literal.length || /^[\w ]+$/.test(text)) return literal;
  try {
    const pattern = new RegExp(explicit ?? text, "i");
    return find(
      graphs,
      ({ hit }) => pattern.test(hit.op) || pattern.test(hit.name),
      ({ others }) => others.find((other) => other && pattern.test(other)),
    );
  } catch {
    return [];
  }
}
