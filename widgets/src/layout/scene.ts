/** Everything that one pane draws, placed: open boxes are laid out from the inside out. */

import { valueAt } from "../documents";
import { clip, shapeText } from "../format";
import type { Item, Link, Tree } from "../graph/tree";
import type { Level, LevelLayout, Row } from "./level";

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Placed extends Rect {
  item: Item;
  open: boolean;
}

export interface Edge {
  path: string;
  values: number[];
  top: number;
  bottom: number;
  /** An arrow ends at an item; any other edge goes on through a wall. */
  arrow: boolean;
  label?: { text: string; x: number; y: number };
}

export interface Scene {
  tree: Tree;
  width: number;
  height: number;
  /** Outer boxes come before what they hold. */
  placed: Map<Item, Placed>;
  edges: Edge[];
}

interface Laid {
  item: Item;
  width: number;
  height: number;
  inside?: {
    level: Level;
    layout?: LevelLayout;
    children: Laid[];
    edges: { ends: [number, number]; links: Link[] }[];
    /** From `in 7` or `out 7` (a value's number) to a node of the layout. */
    ports: Map<string, number>;
  };
}

const MOST_PORTS = 8;
export const LONGEST_LABEL = 30;
export const LONGEST_NOTE = 16;
export const isOpen = (item: Item, open: ReadonlySet<string>): boolean =>
  item.children.length > 0 && open.has(item.key);

function closedSize(item: Item): [number, number] {
  const label = clip(item.label, LONGEST_LABEL).length;
  if (item.kind === "box") return [Math.max(156, 7.6 * label + (item.box?.repeats ? 88 : 48)), 50];
  if (item.kind !== "node") return [6.9 * label + 28, 26];
  const note = item.note ? 6 * clip(item.note, LONGEST_NOTE).length + 10 : 0;
  const width = Math.max(
    72,
    8.4 * label + note + (item.children.length ? 44 : 28),
    6.1 * item.detail.length + 26,
  );
  return [Math.ceil(width), item.detail ? 44 : 30];
}

/** A port on the wall for each value that crosses it. Where they are many, neighbours share one. */
function addPorts(
  level: Level,
  links: Link[],
  placeOf: (end: Item, port: string) => string,
): Map<string, number> {
  const firstPlaces = new Map<string, string>();
  for (const { value, from, to } of links) {
    const [port, inner] = from ? [`out ${value}`, from] : [`in ${value}`, to];
    if (inner && !(from && to) && !firstPlaces.has(port))
      firstPlaces.set(port, placeOf(inner, port));
  }
  const [ports, shared] = [new Map<string, number>(), new Map<string, number>()];
  for (const [wall, way] of [
    [level.top, "in"],
    [level.bottom, "out"],
  ] as const) {
    const crossing = [...firstPlaces].filter(([port]) => port.startsWith(way));
    const places = new Set(crossing.map(([, place]) => place));
    for (const [port, place] of crossing) {
      const key =
        crossing.length <= MOST_PORTS ? port : places.size <= MOST_PORTS ? way + place : way;
      if (!shared.has(key)) {
        shared.set(key, level.sizes.length);
        wall.push(level.sizes.length);
        level.sizes.push([0, 0]);
      }
      ports.set(port, shared.get(key) ?? 0);
    }
  }
  return ports;
}

/** Places from 0 for those that have a key, so that levels of one shape are equal wherever they lie. */
function ranksOf(keys: (number | undefined)[]): (number | null)[] {
  const sorted = [...new Set(keys)].filter((key) => key !== undefined).sort((a, b) => a - b);
  return keys.map((key) => (key === undefined ? null : sorted.indexOf(key)));
}

