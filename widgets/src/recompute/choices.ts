import { signal } from "@preact/signals";
import type { Store } from "../store";

const fresh = () => ({
  what: signal("budget"),
  size: signal(""),
  axis: signal("batch"),
  /** What the last search for a largest size found, and the total that it left. */
  largest: signal<{ text: string; total?: number } | null>(null),
  showsIteration: signal(true),
  showsCode: signal(false),
  /** The option whose occurrences are listed. */
  opened: signal<string | null>(null),
});
const byStore = new WeakMap<Store, ReturnType<typeof fresh>>();

/** What the user has set in the panel. It outlives the panel, which a change of tab unmounts. */
export function choicesOf(store: Store) {
  const choices = byStore.get(store) ?? fresh();
  byStore.set(store, choices);
  return choices;
}
