import { figure } from "../format";
import type { TuneDoc } from "../protocol";
import type { Props } from "../store";

/** What each layer alone does to the outputs, with the switch that keeps it in float32. */
export function Effects({ store, tuning }: Props & { tuning: TuneDoc }) {
  const blocked = new Set(store.docs.state.value?.lowering?.blocked);
  const sizes = tuning.layers.map(({ effect }) => (typeof effect === "number" ? effect : 0));
  const largest = Math.max(...sizes) || 1;
  const side = store.sideOf("exported");
  /** An exporter's own names, such as node_MatMul_728, do not say where in the model a node is. */
  function titleOf(name: string) {
    const node = side && store.nodeOf({ side, name });
    return node?.scope && !name.includes("/") ? `${node.scope} · ${node.op}` : name;
  }
  return (
    <figure>
      <figcaption>Each layer's own {tuning.layerMetric}: tick to keep it in float32</figcaption>
      <div class="gd-list gd-effects">
        {tuning.layers.map(({ name, op, effect, nodes }) => {
          const isKept = nodes.every((node) => blocked.has(node));
          const share = typeof effect === "number" ? effect / largest : 1;
          return (
            <div key={name}>
              <input
                type="checkbox"
                aria-label={`Keep ${name} in float32`}
                checked={isKept}
                disabled={!!store.needs.value || store.isWaiting.value}
                onChange={() => store.ask("block", { entries: nodes, on: !isKept })}
              />
              <button
                type="button"
                class="gd-link"
                title={`${op} ${name}`}
                onClick={() => store.selectIn("exported", nodes[0] ?? null)}
              >
                <bdi>{titleOf(name)}</bdi>
              </button>
              <code style={{ "--gd-strength": `${Math.round(100 * share)}%` }}>
                {figure(effect)}
              </code>
            </div>
          );
        })}
      </div>
    </figure>
  );
}
