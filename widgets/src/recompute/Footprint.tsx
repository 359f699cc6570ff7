import type { Signal } from "@preact/signals";
import { bytes } from "../format";
import type { RecomputeDoc } from "../protocol";

/** All that a card holds at the peak, as one bar. */
export function Footprint({ plan, optimizer }: { plan: RecomputeDoc; optimizer: Signal<string> }) {
  const { weight_bytes, input_bytes, gradient_bytes } = plan.footprint;
  const gradients = plan.gradientsAtPeak;
  const parts = Object.entries({
    weights: weight_bytes + input_bytes,
    state: (plan.states[optimizer.value] ?? 0) * gradient_bytes,
    gradients,
    activations: plan.peak_bytes - gradients,
  });
  const titles: Record<string, string> = {
    weights: "Parameters, buffers and inputs",
    state: "What the optimizer keeps between steps",
    gradients: "Those that exist at the peak. The others come later, as activations are freed",
    activations: "The rest of the peak",
  };
  return (
    <div class="gd-row gd-footprint" role="group" aria-label="Whole card">
      <span>
        Whole card <strong>{bytes(parts.reduce((sum, [, size]) => sum + size, 0))}</strong>
      </span>
      <div class="gd-stack">
        {parts.map(([name, size]) => (
          <i key={name} class={`gd-key ${name}`} style={{ flexGrow: size }} title={name} />
        ))}
      </div>
      {parts.map(([name, size]) => (
        <span key={name} class="gd-muted" title={titles[name]}>
          <i class={`gd-key ${name}`} />{" "}
          {name === "state" && (
            <select
              aria-label="Optimizer"
              value={optimizer.value}
              onChange={({ currentTarget }) => {
                optimizer.value = currentTarget.value;
              }}
            >
              {Object.keys(plan.states).map((known) => (
                <option key={known}>{known}</option>
              ))}
            </select>
          )}{" "}
          {name} {bytes(size)}
          {name === "gradients" && size < gradient_bytes && ` of ${bytes(gradient_bytes)}`}
        </span>
      ))}
    </div>
  );
}
