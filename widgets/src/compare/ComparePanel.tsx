import { Live } from "../controls/Live";
import { figure } from "../format";
import type { Props } from "../store";
import { BlameCard } from "./BlameCard";
import { ErrorPlot } from "./ErrorPlot";

export function ComparePanel({ store }: Props) {
  const comparison = store.docs.compare.value?.optimized;
  const blame = store.docs.blame.value?.optimized;
  const isWaiting = store.isWaiting.value;

  function show(layer: string) {
    const side = store.sideOf("optimized") ?? "right";
    const nodes = store.docs[side].value?.nodes;
    const node = nodes?.find(({ scope, name }) => scope === layer || name === layer);
    if (node) store.select({ side, name: node.name });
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
          {!store.docs.state.value?.isPair && (
            <button
              type="button"
              class={comparison?.ok === false && !blame ? "primary" : ""}
              disabled={isWaiting}
              onClick={() => store.ask("analyze", { name: "blame" })}
            >
              Blame a pass
            </button>
          )}
        </Live>
        {comparison && (
          <span class={`gd-verdict ${comparison.first_bad ? "bad" : "good"}`}>
            {comparison.headline}
          </span>
        )}
        {comparison?.export && (
          <span class={comparison.export.ok ? "gd-muted" : "gd-verdict bad"}>
            {comparison.export.text}
          </span>
        )}
        {!comparison && !blame && (
          <span class="gd-muted">Runs both graphs, and checks every value that they share.</span>
        )}
      </div>
      {(comparison || blame) && (
        <div class="gd-columns">
          {comparison && (
            <figure class="gd-wide">
              <figcaption>Relative error of each shared value, in order of execution</figcaption>
              <div class="gd-plot">
                <ErrorPlot store={store} rows={comparison.rows} />
              </div>
            </figure>
          )}
          {blame ? (
            <BlameCard store={store} blame={blame} />
          ) : (
            <figure>
              <figcaption>Layers that add the most error</figcaption>
              <div class="gd-list">
                {comparison?.layers.slice(0, 30).map(({ name, added }) => (
                  <button key={name} type="button" title={name} onClick={() => show(name)}>
                    <span>{name}</span>
                    <code>+{figure(added)}</code>
                  </button>
                ))}
                {!comparison?.layers.length && <p class="gd-muted">None does.</p>}
              </div>
            </figure>
          )}
        </div>
      )}
    </div>
  );
}
