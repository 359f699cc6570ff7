import { useComputed } from "@preact/signals";
import type { Side } from "../documents";
import { ancestors, type Item } from "../graph/tree";
import { type Scene, visible } from "../layout/scene";
import type { Props, Store } from "../store";
import { centreOf, contains, viewOf } from "./camera";

const CHARACTER = 6.8;
const BETWEEN = 18;

/** The selected node or its counterpart while in view, else the open box at the view's centre. */
function whereOneIs(store: Store, side: Side, scene: Scene): Item | undefined {
  const { camera, size } = store.viewports.panes[side];
  const view = viewOf(camera.value, size.value);
  const at = store.selection.value;
  const name = at && (at.side === side ? at.name : store.lineage.value.counterparts(at).at(-1));
  const selected = name ? visible(scene, scene.tree.items.get(name)) : undefined;
  if (selected && contains(view, { ...centreOf(selected), width: 0, height: 0 }))
    return selected.item;
  const centre = { ...centreOf(view), width: 0, height: 0 };
  return [...scene.placed.values()].findLast((box) => box.open && contains(box, centre))?.item;
}

/** The boxes around where one is. Where room is short, the outermost give way. */
export function Breadcrumb({ store, side }: Props & { side: Side }) {
  const { scene, size } = store.viewports.panes[side];
  const here = useComputed(() => scene.value && whereOneIs(store, side, scene.value)).value;
  const path = here ? [here, ...ancestors(here)].slice(0, -1).reverse() : [];
  let room = useComputed(() => size.value.width).value - 70;
  const first = path.findLastIndex((item, at) => {
    room -= CHARACTER * item.label.length + BETWEEN;
    return room < 0 && at < path.length - 1;
  });
  const crumb = (item: Item | null, text: string, title?: string) => (
    <button
      key={item?.key}
      type="button"
      class="gd-link plain"
      title={title}
      onClick={() => (item ? store.viewports.frame(side, item) : store.viewports.fit())}
    >
      {text}
    </button>
  );
  const hidden = path.slice(0, first + 1);
  return (
    <nav class="gd-breadcrumb" aria-label="Breadcrumb">
      {crumb(null, "All", "The whole graph")}
      {hidden.length > 0 &&
        crumb(hidden.at(-1) as Item, "…", hidden.map((item) => item.label).join(" › "))}
      {path
        .slice(first + 1)
        .map((item) => crumb(item, item.label, item.node?.name ?? item.box?.id))}
    </nav>
  );
}
