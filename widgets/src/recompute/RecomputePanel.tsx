import { useEffect } from "preact/hooks";
import { Choice } from "../controls/Choice";
import { Code } from "../controls/Code";
import { Live } from "../controls/Live";
import { Suggestions } from "../controls/Suggestions";
import { bytes, percent } from "../format";
import type { RecomputeDoc } from "../protocol";
import type { Props, Store } from "../store";
import { Curve } from "./Curve";
import { choicesOf } from "./choices";
import { Footprint } from "./Footprint";
import { Frontier } from "./Frontier";
import { Options } from "./Options";
import { StartTraining } from "./StartTraining";

export interface PlanProps extends Props {
  plan: RecomputeDoc;
}

function Levels({ store, plan }: PlanProps) {
  const set = (level: number) => store.ask("plan", { how: "configure", level });
  if (plan.levels.length > 2) {
    const names = ["My list", "Each layer", "… compromised too"];
    return (
      <Choice
        label="Level"
        options={names}
        value={names[plan.level] ?? ""}
        onChoose={(name) => set(names.indexOf(name))}
      />
    );
  }
  return (
    <button type="button" aria-pressed={plan.level > 0} onClick={() => set(plan.level ? 0 : 1)}>
      Recompute each layer
    </button>
  );
}

const CARDS = [8, 12, 16, 24, 32, 40, 48, 80, 96].map((size) => `${size} GiB`);
const sharesOf = (peak: number) =>
  [0.75, 0.5, 0.35, 0.25].map((share) => bytes(Math.round(share * peak)));

function Fit({ store, plan }: PlanProps) {
  const { what, size, axis, largest } = choicesOf(store);
  const axes = [...new Set(["batch", "seq", ...Object.keys(plan.sizes)])];
  function fit(event: SubmitEvent) {
    event.preventDefault();
    store.viewports.touch();
    store.ask("plan", { how: "fit", [what.value]: size.value });
  }
  async function search({ currentTarget }: Event) {
    if (!(currentTarget as HTMLButtonElement).form?.reportValidity()) return;
    store.viewports.touch();
    const text = await store.ask("largest", { axis: axis.value, total: size.value });
    const total = store.docs.recompute.peek()?.footprint.total_bytes;
    largest.value = text ? { text, total } : null;
  }
  return (
    <form class="gd-row gd-fit" onSubmit={fit}>
      <select
        aria-label="What must fit"
        value={what.value}
        onChange={({ currentTarget }) => {
          what.value = currentTarget.value;
        }}
      >
        <option value="budget">Peak of</option>
        <option value="total">Card of</option>
      </select>
      <Suggestions
        offers={what.value === "total" ? CARDS : sharesOf(plan.unplanned_peak_bytes)}
        onPick={(offer) => {
          size.value = offer;
        }}
      >
        <input
          type="text"
          aria-label="Budget"
          placeholder="24 GiB"
          required
          value={size}
          onInput={({ currentTarget }) => {
            size.value = currentTarget.value;
          }}
        />
      </Suggestions>
      <button type="submit" class="primary">
        Fit
      </button>
      {plan.canPick && what.value === "total" && (
        <Live store={store}>
          <button type="button" title="The largest size that fits this card" onClick={search}>
            Find the largest
          </button>
          <select
            aria-label="Axis"
            value={axis.value}
            onChange={({ currentTarget }) => {
              axis.value = currentTarget.value;
            }}
          >
            {axes.map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
        </Live>
      )}
    </form>
  );
}

/** A card's size is easily given to a step that was recorded for the CPU. */
function ForTheCpu({ store }: Props) {
  const controls = store.docs.state.value?.controls ?? [];
  const has = (name: string, value: string) =>
    controls.some((control) => control.name === name && control.value === value);
  const asksForCard = choicesOf(store).what.value === "total";
  if (!asksForCard || !has("device", "cpu") || !has("plan_for", "device")) return null;
  return (
    <div class="gd-row">
      <span class="gd-muted">This counts the CPU's kernels, and no margin.</span>
      <Live store={store}>
        <button
          type="button"
          class="gd-link"
          onClick={() => store.ask("configure", { settings: { plan_for: "cuda" } })}
        >
          Plan for a CUDA card
        </button>
      </Live>
    </div>
  );
}

function Planning({ store, plan }: PlanProps) {
  const { largest, showsCode } = choicesOf(store);
  const status = store.docs.status.value;
  const isMissing =
    plan.canPick &&
    !!status &&
    !status.busy &&
    !status.closed &&
    store.needs.value !== "kernel" &&
    !store.docs.frontier.value;
  useEffect(() => {
    if (isMissing) store.ask("analyze", { name: "frontier" });
  }, [store, isMissing]);
  return (
    <div class="gd-recompute">
      <div class="gd-row">
        <Live store={store} withoutModel>
          <Fit store={store} plan={plan} />
          <Levels store={store} plan={plan} />
          <button
            type="button"
            disabled={!plan.isPlanned}
            onClick={() => store.ask("plan", { how: "reset" })}
          >
            Keep all
          </button>
        </Live>
      </div>
      <div class="gd-row">
        <output class="gd-outcome" aria-label="Predicted peak">
          <span class="gd-muted">Predicted peak</span> <strong>{bytes(plan.peak_bytes)}</strong>
          {plan.isPlanned && (
            <span class="gd-muted">
              {` from ${bytes(plan.unplanned_peak_bytes)}, for `}
              {percent(plan.extra_flops / plan.step_flops)} more FLOPs
            </span>
          )}
        </output>
        <button
          type="button"
          class="gd-take"
          aria-pressed={showsCode.value}
          onClick={() => {
            showsCode.value = !showsCode.value;
          }}
        >
          Take it to training
        </button>
      </div>
      {largest.value?.total === plan.footprint.total_bytes && (
        <output aria-label="Largest size">{largest.value.text}</output>
      )}
      <ForTheCpu store={store} />
      {showsCode.value && <Code pieces={plan.code} />}
      <div class="gd-columns">
        <Options store={store} plan={plan} />
        <Curve store={store} plan={plan} />
        <Frontier store={store} plan={plan} />
      </div>
      <Footprint store={store} plan={plan} />
    </div>
  );
}

function whyEmpty({ docs }: Store) {
  if (!docs.state.value?.train)
    return "Training keeps activations for the backward pass. Here you choose which to compute again instead.";
  if (docs.status.value?.busy) return "Finding what can be recomputed …";
  if (docs.status.value?.error) return "There is no plan without an optimized graph.";
  return "No plan is stored for this setting of the passes. Reset goes back to the first.";
}

export function RecomputePanel({ store }: Props) {
  const plan = store.docs.recompute.value;
  if (plan) return <Planning store={store} plan={plan} />;
  return (
    <div>
      <div class="gd-row">
        <StartTraining store={store} />
        <span class="gd-muted">{whyEmpty(store)}</span>
      </div>
    </div>
  );
}
