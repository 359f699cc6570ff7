import { type BySide, type Selection, SIDES, type Side } from "../documents";
import type { GraphDoc, NodeDoc } from "../protocol";

export interface Hit extends Selection {
  op: string;
  /** The value or scope that matched, or else its scope where its name does not tell that. */
  where: string;
}

export interface Found {
  hits: Hit[];
  /** Why a regex was refused. */
  problem?: string;
}

interface Entry {
  hit: Hit;
  /** What else finds the node: a computed value at its maker, any other at its users. */
  others: string[];
  /** Lower case. */
  op: string;
  name: string;
  rest: string;
}

const indexes = new WeakMap<GraphDoc, Entry[]>();

/** The nodes in the model's own order: a runtime lists them in the order in which it runs them. */
function inOrder(graph: GraphDoc, exported: GraphDoc | undefined): NodeDoc[] {
  if (!exported || exported === graph) return graph.nodes;
  const places = new Map(exported.nodes.map(({ name }, at) => [name, at]));
  let place = 0;
  const placed = graph.nodes.map((node) => {
    place = places.get(node.origins?.at(-1) ?? "") ?? place;
    return { node, place };
  });
  return placed.sort((a, b) => a.place - b.place).map(({ node }) => node);
}

/** Made once for each graph, so that a key press only looks through strings. */
export function indexOf(graphs: BySide<GraphDoc | null>, side: Side): Entry[] {
  const graph = graphs[side];
  if (!graph) return [];
  const exported = Object.values(graphs).find((each) => each?.name === "exported") ?? undefined;
  const index =
    indexes.get(graph) ??
    inOrder(graph, exported).map(({ name, op, scope = "", inputs, outputs }) => {
      const others = outputs.map((at) => graph.values[at]?.name ?? "");
      for (const at of inputs) {
        const value = graph.values[at];
        const kind = value && graph.types[value.type]?.kind;
        if (value && (kind === "weight" || kind === "input")) others.push(value.name);
      }
      others.push(scope);
      return {
        hit: { side, name, op, where: name.includes("/") ? "" : scope },
        others,
        op: op.toLowerCase(),
        name: name.toLowerCase(),
        rest: others.join("\n").toLowerCase(),
      };
    });
  indexes.set(graph, index);
  return index;
}

/** Hits by the first of `tests` that they pass, and then those that only `other` finds. */
function find(
  graphs: BySide<GraphDoc | null>,
  tests: ((entry: Entry) => boolean)[],
  other: (entry: Entry) => string | undefined,
): Hit[] {
  const ranks = tests.map((): Hit[] => []);
  const rest: Hit[] = [];
  for (const side of SIDES.toReversed()) {
    for (const entry of indexOf(graphs, side)) {
      const rank = ranks[tests.findIndex((test) => test(entry))];
      const where = rank ? undefined : other(entry);
      rank?.push(entry.hit);
      if (where) rest.push({ ...entry.hit, where });
    }
  }
  return ranks.flat().concat(rest);
}

/** Text is matched as it is. It is read as a regex between slashes, or if that finds nothing. */
export function search(graphs: BySide<GraphDoc | null>, query: string): Found {
  const text = query.trim();
  if (!text) return { hits: [] };
  const wanted = text.toLowerCase();
  const literal = find(
    graphs,
    [
      ({ op }) => op === wanted,
      ({ op }) => op.includes(wanted),
      ({ name }) => name.includes(wanted),
    ],
    ({ rest, others }) =>
      rest.includes(wanted)
        ? others.find((other) => other.toLowerCase().includes(wanted))
        : undefined,
  );
  if (literal.length || /^[\w ]+$/.test(text)) return { hits: literal };
  let pattern: RegExp;
  try {
    pattern = new RegExp(/^\/(.+)\/$/.exec(text)?.[1] ?? text, "i");
  } catch (error) {
    const reason = (error as Error).message.replace(/^.*: /, "").toLowerCase();
    return { hits: [], problem: `Not a valid regex: ${reason}.` };
  }
  const hits = find(
    graphs,
    [({ hit }) => pattern.test(hit.op), ({ hit }) => pattern.test(hit.name)],
    ({ others }) => others.find((other) => other && pattern.test(other)),
  );
  return { hits };
}
