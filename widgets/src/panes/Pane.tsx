import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import { useSize } from "../controls/useSize";
import type { Side } from "../documents";
import { counted, signed } from "../format";
import type { Item } from "../graph/tree";
import type { Props } from "../store";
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
  const { camera, size } = store.stage.panes[side];
  const { x, y, zoom } = camera.value;
  const shift = `${size.value.width / 2 - x * zoom},${size.value.height / 2 - y * zoom}`;
  return (
    <g class={zoom < 0.45 ? "gd-far" : undefined} transform={`translate(${shift}) scale(${zoom})`}>
      {children}
    </g>
  );
}

function Placeholder({ store }: Props) {
  const state = store.docs.state.value;
  if (store.stage.failure.value)
    return (
      <div class="gd-placeholder" role="alert">
        {store.stage.failure}
      </div>
    );
  if (!state?.error) {
    return (
      <div class="gd-placeholder">
        <span class="gd-spinner" /> {state?.closed ? "The session is closed." : "Drawing …"}
      </div>
    );
  }
  const explain = () => {
    store.tab.value = "Compare";
    store.ask("blame");
  };
  return (
    <div class="gd-placeholder" role="alert">
      <strong>{state.stopped ? "Optimizing was stopped" : "The optimizer failed"}</strong>
      {!state.stopped && <p>{state.error}</p>}
      <button
        type="button"
        class="primary"
        onClick={state.stopped ? () => store.ask("retry") : explain}
      >
        {state.stopped ? "Optimize" : "Find the pass at fault"}
      </button>
    </div>
  );
}

export function Pane({ store, side }: PaneProps) {
  const { stage } = store;
  const { scene, camera, size } = stage.panes[side];
  const frame = useSize<HTMLDivElement>((measured) => stage.resize(side, measured));
  const focused = useSignal<string | null>(null);
  const drag = useRef({ x: 0, y: 0, isDown: false, hasMoved: false });
  const items = [...(scene.value?.placed.keys() ?? [])];
  const focusedItem = items.find((item) => item.key === focused.value) ?? null;

  function pan(dx: number, dy: number) {
    const { x, y, zoom } = camera.peek();
    stage.move(side, { x: x + dx / zoom, y: y + dy / zoom, zoom });
  }

  function activate(item: Item, toggles: boolean) {
    if (item.children.length && (toggles || !item.node)) stage.toggle(side, item);
    else if (item.node) store.select({ side, name: item.node.name });
  }

  function onClick(event: MouseEvent) {
    const target = event.target as Element;
    const key = target.closest("[data-key]")?.getAttribute("data-key");
    const item = items.find((candidate) => candidate.key === key);
    focused.value = null;
    if (drag.current.hasMoved) drag.current.hasMoved = false;
    else if (item) activate(item, !!target.closest("[data-toggle]") || event.detail === 2);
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
    if (zooms) stage.move(side, zoomed(camera.peek(), Math.exp(-turn / 220), about));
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
      stage.move(side, { ...centreOf(head), zoom: camera.peek().zoom });
  }

  function onKeyDown(event: KeyboardEvent) {
    const way = PANS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (way && (event.shiftKey || way[0])) pan(80 * way[0], 80 * way[1]);
    else if (way) walk(way[1]);
    else if (focusedItem && (event.key === "Enter" || event.key === " "))
      activate(focusedItem, event.key === " ");
    else if ("+=-".includes(event.key))
      stage.move(side, zoomed(camera.peek(), event.key === "-" ? 0.8 : 1.25));
    else if (event.key === "0") stage.fit();
    else return;
    event.preventDefault();
  }

  const total = store.docs[side].value?.count;
  const before = side === "optimized" ? store.docs.exported.value?.count : undefined;
  const isStale = side === "optimized" && store.docs.state.value?.busy;
  return (
    <section
      class={`gd-pane ${isStale ? "stale" : ""}`}
      role="region"
      aria-label={side === "exported" ? "Exported graph" : "Optimized graph"}
      data-node-count={total}
      tabIndex={0}
      onKeyDown={onKeyDown}
    >
      <h3>
        {store.sideName(side)}
        {total !== undefined && <span>{counted(total, "node")}</span>}
        {total !== undefined && before !== undefined && total !== before && (
          <span class="gd-delta">{signed(total - before)}</span>
        )}
      </h3>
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
