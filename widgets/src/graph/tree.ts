/** A graph as nested items, with each edge cut into one link for every box that it crosses. */

import { type Value, valueAt } from "../documents";
import { clip, shapeText } from "../format";
import type { BoxDoc, GraphDoc, NodeDoc } from "../protocol";
import { isPartition } from "./ops";

export class Item {
  /** The scope of a node that is alone in it. */
  note = "";
  parent: Item | null = null;
  children: Item[] = [];
  links: Link[] = [];
  /** The keys of the boxes that it stands for, outermost first. */
  keys: string[];
  size = 0;
  node?: NodeDoc;
  box?: BoxDoc;

  /** `describe` waits until it is drawn, which most items of a large graph never are. */
  constructor(
    readonly kind: "box" | "node" | "input" | "output",
    readonly key: string,
    public label: string,
    private readonly describe?: (item: Item) => string,
  ) {
    this.keys = [key];
  }

  /** The constants and saved activations that a node holds, or the shape of an input or output. */
  get detail(): string {
    return this.describe?.(this) ?? "";
  }
}

/** A missing end is the wall of the box. */
export interface Link {
  value: number;
  from: Item | null;
  to: Item | null;
}

export interface Tree {
  doc: GraphDoc;
  root: Item;
  nodes: Map<string, NodeDoc>;
  /** By node name. A constant stands for the first node that holds it. */
  items: Map<string, Item>;
  producers: Map<number, NodeDoc>;
}

const MOST_ENDS = 16;

export const isConstant = (value: Value): boolean =>
  value.kind === "weight" || value.kind === "constant";

export function ancestors(item: Item): Item[] {
  const found = [];
  for (let at = item.parent; at; at = at.parent) found.push(at);
  return found;
}

function heldConstants(doc: GraphDoc, node: NodeDoc): string {
  const held = node.inputs.map((at) => valueAt(doc, at));
  const text = (value: Value) =>
    value.saved
      ? [`↩ ${shapeText(value)}`]
      : isConstant(value)
        ? [value.literal ?? `⟨${shapeText(value)}⟩`]
        : [];
  return clip(held.flatMap(text).join("  "), 28);
}

/** A decoder has dozens of inputs such as `past.7.key`. Those that differ in a number fold into one. */
function foldEnds(ends: Item[]): Item[] {
  if (ends.length <= MOST_ENDS) return ends;
  const families = new Map<string, Item[]>();
  for (const end of ends) {
    const pattern = end.label.replace(/\d+/g, "*");
    if (!families.get(pattern)?.push(end)) families.set(pattern, [end]);
  }
  const count = (item: Item): number => item.children.reduce((sum, c) => sum + count(c), 0) || 1;
  function fold(children: Item[], what: string): Item {
    const [{ kind, key }] = children as [Item];
    const item = Object.assign(new Item(kind, `${key}+`, ""), { children });
    item.label = `${count(item)} × ${what}`;
    return item;
  }
  function few(items: Item[], what: string): Item[] {
    if (items.length <= MOST_ENDS) return items;
    const runs = Array.from({ length: Math.ceil(items.length / MOST_ENDS) }, (_, at) =>
      items.slice(at * MOST_ENDS, (at + 1) * MOST_ENDS),
    );
    return few(
      runs.flatMap((run) => (run.length > 1 ? fold(run, what) : run)),
      what,
    );
  }
  const folded = [...families].flatMap(([pattern, members]) =>
    members.length < 4 ? members : fold(few(members, pattern), pattern),
  );
  return few(folded, ends[0]?.kind ?? "");
}

