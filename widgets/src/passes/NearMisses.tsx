import { IconButton } from "../controls/IconButton";
import { entry, type Selection } from "../documents";
import { count } from "../format";
import type { Props, Store } from "../store";
import { askWhyNot, type PassMiss, shownMisses } from "./misses";

/** A reason quotes the tool's own code between backticks. */
const Reason = ({ text }: { text: string }) => (
  <>{text.split("`").map((part, at) => (at % 2 ? <code key={at}>{part}</code> : part))}</>
);

function Row({ store, miss }: Props & { miss: PassMiss }) {
  const { nodes, reason, matched, pass } = miss;
  const chosen = store.selection.value;
  const at = chosen && store.graphOn(chosen.side) === "exported" ? nodes.indexOf(chosen.name) : -1;
  const go = (to: number) => store.selectIn("exported", nodes.at(to % nodes.length) ?? null);
  return (
    <li class={at < 0 ? undefined : "current"}>
      <button type="button" title="Show the next of these nodes" onClick={() => go(at + 1)}>
        <span class="gd-times">{count(nodes.length)}× </span>
        <span class="gd-pattern">
          <Reason text={reason} />
          {!store.askedPass.value && <span class="gd-muted">, for {pass}</span>}
        </span>
      </button>
      {at >= 0 && nodes.length > 1 && (
        <span class="gd-walk">
          {count(at + 1)} of {count(nodes.length)}
          <IconButton icon="back" label="Previous node" onClick={() => go(at - 1)} />
          <IconButton icon="step" label="Next node" onClick={() => go(at + 1)} />
        </span>
      )}
      <span class="gd-effect gd-muted" title="The ops around it that do fit the pattern">
        {matched} {matched === 1 ? "op fits" : "ops fit"}
      </span>
    </li>
  );
}

/** What there is to say of a pass beside its near misses. */
function standing(store: Store, name: string, misses: PassMiss[]): [string, string] {
  const attribution = store.docs.attribution.value;
  const pass = store.docs.state.value?.passes.find((it) => it.name === name);
  if (!pass?.enabled && !pass?.required) return ["is off.", "Switch it on to have it tried."];
  if (!attribution) return ["has not run yet.", ""];
  const hasFired = entry(attribution.effects, name) !== undefined;
  const [first, verb] = [misses[0], hasFired ? "fired." : "did not fire."];
  if (first?.nodes.length)
    return [verb, first.isClose ? "It came close here:" : "The nearest that it came:"];
  if (first || hasFired) return [verb, first?.reason ?? "It missed nothing narrowly."];
  const wasWatched = entry(attribution.nearMisses, name);
  return [verb, wasWatched ? "No near miss was found." : pass.noReason];
}

/** Where patterns almost matched: those of one pass, or the closest of all. */
export function NearMisses({ store }: Props) {
  const [asked, misses] = [store.askedPass.value, shownMisses(store)];
  const [verb, more] = asked ? standing(store, asked, misses) : [];
  return (
    <>
      {asked ? (
        <p>
          <span>
            <strong>
              {asked} {verb}
            </strong>{" "}
            {more}
          </span>
          <button
            type="button"
            class="gd-link"
            onClick={() => {
              store.askedPass.value = null;
            }}
          >
            All passes
          </button>
        </p>
      ) : (
        <p class="gd-muted">
          {misses.length ? "Patterns that almost matched." : "No pattern came close."} The ? beside
          a pass asks why it did not fire.
        </p>
      )}
      <ul aria-label="Near misses">
        {misses
          .filter((miss) => miss.nodes.length)
          .map((miss) => (
            <Row key={`${miss.pass} ${miss.reason}`} store={store} miss={miss} />
          ))}
      </ul>
    </>
  );
}

/** In the inspector: the patterns that this node stopped. */
export function StoppedPatterns({ store, selection }: Props & { selection: Selection }) {
  if (store.graphOn(selection.side) !== "exported") return null;
  const own = shownMisses(store).filter((miss) => miss.nodes.includes(selection.name));
  return own.map(({ pass, reason }) => (
    <p key={`${pass} ${reason}`} class="gd-stopped">
      It stopped{" "}
      <button type="button" class="gd-link" onClick={() => askWhyNot(store, pass)}>
        {pass}
      </button>
      : <Reason text={reason} />
    </p>
  ));
}
