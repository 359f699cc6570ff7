import { signal } from "@preact/signals";
import type { Store } from "../store";

const fresh = () => ({
  optimizer: signal("adam"),
  what: signal("budget"),
  size: signal(""),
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
