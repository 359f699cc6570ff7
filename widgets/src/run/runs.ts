import type { Side } from "../documents";
import type { RunDoc } from "../protocol";
import type { Store } from "../store";

/** The run of a pane's graph, whether or not it is the one that moved last. */
export function runOn(store: Store, side: Side): RunDoc | undefined {
  const latest = store.docs.run.value;
  const runs = latest ? [latest, ...latest.others] : [];
  return runs.find(({ graph }) => graph === store.graphOn(side));
}
