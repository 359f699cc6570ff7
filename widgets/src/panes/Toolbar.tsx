import { IconButton } from "../controls/IconButton";
import { Search } from "../header/Search";
import type { Props } from "../store";
import { SIGNS } from "./ItemView";

export function Toolbar({ store }: Props) {
  const { viewports } = store;
  const { hasChanges } = store.lineage.value;
  return (
    <div class="gd-toolbar">
      <Search store={store} />
      <div class="gd-tools">
        <ul class="gd-legend" aria-label="Legend">
          {Object.entries(SIGNS).map(([state, sign]) => (
            <li key={state}>
              <span class={`gd-badge gd-${state}`}>{sign}</span>
              {state}
            </li>
          ))}
        </ul>
        <IconButton
          icon="up"
          label="Previous change"
          hint="P"
          disabled={!hasChanges}
          onClick={() => store.stepChange(-1)}
        />
        <IconButton
          icon="down"
          label="Next change"
          hint="N"
          disabled={!hasChanges}
          onClick={() => store.stepChange(1)}
        />
        <span class="gd-divider" />
        <IconButton icon="minus" label="Zoom out" hint="−" onClick={() => viewports.zoom(0.8)} />
        <IconButton
          icon="plus"
          label="Zoom in"
          hint="+ or Ctrl+wheel"
          onClick={() => viewports.zoom(1.25)}
        />
        <IconButton icon="fit" label="Fit to view" hint="0" onClick={() => viewports.fit()} />
        <IconButton icon="fold" label="Close all scopes" onClick={() => viewports.closeAll()} />
      </div>
    </div>
  );
}
