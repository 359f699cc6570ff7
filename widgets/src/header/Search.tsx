import { useComputed, useSignal, useSignalEffect } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { SIDES } from "../documents";
import { count } from "../format";
import { indexOf, search } from "../graph/search";
import type { Props } from "../store";

const SHOWN = 8;
const AFTER_TYPING_MS = 40;
const AFTER_DRAWING_MS = 500;

export function Search({ store }: Props) {
  const query = useSignal("");
  const isListed = useSignal(false);
  const current = useSignal(-1);
  const hits = useComputed(() =>
    search({ left: store.docs.left.value, right: store.docs.right.value }, query.value),
  ).value;

  useSignalEffect(() => {
    const timers = SIDES.map((side) => {
      const graph = store.docs[side].value;
      return setTimeout(() => graph && indexOf(graph, side), AFTER_DRAWING_MS);
    });
    return () => timers.forEach(clearTimeout);
  });

  const upcoming = hits[current.value + 1];
  useEffect(() => {
    const timer = setTimeout(() => upcoming && store.viewports.prepare(upcoming), AFTER_TYPING_MS);
    return () => clearTimeout(timer);
  }, [upcoming, store]);

  function go(to: number) {
    current.value = (to + hits.length) % hits.length;
    const hit = hits[current.value];
    if (hit) store.select({ side: hit.side, name: hit.name });
  }

  function onKeyDown(event: KeyboardEvent) {
    const backwards = event.key === "ArrowUp" || (event.key === "Enter" && event.shiftKey);
    if (event.key === "Escape") isListed.value = false;
    if (!hits.length || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    isListed.value = event.key !== "Enter";
    go(backwards ? Math.max(current.value, 0) - 1 : current.value + 1);
  }

  const first = Math.max(0, current.value - SHOWN + 2);
  return (
    <div class="gd-search">
      <input
        type="search"
        role="searchbox"
        aria-label="Search nodes, ops and values"
        placeholder="Search nodes, ops, values or /regex/"
        value={query}
        onKeyDown={onKeyDown}
        onInput={(event) => {
          [query.value, current.value, isListed.value] = [event.currentTarget.value, -1, true];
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
          {current.value >= 0 && `${count(current.value + 1)} of `}
          {count(hits.length)}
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
              aria-selected={first + at === current.value}
              onMouseDown={(event) => event.preventDefault()}
              onClick={() => {
                go(first + at);
                isListed.value = false;
              }}
            >
              <strong>{hit.op}</strong>
              <span>{hit.where || hit.name}</span>
              <small>{store.sideName(hit.side)}</small>
            </button>
          ))}
          {!hits.length && <p class="gd-muted">Nothing matches.</p>}
        </div>
      )}
    </div>
  );
}
