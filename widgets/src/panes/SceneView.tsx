import { useComputed } from "@preact/signals";
import { useId } from "preact/hooks";
import type { Selection, Side } from "../documents";
import type { Item } from "../graph/tree";
import { visible } from "../layout/scene";
import type { Props } from "../store";
import { pins } from "../tune/blocking";
import { viewOf } from "./camera";
import { Backdrop, ItemView } from "./ItemView";
import { overlay, tallies } from "./marks";

const MOST_WITHOUT_CULLING = 400;
const LARGE_GRAPH = 5000;

/** It does not read the camera itself, so panning repaints nothing until new items come near. */
export function SceneView({ store, side, focused }: Props & { side: Side; focused: Item | null }) {
  const pane = store.viewports.panes[side];
  const arrow = `gd-arrow-${useId()}-${side}`;
  const tree = useComputed(() => pane.scene.value?.tree);
  const tallyOf = useComputed(
    () => tree.value && tallies(tree.value, side, store.lineage.value),
  ).value;
  const marks = useComputed(() => tree.value && overlay(store, tree.value, side)).value;
  const pinned = useComputed(() => tree.value && pins(store, tree.value)).value;
  const band = useComputed(() => {
    const { placed, tree } = pane.scene.value ?? {};
    const isLarge = (tree?.doc.nodes.length ?? 0) > LARGE_GRAPH;
    if (!isLarge && (placed?.size ?? 0) <= MOST_WITHOUT_CULLING) return "";
    const view = viewOf(pane.camera.value, pane.size.value);
    const unit = 2 ** Math.ceil(Math.log2(view.height / 2 + 1));
    const at = Math.floor(view.y / unit);
    return `${(at - 1) * unit} ${(at + 4) * unit}`;
  }).value;
  const scene = pane.scene.value;
  if (!scene) return null;

  const [top = -Infinity, bottom = Infinity] = band ? band.split(" ").map(Number) : [];
  const placed = [...scene.placed.values()].filter((p) => p.y < bottom && p.y + p.height > top);
  const edges = scene.edges.filter((edge) => edge.top < bottom && edge.bottom > top);

  const roles = new Map<Item | undefined, string>([[focused ?? undefined, "focused"]]);
  function point(at: Selection | null, own: string, other: string) {
    if (!at || !scene) return;
    for (const name of at.side === side ? [at.name] : store.lineage.value.counterparts(at)) {
      const item = visible(scene, scene.tree.items.get(name))?.item;
      roles.set(item, `${roles.get(item) ?? ""} ${at.side === side ? own : other}`);
    }
  }
  const selection = store.selection.value;
  const run = store.run.value;
  point(selection, "selected", "related");
  if (run?.side && run.node) point({ side: run.side, name: run.node }, "cursor", "cursor");
  if (run?.side && run.error && run.next_node)
    point({ side: run.side, name: run.next_node }, "failed", "related");
  const progress =
    run?.side === side && store.tab.value === "Run" && run.position ? run.progress : Infinity;
  const chosen = selection?.side === side ? scene.tree.nodes.get(selection.name) : undefined;
  const flowing = new Set([...(chosen?.inputs ?? []), ...(chosen?.outputs ?? [])]);

  return (
    <>
      <marker
        id={arrow}
        class="gd-arrow"
        viewBox="0 0 8 8"
        refX={7}
        refY={4}
        markerWidth={7}
        markerHeight={7}
        markerUnits="userSpaceOnUse"
        orient="auto"
      >
        <path d="M0,0.5L8,4L0,7.5z" />
      </marker>
      {placed.map((box) => box.open && <Backdrop key={box.item.key} placed={box} />)}
      <g class="gd-edges">
        {edges.map((edge, at) => (
          <path
            key={at}
            d={edge.path}
            class={edge.values.some((value) => flowing.has(value)) ? "flowing" : undefined}
            marker-end={edge.arrow ? `url(#${arrow})` : undefined}
          />
        ))}
        {edges.map(
          ({ label }, at) =>
            label && (
              <text key={at} x={label.x} y={label.y}>
                {label.text}
              </text>
            ),
        )}
      </g>
      {placed.map((one) => {
        const { item } = one;
        const ahead = !one.open && (item.node?.step ?? -1) >= progress ? " ahead" : "";
        return (
          <ItemView
            key={item.key}
            placed={one}
            state={item.node && store.lineage.value.stateOf(side, item.node.name)}
            tally={one.open ? undefined : tallyOf?.(item)}
            mark={marks?.get(item)}
            pin={store.needs.value && pinned?.get(item) === "off" ? undefined : pinned?.get(item)}
            roles={(roles.get(item) ?? "") + ahead}
          />
        );
      })}
    </>
  );
}