/** `across` orders siblings from left to right. Without it, boxes stand in the model's order. */
export async function layOutScene(
  tree: Tree,
  open: ReadonlySet<string>,
  layOut: (level: Level) => Promise<LevelLayout>,
  across: (item: Item, at: number) => number | undefined = (item, at) => item.box && at,
): Promise<Scene> {
  function lay(item: Item): Laid {
    if (item !== tree.root && !isOpen(item, open)) {
      const [width, height] = closedSize(item);
      return { item, width, height };
    }
    const children = item.children.map(lay);
    const ids = new Map(item.children.map((child, id) => [child, id]));
    const level: Level = {
      sizes: children.map((c) => [c.width, c.height]),
      top: [],
      bottom: [],
      edges: [],
      order: ranksOf(item.children.map(across)),
      inner: Object.fromEntries(
        children.flatMap((c, id) => (c.inside ? [[id, c.inside.level]] : [])),
      ),
    };
    const idOf = (end: Item) => ids.get(end) ?? 0;
    /** Where a value leaves or enters a child: its port if it is open, else the child itself. */
    const placeOf = (end: Item, port: string) =>
      `${idOf(end)}:${children[idOf(end)]?.inside?.ports.get(port) ?? ""}`;
    const ports = addPorts(level, item.links, placeOf);
    const edges = new Map<string, { ends: [number, number]; links: Link[] }>();
    for (const link of item.links) {
      const [entering, leaving] = [`in ${link.value}`, `out ${link.value}`];
      const ends: [number, number] = [
        link.from ? idOf(link.from) : (ports.get(entering) ?? 0),
        link.to ? idOf(link.to) : (ports.get(leaving) ?? 0),
      ];
      // Between the same two places, one line stands for all the values.
      const key = `${link.from ? placeOf(link.from, leaving) : ends[0]} ${link.to ? placeOf(link.to, entering) : ends[1]}`;
      if (!edges.get(key)?.links.push(link)) edges.set(key, { ends, links: [link] });
    }
    level.edges = [...edges.values()].map(({ ends }) => ends);
    const width = item === tree.root ? 0 : closedSize(item)[0] + 16;
    return {
      item,
      width,
      height: 0,
      inside: { level, children, edges: [...edges.values()], ports },
    };
  }

  function adopt(laid: Laid, layout: LevelLayout | undefined) {
    if (!laid.inside || !layout) return;
    laid.inside.layout = layout;
    [laid.width, laid.height] = [Math.max(laid.width, layout.width), layout.height];
    for (const [id, child] of laid.inside.children.entries()) adopt(child, layout.inner?.[id]);
  }

  // One message for all levels: each reply would wait for a frame of the page.
  const root = lay(tree.root);
  adopt(root, root.inside && (await layOut(root.inside.level)));
  const scene: Scene = {
    tree,
    width: root.width,
    height: root.height,
    placed: new Map(),
    edges: [],
  };
  place(scene, root, 0, 0);
  return scene;
}

const inset = (laid: Laid): number => (laid.width - (laid.inside?.layout?.width ?? 0)) / 2;

