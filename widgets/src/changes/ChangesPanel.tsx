import { IconButton } from "../controls/IconButton";
import { FIRST_PAIR } from "../documents";
import { count, counted, signed } from "../format";
import { familyOf } from "../graph/ops";
import type { ReplacementDoc, RewriteDoc } from "../protocol";
import type { Props, Store } from "../store";

/** Which of a rewrite's occurrences holds the selection, or -1. */
function selectedIn(store: Store, { occurrences }: RewriteDoc): number {
  const at = store.selection.value;
  const graph = at && store.graphOn(at.side);
  if (!at || (graph !== FIRST_PAIR.left && graph !== FIRST_PAIR.right)) return -1;
  const part = graph === FIRST_PAIR.left ? "before" : "after";
  return occurrences.findIndex((each) => each[part].includes(at.name));
}

/** The ops of a pattern, in their colours. Its text stays as Python prints it. */
const Pattern = ({ text }: { text: string }) => (
  <>
    {text.split(/( \+ | → | removed$| added$| changed$)/).map((part, at) =>
      at % 2 || !part ? (
        part
      ) : (
        <b key={at} class={familyOf(part.replace(/^[\d,]+ /, ""))}>
          {part}
        </b>
      ),
    )}
  </>
);

function Row({ store, rewrite, isSettled }: Props & { rewrite: RewriteDoc; isSettled: boolean }) {
  const { pattern, passes, nodes, occurrences } = rewrite;
  const at = selectedIn(store, rewrite);

  function go(to: number) {
    const { before, after } = occurrences.at(to % occurrences.length) as ReplacementDoc;
    if (after[0] === undefined) store.selectIn(FIRST_PAIR.left, before[0] ?? null);
    else store.selectIn(FIRST_PAIR.right, after[0]);
  }

  const unknown = isSettled ? "no single pass" : store.needs.value ? "a pass" : "…";
  return (
    <li class={at < 0 ? undefined : "current"}>
      <button type="button" title="Show the next occurrence" onClick={() => go(at + 1)}>
        <span class="gd-times">{count(occurrences.length)}× </span>
        <span class="gd-pattern">
          <Pattern text={pattern} />
          {!store.docs.state.value?.isPair && (
            <span class="gd-muted">, by {passes.join(", ") || unknown}</span>
          )}
        </span>
      </button>
      {at >= 0 && (
        <span class="gd-walk">
          {count(at + 1)} of {count(occurrences.length)}
          <IconButton icon="back" label="Previous occurrence" onClick={() => go(at - 1)} />
          <IconButton icon="step" label="Next occurrence" onClick={() => go(at + 1)} />
        </span>
      )}
      <span class="gd-effect" title="Its effect on the number of nodes">
        {signed(nodes)}
      </span>
    </li>
  );
}

/** What the optimizer did: a row for each kind of rewrite. */
export function ChangesPanel({ store }: Props) {
  const attribution = store.docs.attribution.value;
  const rewrites = attribution?.rewrites;
  if (!rewrites?.length) {
    const waiting = store.docs.status.value?.error
      ? "There is no optimized graph."
      : "Optimizing …";
    return (
      <div>
        <p class="gd-muted">{rewrites ? "The two graphs are the same." : waiting}</p>
      </div>
    );
  }
  const sum = (of: (rewrite: RewriteDoc) => number) => rewrites.reduce((n, r) => n + of(r), 0);
  const changes = sum((rewrite) => rewrite.occurrences.length);
  return (
    <div class="gd-changes">
      <p>
        <span>
          <strong>{counted(changes, "change")}</strong> of {counted(rewrites.length, "kind")}.{" "}
          <span class="gd-muted">Click a row to walk through it.</span>
        </span>
        <strong>{signed(sum((rewrite) => rewrite.nodes))} nodes</strong>
      </p>
      <ul aria-label="Rewrites">
        {rewrites.map((rewrite) => (
          <Row
            key={`${rewrite.pattern} ${rewrite.passes}`}
            store={store}
            rewrite={rewrite}
            isSettled={!!attribution?.done && !attribution.error}
          />
        ))}
      </ul>
    </div>
  );
}
