import { Live } from "../controls/Live";
import { bytes } from "../format";
import { colourOf } from "./Iteration";
import type { PlanProps } from "./RecomputePanel";

function LoopChoice({ store, plan }: PlanProps) {
  const { optimizer, accumulate } = plan.footprint;
  return (
    <Live store={store} withoutModel>
      <select
        aria-label="Optimizer"
        value={optimizer}
        onChange={async ({ currentTarget }) => {
          await store.ask("loop", { optimizer: currentTarget.value });
          if (store.problem.peek()) currentTarget.value = optimizer;
        }}
      >
        {[...new Set([...plan.optimizers, optimizer])].map((name) => (
          <option key={name}>{name}</option>
        ))}
      </select>
      <label title="Micro-batches whose gradients are added up for each step of the optimizer">
        accumulate{" "}
        <input
          type="number"
          min={1}
          value={accumulate}
          onChange={({ currentTarget }) => {
            if (currentTarget.value && currentTarget.reportValidity())
              store.ask("loop", { accumulate: currentTarget.valueAsNumber });
          }}
        />
      </label>
    </Live>
  );
}

/** All that a card holds over an iteration, and what makes up the most. */
export function Footprint({ store, plan }: PlanProps) {
  const { total_bytes, at_peak, peak_at, reserve_bytes, context_bytes, margin_bytes, notes } =
    plan.footprint;
  const sizes = Object.entries(plan.sizes).map(([name, size]) => `${name} ${size}`);
  return (
    <div class="gd-footprint" role="group" aria-label="Whole card">
      <div class="gd-row">
        <span>
          Whole card <strong>{bytes(total_bytes)}</strong>
          {margin_bytes > 0 && (
            <span
              title={
                context_bytes
                  ? `The allocator's reserve ${bytes(reserve_bytes)}, the context ${bytes(context_bytes)}`
                  : "As given in margin="
              }
            >
              {` + ${bytes(margin_bytes)} margin`}
            </span>
          )}
          <span class="gd-muted">{[` in ${peak_at}`, ...sizes].join(", ")}</span>
        </span>
        <LoopChoice store={store} plan={plan} />
      </div>
      <div class="gd-row gd-parts gd-muted" title="At the peak">
        {Object.entries(at_peak).map(([part, size]) => (
          <span key={part}>
            <i class="gd-key" style={{ background: colourOf(part, store.isDark.value) }} /> {part}{" "}
            {bytes(size)}
          </span>
        ))}
      </div>
      {notes.map((note) => (
        <p key={note} class="gd-muted">
          {note}
        </p>
      ))}
    </div>
  );
}
