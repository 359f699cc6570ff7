import { IconButton } from "../controls/IconButton";
import { SIDES } from "../documents";
import { counted } from "../format";
import type { Props } from "../store";
import { zoomed } from "./camera";
import { SIGNS } from "./ItemView";
import { Pane } from "./Pane";

export function Graphs({ store }: Props) {
  const { viewports } = store;
  const zoom = (factor: number) =>
    viewports.move("left", zoomed(viewports.panes.left.camera.peek(), factor));
  const changes = store.lineage.value.changes.length;
  return (
    <div class="gd-graphs">
      {SIDES.map((side) => (
        <Pane key={side} store={store} side={side} />
      ))}
      <div class="gd-toolbar">
        <ul class="gd-legend" aria-label="Legend">
          {Object.entries(SIGNS).map(([state, sign]) => (
            <li key={state}>
              <span class={`gd-badge gd-${state}`}>{sign}</span>
              {state}
            </li>
          ))}
        </ul>
        <span class="gd-muted">{store.docs.diff.value && counted(changes, "change")}</span>
        <IconButton
          icon="up"
          label="Previous change"
          hint="P"
          disabled={!changes}
          onClick={() => store.stepChange(-1)}
        />
        <IconButton
          icon="down"
          label="Next change"
          hint="N"
          disabled={!changes}
          onClick={() => store.stepChange(1)}
        />
        <span class="gd-divider" />
        <IconButton icon="minus" label="Zoom out" hint="−" onClick={() => zoom(0.8)} />
        <IconButton icon="plus" label="Zoom in" hint="+ or Ctrl+wheel" onClick={() => zoom(1.25)} />
        <IconButton icon="fit" label="Fit to view" hint="0" onClick={() => viewports.fit()} />
        <IconButton icon="fold" label="Close all scopes" onClick={() => viewports.closeAll()} />
      </div>
    </div>
  );
}
