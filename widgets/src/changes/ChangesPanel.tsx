import { Choice } from "../controls/Choice";
import { IconButton } from "../controls/IconButton";
import { FIRST_PAIR } from "../documents";
import { count, counted, signed } from "../format";
import { familyOf } from "../graph/ops";
import { notableMisses } from "../passes/misses";
import { NearMisses } from "../passes/NearMisses";
import { Timings } from "../passes/Timings";
import type { ReplacementDoc, RewriteDoc } from "../protocol";
import { CHANGES_VIEWS, type Props, type Store } from "../store";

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
function Rewrites({ store }: Props) {
  const attribution = store.docs.attribution.value;
  const rewrites = attribution?.rewrites;
  if (!rewrites?.length) {
    const waiting = store.docs.status.value?.error
      ? "There is no optimized graph."
      : "Optimizing …";
    return <p class="gd-muted">{rewrites ? "The two graphs are the same." : waiting}</p>;
  }
  const sum = (of: (rewrite: RewriteDoc) => number) => rewrites.reduce((n, r) => n + of(r), 0);
  const changes = sum((rewrite) => rewrite.occurrences.length);
  return (
    <>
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
    </>
  );
}

const VIEWS = { Rewrites, "Near misses": NearMisses, Timings };

/** What the passes did, what they almost did, and what it is worth. */
export function ChangesPanel({ store }: Props) {
  const View = VIEWS[store.changesView.value];
  const near = notableMisses(store.docs.attribution.value).length;
  return (
    <div class="gd-changes">
      {!!store.docs.state.value?.passes.length && (
        <Choice
          label="View"
          options={CHANGES_VIEWS}
          value={store.changesView.value}
          text={(view) => (view === "Near misses" && near ? `${view} (${near})` : view)}
          onChoose={(view) => {
            store.changesView.value = view;
          }}
        />
      )}
      <View store={store} />
    </div>
  );
}
