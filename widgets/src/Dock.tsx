import { ComparePanel } from "./compare/ComparePanel";
import { MemoryPanel } from "./memory/MemoryPanel";
import { ProfilePanel } from "./profile/ProfilePanel";
import { RecomputePanel } from "./recompute/RecomputePanel";
import { RunPanel } from "./run/RunPanel";
import { type Props, TABS } from "./store";

const PANELS = {
  Run: RunPanel,
  Compare: ComparePanel,
  Memory: MemoryPanel,
  Recompute: RecomputePanel,
  Profile: ProfilePanel,
};

const NOTES = {
  kernel: "A saved page: faded controls need a running kernel",
  model: "From a file: faded controls need the model",
};

function Activity({ store }: Props) {
  const activity = store.docs.activity.value;
  const needs = store.docs.state.value?.needs;
  if (store.isGone.value) return null;
  if (!activity && !store.isWaiting.value) {
    return needs ? <span class="gd-activity">{NOTES[needs]}</span> : null;
  }
  return (
    <div class="gd-activity" role="status">
      <span class="gd-spinner" />
      {activity ?? "Waiting for the kernel"} …
      {activity && (
        <button type="button" class="gd-link" onClick={() => store.request("cancel", {})}>
          Cancel
        </button>
      )}
    </div>
  );
}

/** The tabs under the graphs, and the open one's panel. */
export function Dock({ store }: Props) {
  const Panel = PANELS[store.tab.value];

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by) return;
    const at = (TABS.indexOf(store.tab.value) + by + TABS.length) % TABS.length;
    const tab = (event.currentTarget as Element).children[at] as HTMLElement;
    tab.focus();
    tab.click();
  }

  return (
    <footer class="gd-dock">
      <div class="gd-tabs">
        <div role="tablist" onKeyDown={onKeyDown}>
          {TABS.map((tab) => (
            <button
              key={tab}
              type="button"
              role="tab"
              aria-selected={tab === store.tab.value}
              tabIndex={tab === store.tab.value ? 0 : -1}
              onClick={() => {
                store.tab.value = tab;
              }}
            >
              {tab}
            </button>
          ))}
        </div>
        <Activity store={store} />
      </div>
      <div class="gd-panel" role="tabpanel" aria-label={store.tab.value}>
        <Panel store={store} />
      </div>
    </footer>
  );
}
