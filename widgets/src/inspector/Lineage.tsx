import { entry, otherSide, type Selection } from "../documents";
import { counted } from "../format";
import { isPartition } from "../graph/ops";
import type { Props } from "../store";
import { Chips } from "./Chips";

/** Where a node came from or went, and through which pass. */
export function Lineage({ store, selection }: Props & { selection: Selection }) {
  const { side, name } = selection;
  const lineage = store.lineage.value;
  const attribution = store.docs.attribution.value;
  const [state, related] = [lineage.stateOf(side, name), lineage.counterparts(selection)];
  const [graph, other] = [store.graphOn(side), store.graphOn(otherSide(side))];
  const graphs = store.docs.state.value?.graphs ?? [];
  const isLater = graphs.indexOf(graph) > graphs.indexOf(other);
  // Passes are attributed to what the last graph gained and lost.
  const isAttributed = graph === "optimized" || (graph === "exported" && other === "optimized");
  const passes = isLater ? attribution?.makers : attribution?.removers;
  const pass = isAttributed ? entry(passes, name) : undefined;
  const described = store.docs.state.value?.passes.find((candidate) => candidate.name === pass);
  if (!store.docs.diff.value) return null;

  function story() {
    const isPair = store.docs.state.value?.isPair;
    const twin = store.nodeOf({ side: otherSide(side), name: related[0] ?? "" });
    if (!state && isPartition(twin)) return "It is compiled into:";
    if (!state) return isPair ? "The same in both models." : "No pass changed it.";
    if (isPair)
      return related.length ? "It corresponds to:" : "The other model has nothing like it.";
    const unknown =
      isAttributed && attribution?.done
        ? "no single pass"
        : !isAttributed || store.needs.value
          ? "a pass"
          : "a pass (finding which …)";
    const by = pass ? <strong>{pass}</strong> : unknown;
    const from = counted(related.length, "node");
    if (isLater) {
      const verb = state === "added" ? "Made" : "Changed";
      return related.length ? (
        <>
          {verb} by {by} from {from}:
        </>
      ) : (
        <>
          {verb} by {by}. Its lineage is unknown.
        </>
      );
    }
    return related.length ? `It became part of ${from}:` : <>Removed by {by}.</>;
  }

  return (
    <section>
      <p>{story()}</p>
      <Chips store={store} side={otherSide(side)} names={related} />
      {described && isLater && <p class="gd-muted">{described.description}</p>}
    </section>
  );
}
