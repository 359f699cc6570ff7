/** Laying out the direct children of one box with Graphviz. No name from a model enters the DOT. */

export interface Level {
  /** Width and height. A port on the box's wall has no size. */
  sizes: [number, number][];
  top: number[];
  bottom: number[];
  edges: [number, number][];
  /** For each child, its place from left to right; null where any will do. */
  order: (number | null)[];
  /** The children that are open. `sizes` has only their least width. */
  inner?: Record<number, Level>;
}

/** A row of nodes. Edges run straight down through rows, and bend only between them. */
export interface Row {
  top: number;
  bottom: number;
}

export interface LevelLayout {
  width: number;
  height: number;
  rows: Row[];
  nodes: { x: number; row: number }[];
  /** For each edge, its x in each row that it passes. */
  routes: number[][];
  inner?: Record<number, LevelLayout>;
}

interface Drawn {
  objects?: { name: string; pos?: string }[];
  edges?: { id?: string; pos?: string }[];
}

const GAP = 34;
const MARGIN = 16;
const HEADER = 42;
const FOOTER = 22;
/** Two children that are nearer than this across stand above each other. */
const SIDE_BY_SIDE = 40;

const MOST_CACHED = 2000;

/** Lays open boxes out from the inside out. Blocks of one shape go to Graphviz once. */
export function nestedLayout(render: (dot: string) => string): (level: Level) => LevelLayout {
  const cache = new Map<string, LevelLayout>();
  function draw(level: Level, rows: number[][]): LevelLayout {
    const dot = toDot(level, rows);
    const layout = cache.get(dot) ?? fromDot(level, JSON.parse(render(dot)));
    if (cache.size > MOST_CACHED) cache.clear();
    cache.set(dot, layout);
    return layout;
  }
  return function layOut(level: Level): LevelLayout {
    const inner: Record<number, LevelLayout> = {};
    const sizes = level.sizes.map(([width, height], id): [number, number] => {
      const open = level.inner?.[id];
      if (!open) return [width, height];
      inner[id] = layOut(open);
      return [Math.max(width, inner[id].width), inner[id].height];
    });
    const flat = { ...level, sizes };
    const free = facing(draw(flat, []), level.order);
    const rows = rowsInOrder(free, level.order);
    const isInOrder = rows.every((row) =>
      row.every((id, at) => !at || xOf(free, row[at - 1] as number) < xOf(free, id)),
    );
    return { ...(isInOrder ? free : draw(flat, rows)), inner };
  };
}

const xOf = (layout: LevelLayout, id: number): number => layout.nodes[id]?.x ?? 0;

/** The layout or its mirror image, whichever has more pairs in the wanted order. */
function facing(layout: LevelLayout, order: Level["order"]): LevelLayout {
  let agreement = 0;
  for (const [a, first] of order.entries()) {
    for (const [b, second] of order.entries()) {
      const apart = xOf(layout, b) - xOf(layout, a);
      if (first !== null && second !== null && first < second && Math.abs(apart) > SIDE_BY_SIDE)
        agreement += Math.sign(apart);
    }
  }
  if (agreement >= 0) return layout;
  return {
    ...layout,
    nodes: layout.nodes.map(({ x, row }) => ({ x: layout.width - x, row })),
    routes: layout.routes.map((route) => route.map((x) => layout.width - x)),
  };
}

/** For each row that has several, the children whose place is given, in the wanted order. */
function rowsInOrder(layout: LevelLayout, order: Level["order"]): number[][] {
  const rows = layout.rows.map((): number[] => []);
  for (const [id, place] of order.entries())
    if (place !== null) rows[layout.nodes[id]?.row ?? 0]?.push(id);
  const byPlace = (a: number, b: number) =>
    (order[a] ?? 0) - (order[b] ?? 0) || xOf(layout, a) - xOf(layout, b);
  return rows.filter((row) => row.length > 1).map((row) => row.sort(byPlace));
}

function toDot({ sizes, top, bottom, edges }: Level, rows: number[][]): string {
  const rank = (where: string, ids: number[]) =>
    ids.length ? `{rank=${where};${ids.join(";")}}` : "";
  const effort = edges.length > 60 ? "nslimit=1;mclimit=0.2;searchsize=8;" : "";
  return [
    `digraph{splines=polyline;nodesep=0.26;ranksep=0.4;${effort}`,
    'node[shape=box,fixedsize=true,label=""];edge[arrowhead=none];',
    ...sizes.map(
      ([w, h], id) => `${id}[width=${(w / 72).toFixed(3)},height=${(h / 72).toFixed(3)}];`,
    ),
    rank("source", top),
    rank("sink", bottom),
    ...edges.map(([from, to], id) => `${from}->${to}[id=${id}];`),
    ...rows.map((row) => `{rank=same;${row.join("->")}[style=invis]}`),
    "}",
  ].join("");
}

const point = (text: string): [number, number] => text.split(",").map(Number) as [number, number];

function crossing(points: [number, number][], y: number): number {
  for (const [at, [x1, y1]] of points.entries()) {
    const [x0, y0] = points[at - 1] ?? [x1, y1];
    if (y0 !== y1 && (y0 - y) * (y1 - y) <= 0) return x0 + ((x1 - x0) * (y - y0)) / (y1 - y0);
  }
  return points[0]?.[0] ?? 0;
}

/** Takes x and the order of rows from Graphviz, and spaces the rows itself. */
function fromDot(level: Level, drawn: Drawn): LevelLayout {
  const centres = level.sizes.map((): [number, number] => [0, 0]);
  for (const { name, pos } of drawn.objects ?? []) if (pos) centres[Number(name)] = point(pos);
  const heights = [...new Set(centres.map(([, y]) => y))].sort((a, b) => b - a);
  const rowOf = new Map(heights.map((y, row) => [y, row]));
  const nodes = centres.map(([x, y]) => ({ x, row: rowOf.get(y) ?? 0 }));

  const routes = level.edges.map((): number[] => []);
  for (const { id, pos } of drawn.edges ?? []) {
    if (!id) continue; // it only orders a row
    const [from = 0, to = 0] = (level.edges[Number(id)] ?? []).map((end) => nodes[end]?.row);
    const points = pos?.split(" ").map(point) ?? [];
    routes[Number(id)] = heights
      .slice(from + 1, Math.max(to, from))
      .map((y) => crossing(points, y));
  }

  const tallest = heights.map(() => 0);
  let [left, right] = [Infinity, -Infinity];
  for (const [id, { x, row }] of nodes.entries()) {
    const [width = 0, height = 0] = level.sizes[id] ?? [];
    tallest[row] = Math.max(tallest[row] ?? 0, height);
    [left, right] = [Math.min(left, x - width / 2), Math.max(right, x + width / 2)];
  }
  for (const x of routes.flat()) [left, right] = [Math.min(left, x), Math.max(right, x)];

  let y = HEADER - GAP;
  const rows = tallest.map((height, row): Row => {
    if (row === 0 && level.top.length) return { top: 0, bottom: y };
    const top = y + (row === tallest.length - 1 && level.bottom.length ? FOOTER : GAP);
    y = top + height;
    return { top, bottom: y };
  });
  const shift = MARGIN - left;
  return {
    width: nodes.length ? right - left + 2 * MARGIN : 0,
    height: y + (level.bottom.length ? 0 : MARGIN),
    rows,
    nodes: nodes.map(({ x, row }) => ({ x: x + shift, row })),
    routes: routes.map((route) => route.map((x) => x + shift)),
  };
}
