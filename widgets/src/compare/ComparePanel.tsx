import { Live } from "../controls/Live";
import { SIDES } from "../documents";
import { figure } from "../format";
import type { BlameDoc, LayerDoc } from "../protocol";
import type { Props, Store } from "../store";
import { BlameCard } from "./BlameCard";
import { ErrorPlot } from "./ErrorPlot";
import { Headline } from "./Headline";

/** A cure leaves the setting that was blamed, and the card must outlive that and a change of tab. */
const lastBlames = new WeakMap<Store, BlameDoc>();

function Layers({ store, layers }: Props & { layers: LayerDoc[] }) {
  const measured = layers.filter(({ effect }) => effect !== null);

  function show(layer: string) {
    const sides = store.docs.state.value?.isPair ? SIDES : [...SIDES].reverse();
    for (const side of sides) {
      const nodes = store.docs[side].value?.nodes;
      const node = nodes?.find(({ scope, name }) => scope === layer || name === layer);
      if (node) return store.select({ side, name: node.name });
    }
  }

  return (
    <figure>
      <figcaption>
        {measured.length ? "Effect on the outputs" : "Layers that add the most error"}
      </figcaption>
      <div class="gd-list">
        {(measured.length ? measured : layers).slice(0, 30).map(({ name, added, effect }) => (
          <button key={name} type="button" title={name} onClick={() => show(name)}>
            <span>{name}</span>
            <code>{effect === null ? `+${figure(added)}` : figure(effect)}</code>
          </button>
        ))}
        {!layers.length && <p class="gd-muted">None does.</p>}
      </div>
    </figure>
  );
}

export function ComparePanel({ store }: Props) {
  const comparison = store.docs.compare.value?.optimized;
  const current = store.docs.blame.value?.optimized;
  if (current?.passes.length) lastBlames.set(store, current);
  else if (current) lastBlames.delete(store);
  const blame = current ?? lastBlames.get(store);
  const isWaiting = store.isWaiting.value;

  /** The comparison marks the wrong nodes in the graphs. */
  async function findCause() {
    await store.ask("analyze", { name: "blame" });
    const hasValue = !!store.docs.blame.value?.optimized?.value;
    if (hasValue && !store.docs.compare.value?.optimized) store.ask("analyze", { name: "compare" });
  }

  return (
    <div class="gd-compare">
      <div class="gd-row">
        <Live store={store} capability="run">
          <button
            type="button"
            class={comparison ? "" : "primary"}
            disabled={isWaiting}
            onClick={() => store.ask("analyze", { name: "compare" })}
          >
            Compare values
          </button>
          <button
            type="button"
            class={comparison?.ok === false && !current ? "primary" : ""}
            disabled={isWaiting}
            onClick={findCause}
          >
            {store.docs.state.value?.isPair ? "Find the cause" : "Blame a pass"}
          </button>
        </Live>
        {comparison && <Headline told={comparison} isOk={comparison.ok} />}
        {!comparison && !current && (
          <span class="gd-muted">
            Runs both graphs, and checks every value that they share. It keeps the metric and limit
            of the last check.
          </span>
        )}
      </div>
      {(comparison || blame) && (
        <div class="gd-columns">
          {blame && <BlameCard store={store} blame={blame} isEarlier={!current} />}
          {comparison && (
            <>
              <figure class="gd-wide">
                <figcaption>Relative error, value by value</figcaption>
                <div class="gd-plot">
                  <ErrorPlot store={store} rows={comparison.rows} />
                </div>
              </figure>
              <Layers store={store} layers={comparison.layers} />
            </>
          )}
        </div>
      )}
    </div>
  );
}
