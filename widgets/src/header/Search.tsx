import { useComputed, useSignal, useSignalEffect } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { SIDES } from "../documents";
import { count } from "../format";
import { focusPane } from "../frame/focus";
import { type Hit, indexOf, search } from "../graph/search";
import type { Props } from "../store";

const SHOWN = 8;
const AFTER_TYPING_MS = 40;
const AFTER_DRAWING_MS = 500;

export function Search({ store }: Props) {
  const query = useSignal("");
  const isListed = useSignal(false);
  const visited = useSignal<Hit | null>(null);
  const graphs = useComputed(() => ({
    left: store.docs.left.value,
    right: store.docs.right.value,
  }));
  const { hits, problem } = useComputed(() => search(graphs.value, query.value)).value;
  // A switch may have taken the visited match away, or put others before it.
  const { side, name } = visited.value ?? {};
  const current = visited.value ? hits.findIndex((h) => h.side === side && h.name === name) : -1;

  useSignalEffect(() => {
    const both = graphs.value;
    const timers = SIDES.map((each) => setTimeout(() => indexOf(both, each), AFTER_DRAWING_MS));
    return () => timers.forEach(clearTimeout);
  });

  const upcoming = hits[current + 1];
  useEffect(() => {
    const timer = setTimeout(() => upcoming && store.viewports.prepare(upcoming), AFTER_TYPING_MS);
    return () => clearTimeout(timer);
  }, [upcoming, store]);

  function go(to: number) {
    const hit = hits.at(to % hits.length) ?? null;
    visited.value = hit;
    if (hit) store.select({ side: hit.side, name: hit.name });
  }

  function onKeyDown(event: KeyboardEvent) {
    const backwards = event.key === "ArrowUp" || (event.key === "Enter" && event.shiftKey);
    if (event.key === "Escape") {
      event.preventDefault(); // it would empty the box
      focusPane(event.currentTarget as Element, store.selection.value?.side ?? "left");
    }
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (!hits.length || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    isListed.value = event.key !== "Enter";
    go(backwards ? Math.max(current, 0) - 1 : current + 1);
  }

  const first = Math.max(0, current - SHOWN + 2);
  return (
    <div class="gd-search">
      <input
        type="search"
        role="searchbox"
        aria-label="Search nodes, ops and values"
        placeholder="Search nodes, ops, values or /regex/"
        value={query}
        aria-invalid={!!problem}
        onKeyDown={onKeyDown}
        onInput={(event) => {
          [query.value, visited.value, isListed.value] = [event.currentTarget.value, null, true];
        }}
        onFocus={() => {
          isListed.value = true;
        }}
        onBlur={() => {
          isListed.value = false;
        }}
      />
      {query.value && (
        <output>
          {current >= 0 && `${count(current + 1)} of `}
          {problem ? "bad regex" : count(hits.length)}
        </output>
      )}
      {isListed.value && query.value && (
        <div class="gd-hits" role="listbox" aria-label="Matches">
          {hits.slice(first, first + SHOWN).map((hit, at) => (
            <button
              key={hit.side + hit.name}
              type="button"
              role="option"
              tabIndex={-1}
              aria-selected={first + at === current}
              onMouseDown={(event) => event.preventDefault()}
              onClick={() => {
                go(first + at);
                isListed.value = false;
              }}
            >
              <strong>{hit.op}</strong>
              <span>
                {hit.name} {hit.where && <small>{hit.where}</small>}
              </span>
              <small>{store.sideName(hit.side)}</small>
            </button>
          ))}
          <p class={problem ? "gd-alarm" : "gd-muted"}>
            {problem ??
              (hits.length ? "Enter: next match · Esc: to the graph" : "Nothing matches.")}
          </p>
        </div>
      )}
    </div>
  );
}