function place(scene: Scene, laid: Laid, left: number, top: number) {
  if (!laid.inside?.layout) return;
  const { layout, children, edges } = laid.inside;
  const x0 = left + inset(laid);
  const rows = layout.rows.map((row) => ({ top: top + row.top, bottom: top + row.bottom }));
  const rects = layout.nodes.map(({ x, row }, id): Rect => {
    const { width = 0, height = 0 } = children[id] ?? {};
    const { top: from, bottom: to } = rows[row] as Row;
    return {
      x: x0 + x - width / 2,
      y: children[id] ? (from + to - height) / 2 : from,
      width,
      height,
    };
  });
  for (const [id, child] of children.entries()) {
    const rect = rects[id] as Rect;
    scene.placed.set(child.item, { ...rect, item: child.item, open: !!child.inside });
    place(scene, child, rect.x, rect.y);
  }

  /** The x of an edge's end, and whether the edge goes on through a wall there. */
  function end(id: number, port: string): [number, boolean] {
    const [rect, child] = [rects[id] as Rect, children[id]];
    const inner = child?.inside?.layout?.nodes[child.inside.ports.get(port) ?? -1];
    return child && inner
      ? [rect.x + inset(child) + inner.x, true]
      : [rect.x + rect.width / 2, !child];
  }

  const lines = edges.map(({ ends: [from, to], links }, id) => {
    const values = links.map((link) => link.value);
    const [start, continues] = end(from, `out ${values[0]}`);
    const [finish, passes] = end(to, `in ${values[0]}`);
    const via = (layout.routes[id] ?? []).map((x) => x0 + x);
    return { from, to, values, start, continues, finish, passes, via };
  });
  const arriving = new Map<number, typeof lines>();
  for (const line of lines)
    if (!line.passes && !arriving.get(line.to)?.push(line)) arriving.set(line.to, [line]);
  for (const [to, together] of arriving) {
    together.sort((a, b) => (a.via.at(-1) ?? a.start) - (b.via.at(-1) ?? b.start));
    const apart = Math.min(18, ((rects[to] as Rect).width - 28) / together.length);
    for (const [at, line] of together.entries())
      line.finish += (at - (together.length - 1) / 2) * apart;
  }

  const labelled = new Set<number>();
  for (const { from, to, values, start, continues, finish, passes, via } of lines) {
    const [source, target] = [rects[from] as Rect, rects[to] as Rect];
    const [first = 0, last = 0] = [from, to].map((id) => layout.nodes[id]?.row);
    const [y0, y1] = [source.y + source.height, target.y - (passes ? 0 : 1)];
    const path = trace(
      [start, ...via, finish],
      rows.slice(first, last + 1),
      y0,
      y1,
      source,
      target,
    );
    const [value] = values;
    const isFirst = values.length === 1 && !continues && !labelled.has(from);
    const text =
      value !== undefined && isFirst ? newShape(scene.tree, children[from]?.item, value) : "";
    labelled.add(from);
    const label = text ? { text: clip(text, 34), x: start + 7, y: y0 + 15 } : undefined;
    scene.edges.push({
      path,
      values,
      top: Math.min(y0, y1),
      bottom: Math.max(y0, y1),
      arrow: !passes,
      label,
    });
  }
}

/** A node's result is not labelled with the shape that a sibling just handed it. */
function newShape(tree: Tree, maker: Item | undefined, value: number): string {
  const text = shapeText(valueAt(tree.doc, value));
  const isPassedOn = maker?.node?.inputs.some((at) => {
    const from = tree.producers.get(at);
    const isNear = from && !from.constant && tree.items.get(from.name)?.parent === maker.parent;
    return isNear && shapeText(valueAt(tree.doc, at)) === text;
  });
  return isPassedOn ? "" : text;
}

function trace(
  xs: number[],
  rows: Row[],
  y0: number,
  y1: number,
  source: Rect,
  target: Rect,
): string {
  const [start = 0, finish = 0] = [xs[0], xs.at(-1)];
  if (rows.length < 2) {
    // Two boxes that feed each other: this edge has to go back up.
    const side = Math.max(source.x + source.width, target.x + target.width) + 10;
    return `M${start},${y0}C${start},${y0 + 18} ${side},${y0 + 18} ${side},${y0}V${y1}C${side},${y1 - 22} ${finish},${y1 - 22} ${finish},${y1}`;
  }
  let path = `M${start},${y0}`;
  for (const [at, next] of rows.slice(1).entries()) {
    const [from, to] = [(rows[at] as Row).bottom, next.top - (at === rows.length - 2 ? 6 : 0)];
    const middle = (from + to) / 2;
    path += `V${from}C${xs[at]},${middle} ${xs[at + 1]},${middle} ${xs[at + 1]},${to}`;
  }
  return `${path}V${y1}`;
}

/** The item itself if it is drawn, or else the closed box that holds it. */
export function visible(scene: Scene, item: Item | undefined): Placed | undefined {
  for (let at: Item | null | undefined = item; at; at = at.parent) {
    const placed = scene.placed.get(at);
    if (placed) return placed;
  }
  return undefined;
}
