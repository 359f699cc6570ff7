import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { IconButton } from "../controls/IconButton";
import { useSize } from "../controls/useSize";
import type { Side } from "../documents";
import { counted, signed } from "../format";
import type { Item } from "../graph/tree";
import type { Props } from "../store";
import { togglePin } from "../tune/blocking";
import { Breadcrumb } from "./Breadcrumb";
import { centreOf, contains, viewOf, zoomed } from "./camera";
import { Minimap } from "./Minimap";
import { SceneView } from "./SceneView";

type PaneProps = Props & { side: Side };
const PANS: Record<string, [number, number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

function Lens({ store, side, children }: PaneProps & { children: ComponentChildren }) {
  const { camera, size } = store.viewports.panes[side];
  const { x, y, zoom } = camera.value;
  const shift = `${size.value.width / 2 - x * zoom},${size.value.height / 2 - y * zoom}`;
  return (
    <g class={zoom < 0.45 ? "gd-far" : undefined} transform={`translate(${shift}) scale(${zoom})`}>
      {children}
    </g>
  );
}

function Placeholder({ store }: Props) {
  const status = store.docs.status.value;
  if (store.viewports.failure.value)
    return (
      <div class="gd-placeholder" role="alert">
        {store.viewports.failure}
      </div>
    );
  if (!status?.error) {
    return (
      <div class="gd-placeholder">
        <span class="gd-spinner" /> {status?.closed ? "The session is closed." : "Drawing …"}
      </div>
    );
  }
  const explain = () => {
    store.tab.value = "Compare";
    store.ask("analyze", { name: "blame" });
  };
  return (
    <div class="gd-placeholder" role="alert">
      <strong>{status.stopped ? "Optimizing was stopped" : "The optimizer failed"}</strong>
      {!status.stopped && <p>{status.error}</p>}
      <button
        type="button"
        class="primary"
        onClick={status.stopped ? () => store.ask("retry", {}) : explain}
      >
        {status.stopped ? "Optimize" : "Find the pass at fault"}
      </button>
    </div>
  );
}

function GraphPicker({ store, side }: PaneProps) {
  const graphs = store.docs.state.value?.graphs ?? [];
  if (graphs.length <= 2) return <>{store.sideName(side)}</>;
  return (
    <select
      aria-label={`Graph in the ${side} pane`}
      value={store.graphOn(side)}
      onChange={({ currentTarget }) => {
        store.viewports.touch();
        store.ask("show", { side, graph: currentTarget.value });
      }}
    >
      {graphs.map((graph) => (
        <option key={graph} value={graph}>
          {store.graphTitle(graph)}
        </option>
      ))}
    </select>
  );
}

export function Pane({ store, side }: PaneProps) {
  const { viewports } = store;
  const { scene, camera, size } = viewports.panes[side];
  const frame = useSize<HTMLDivElement>((measured) => viewports.resize(side, measured));
  const focused = useSignal<string | null>(null);
  const drag = useRef({ x: 0, y: 0, isDown: false, hasMoved: false });
  /** What the first click of a double click hit. The picture may have changed since. */
  const clicked = useRef<Item | undefined>(undefined);
  const items = [...(scene.value?.placed.keys() ?? [])];
  const focusedItem = items.find((item) => item.key === focused.value) ?? null;

  function pan(dx: number, dy: number) {
    const { x, y, zoom } = camera.peek();
    viewports.move(side, { x: x + dx / zoom, y: y + dy / zoom, zoom });
  }

  function activate(item: Item, toggles: boolean) {
    if (item.children.length && (toggles || !item.node)) viewports.toggle(side, item);
    else if (item.node) store.select({ side, name: item.node.name });
  }

  function onClick(event: MouseEvent) {
    const target = event.target as Element;
    const key = target.closest("[data-key]")?.getAttribute("data-key");
    const item = items.find((candidate) => candidate.key === key);
    focused.value = null;
    if (event.detail < 2) clicked.current = item;
    if (drag.current.hasMoved) drag.current.hasMoved = false;
    else if (item && target.closest("[data-pin]")) {
      if (event.detail < 2) togglePin(store, side, item);
    } else if (event.detail >= 2) {
      if (clicked.current?.children.length) viewports.toggle(side, clicked.current, true);
    } else if (item) activate(item, !!target.closest("[data-toggle]"));
    else if (store.selection.value) store.select(null);
  }

  function onPointerMove(event: PointerEvent) {
    const { x, y, isDown, hasMoved } = drag.current;
    if (
      !isDown ||
      !event.buttons ||
      (!hasMoved && Math.hypot(event.clientX - x, event.clientY - y) < 4)
    )
      return;
    (event.currentTarget as Element).setPointerCapture(event.pointerId);
    drag.current = { x: event.clientX, y: event.clientY, isDown, hasMoved: true };
    pan(x - event.clientX, y - event.clientY);
  }

  function onWheel(event: WheelEvent) {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    const zooms = event.ctrlKey || event.metaKey;
    // Until a pane is clicked, the wheel scrolls the notebook past it.
    if (!zooms && !frame.current?.closest(".gd-graphs")?.matches(":focus-within")) return;
    event.preventDefault();
    const about = {
      x: event.clientX - box.left - box.width / 2,
      y: event.clientY - box.top - box.height / 2,
    };
    const turn = Math.max(-50, Math.min(50, event.deltaY));
    if (zooms) viewports.move(side, zoomed(camera.peek(), Math.exp(-turn / 220), about));
    else pan(event.deltaX, event.deltaY);
  }

  function walk(by: number) {
    const selected = scene.value?.tree.items.get(store.selection.value?.name ?? "");
    const from = items.indexOf((focusedItem ?? selected) as Item);
    const next = items[Math.min(Math.max(from + by, 0), items.length - 1)];
    const placed = next && scene.value?.placed.get(next);
    if (!placed) return;
    focused.value = placed.item.key;
    const head = { ...placed, height: 30 };
    if (!contains(viewOf(camera.peek(), size.peek()), head))
      viewports.move(side, { ...centreOf(head), zoom: camera.peek().zoom });
  }

  function onKeyDown(event: KeyboardEvent) {
    const way = PANS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if ((event.target as Element).matches("button, select")) return;
    if (way && (event.shiftKey || way[0])) pan(80 * way[0], 80 * way[1]);
    else if (way) walk(way[1]);
    else if (focusedItem && !event.shiftKey && ["Enter", " "].includes(event.key))
      activate(focusedItem, event.key === " ");
    else if ("+=-".includes(event.key))
      viewports.move(side, zoomed(camera.peek(), event.key === "-" ? 0.8 : 1.25));
    else if (event.key === "0") viewports.fit();
    else return;
    event.preventDefault();
  }

  const graph = store.graphOn(side);
  const total = store.docs[side].value?.count;
  const before = side === "right" ? store.docs.left.value?.count : undefined;
  const alone = viewports.alone.value;
  const isStale = graph !== "exported" && store.docs.status.value?.busy;
  return (
    <section
      class={`gd-pane ${side} ${isStale ? "stale" : ""}`}
      hidden={!!alone && alone !== side}
      role="region"
      aria-label={`${graph === "optimized" ? "Optimized" : store.graphTitle(graph)} graph`}
      data-node-count={total}
      tabIndex={0}
      onKeyDown={onKeyDown}
    >
      <h3>
        <GraphPicker store={store} side={side} />
        {total !== undefined && <span>{counted(total, "node")}</span>}
        {total !== undefined && before !== undefined && total !== before && (
          <span class="gd-delta">{signed(total - before)}</span>
        )}
        <IconButton
          icon={alone ? "split" : "widen"}
          label={alone ? "Show both graphs" : "Show only this graph"}
          onClick={() => {
            viewports.alone.value = alone ? null : side;
          }}
        />
      </h3>
      <Breadcrumb store={store} side={side} />
      <div class="gd-canvas" ref={frame}>
        {/* biome-ignore lint/a11y/useKeyWithClickEvents: the region around it takes the keys */}
        <svg
          class="gd-scene"
          role="group"
          aria-label="Nodes"
          onClick={onClick}
          onWheel={onWheel}
          onPointerMove={onPointerMove}
          onPointerDown={(event) => {
            drag.current = { x: event.clientX, y: event.clientY, isDown: true, hasMoved: false };
          }}
          onPointerUp={() => {
            drag.current.isDown = false;
          }}
        >
          <Lens store={store} side={side}>
            <SceneView store={store} side={side} focused={focusedItem} />
          </Lens>
        </svg>
        {scene.value ? <Minimap store={store} side={side} /> : <Placeholder store={store} />}
      </div>
    </section>
  );
}