export function buildTree(doc: GraphDoc): Tree {
  const root = new Item("box", "root", "");
  const boxes = doc.boxes.map((box) => {
    const item = new Item("box", `box:${box.id}`, box.label);
    item.box = box;
    return item;
  });
  const [nodes, items] = [new Map<string, NodeDoc>(), new Map<string, Item>()];
  const producers = new Map<number, NodeDoc>();
  const makers = new Map<number, Item>();
  const users = new Map<number, Item[]>();
  const describe = ({ node }: Item) =>
    !node || isPartition(node) ? "compiled as one" : heldConstants(doc, node);

  function read(value: number, user: Item) {
    if (!users.get(value)?.push(user)) users.set(value, [user]);
  }

  function attach(item: Item, parent: Item) {
    item.parent = parent;
    parent.children.push(item);
    if (parent.box && !parent.parent) {
      const owner = doc.nodes[parent.box.owner ?? -1];
      attach(parent, (owner && items.get(owner.name)) ?? boxes[parent.box.parent ?? -1] ?? root);
    }
  }

  function addEnds(kind: "input" | "output", values: number[], parent: Item) {
    const ends = values.map((at, position) => {
      const value = valueAt(doc, at);
      const key = `${kind}:${parent.key}:${position}`;
      const item = new Item(kind, key, value.name, () => value.literal ?? shapeText(value));
      if (kind === "input") makers.set(at, item);
      else read(at, item);
      return item;
    });
    for (const item of foldEnds(ends)) attach(item, parent);
  }

  addEnds("input", doc.inputs, root);
  for (const node of doc.nodes) {
    nodes.set(node.name, node);
    for (const value of node.outputs) producers.set(value, node);
    if (node.constant) continue;
    const label = isPartition(node) ? node.name : node.op;
    const item = new Item("node", `node:${node.name}`, label, describe);
    item.node = node;
    items.set(node.name, item);
    attach(item, boxes[node.box ?? -1] ?? root);
    for (const value of node.outputs) makers.set(value, item);
    for (const value of node.inputs) read(value, item);
  }
  for (const body of boxes) {
    addEnds("input", body.box?.inputs ?? [], body);
    addEnds("output", body.box?.outputs ?? [], body);
  }
  addEnds("output", doc.outputs, root);
  simplify(root, makers);

  for (const [value, readers] of users) {
    const [maker, producer] = [makers.get(value), producers.get(value)];
    if (maker) addLinks(value, maker, readers);
    else if (producer && !items.has(producer.name)) items.set(producer.name, readers[0] as Item);
  }
  return { doc, root, items, producers, nodes };
}

/** Drop the boxes that would hide nothing, and merge those that hold only another box. */
function simplify(item: Item, makers: Map<number, Item>) {
  item.size = item.node ? 1 : 0;
  if (!item.children.length) return;
  const standIns = (child: Item) => {
    const inside = child.children;
    const [only] = inside;
    if (!only || (child.box?.kind !== "scope" && child.box?.kind !== "block")) return [child];
    // One module that is called in several places leaves nodes that have nothing in common.
    const unrelated = inside.every(
      (inner) =>
        inner.node?.op === only.node?.op &&
        inner.node?.inputs.every((at) => makers.get(at)?.parent !== child),
    );
    if (unrelated && (inside.length === 1 || child.box.kind === "scope")) {
      for (const inner of child.box.kind === "scope" ? inside : []) inner.note ||= child.label;
      return inside;
    }
    if (inside.length > 1) return [child];
    only.label = only.box?.kind === "scope" ? `${child.label}.${only.label}` : only.label;
    only.keys = [...child.keys, ...only.keys];
    return inside;
  };
  const children = [];
  for (const child of item.children) {
    simplify(child, makers);
    for (const kept of standIns(child)) children.push(kept);
  }
  item.children = children;
  for (const child of children) {
    child.parent = item;
    item.size += child.size;
  }
}

function addLinks(value: number, maker: Item, users: Item[]) {
  const up = [];
  for (let at: Item | null = maker; at; at = at.parent) up.push(at);
  const reached = new Set<Item>();
  let left = 0;
  for (const user of users) {
    if (up.includes(user)) continue;
    for (let to = user; to.parent && !reached.has(to); to = to.parent) {
      reached.add(to);
      const shared = up.indexOf(to.parent);
      if (shared < 0) {
        to.parent.links.push({ value, from: null, to });
        continue;
      }
      if (shared > 0) to.parent.links.push({ value, from: up[shared - 1] as Item, to });
      for (; left < shared - 1; left++)
        up[left + 1]?.links.push({ value, from: up[left] as Item, to: null });
      break;
    }
  }
}
