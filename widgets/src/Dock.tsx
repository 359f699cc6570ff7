import { useSignal, useSignalEffect } from "@preact/signals";
import { ChangesPanel } from "./changes/ChangesPanel";
import { CheckPanel } from "./check/CheckPanel";
import { ComparePanel } from "./compare/ComparePanel";
import { asPercent, Divider } from "./controls/Divider";
import { IconButton } from "./controls/IconButton";
import { DynamoPanel } from "./dynamo/DynamoPanel";
import { KernelPanel } from "./dynamo/KernelPanel";
import { MemoryPanel } from "./memory/MemoryPanel";
import { PartitionsPanel } from "./partitions/PartitionsPanel";
import { ProfilePanel } from "./profile/ProfilePanel";
import { RecomputePanel } from "./recompute/RecomputePanel";
import { RunPanel } from "./run/RunPanel";
import { type Props, TABS, type Tab } from "./store";
import { TunePanel } from "./tune/TunePanel";

const PANELS = {
  Changes: ChangesPanel,
  Partitions: PartitionsPanel,
  Dynamo: DynamoPanel,
  Kernel: KernelPanel,
  Run: RunPanel,
  Compare: ComparePanel,
  Check: CheckPanel,
  Tune: TunePanel,
  Memory: MemoryPanel,
  Recompute: RecomputePanel,
  Profile: ProfilePanel,
};

/** Until the divider is dragged. */
const FIRST_HEIGHTS: Partial<Record<Tab, string>> = { Run: "short", Recompute: "tall" };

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

/** The open panel, with the tabs under it: they stay put, and what they open is always in view. */
export function Dock({ store }: Props) {
  const open = store.tab.value;
  const Panel = PANELS[open];
  const hasPartitions = !!store.docs.partitions.value || open === "Partitions";
  const isTraced = !!store.docs.state.value?.tracing;
  const tabs = TABS.filter(
    (tab) =>
      (tab !== "Partitions" || hasPartitions) &&
      (isTraced || tab === open || (tab !== "Dynamo" && tab !== "Kernel")),
  );
  const isFolded = useSignal(false);
  const [shortShare, tallShare] = [useSignal<number | null>(null), useSignal<number | null>(null)];
  const share = open === "Run" ? shortShare : tallShare;
  useSignalEffect(() => {
    if (store.tab.value) isFolded.value = false;
  });

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by) return;
    const at = (tabs.indexOf(store.tab.value) + by + tabs.length) % tabs.length;
    const tab = (event.currentTarget as Element).children[at] as HTMLElement;
    tab.focus();
    tab.click();
  }

  return (
    <>
      {!isFolded.value && <Divider label="Height of the panel" sizes="below" share={share} />}
      <div
        class={`gd-panel ${share.value === null ? (FIRST_HEIGHTS[open] ?? "") : ""}`}
        style={{ "--gd-panel": asPercent(share) }}
        role="tabpanel"
        aria-label={open}
        hidden={isFolded.value}
      >
        <Panel store={store} />
      </div>
      <footer class="gd-tabs">
        <div role="tablist" onKeyDown={onKeyDown}>
          {tabs.map((tab) => (
            <button
              key={tab}
              type="button"
              role="tab"
              aria-selected={tab === store.tab.value}
              tabIndex={tab === store.tab.value ? 0 : -1}
              onClick={() => {
                [store.tab.value, isFolded.value] = [tab, false];
              }}
            >
              {tab}
            </button>
          ))}
        </div>
        <Activity store={store} />
        <IconButton
          icon={isFolded.value ? "up" : "down"}
          label={isFolded.value ? "Show the panel" : "Hide the panel"}
          onClick={() => {
            isFolded.value = !isFolded.value;
          }}
        />
      </footer>
    </>
  );
}
