import { useMemo } from "preact/hooks";
import type { Side } from "../documents";
import type { Placed } from "../layout/scene";
import type { Props } from "../store";
import { contains, viewOf } from "./camera";

const [WIDTH, HEIGHT] = [52, 112];

export function Minimap({ store, side }: Props & { side: Side }) {
  const pane = store.viewports.panes[side];
  const [scene, lineage] = [pane.scene.value, store.lineage.value];
  const outlines = useMemo(() => {
    const paths: Record<string, string> = {};
    const kindOf = ({ open, item }: Placed) =>
      open ? "open" : ((item.node && lineage.stateOf(side, item.node.name)) ?? "kept");
    for (const placed of scene?.placed.values() ?? []) {
      const { x, y, width, height } = placed;
      paths[kindOf(placed)] =
        `${paths[kindOf(placed)] ?? ""}M${x},${y}h${width}v${height}h${-width}z`;
    }
    return Object.entries(paths).map(([kind, path]) => (
      <path key={kind} class={`gd-${kind}`} d={path} />
    ));
  }, [scene, lineage, side]);
  const view = viewOf(pane.camera.value, pane.size.value);
  if (!scene || contains(view, { x: 0, y: 0, width: scene.width, height: scene.height }, -24))
    return null;

  function jump(event: PointerEvent) {
    if (!event.buttons || !scene) return;
    const map = event.currentTarget as SVGElement;
    const { left, top } = map.getBoundingClientRect();
    map.setPointerCapture(event.pointerId);
    const [x, y] = [
      ((event.clientX - left) / WIDTH) * scene.width,
      ((event.clientY - top) / HEIGHT) * scene.height,
    ];
    store.viewports.move(side, { x, y, zoom: pane.camera.value.zoom });
  }

  return (
    <svg
      class="gd-minimap"
      role="img"
      aria-label="Minimap"
      width={WIDTH}
      height={HEIGHT}
      viewBox={`0 0 ${scene.width} ${scene.height}`}
      preserveAspectRatio="none"
      onPointerDown={jump}
      onPointerMove={jump}
    >
      {outlines}
      <rect class="gd-viewport" {...view} />
    </svg>
  );
}
