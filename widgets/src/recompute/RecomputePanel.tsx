import { useEffect } from "preact/hooks";
import { Choice } from "../controls/Choice";
import { Live } from "../controls/Live";
import { bytes, percent } from "../format";
import type { RecomputeDoc } from "../protocol";
import type { Props, Store } from "../store";
import { Code } from "./Code";
import { Curve } from "./Curve";
import { choicesOf } from "./choices";
import { Footprint } from "./Footprint";
import { Frontier } from "./Frontier";
import { Options } from "./Options";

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
        {largest.value?.total === plan.footprint.total_bytes && (
          <output aria-label="Largest size">{largest.value.text}</output>
        )}
      </div>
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
  const [plan, state] = [store.docs.recompute.value, store.docs.state.value];
  if (plan) return <Planning store={store} plan={plan} />;
  const targets = state?.controls.find(({ name }) => name === "target")?.choices;
  const settings = { train: true, ...(targets?.includes("torch") && { target: "torch" }) };
  return (
    <div>
      <div class="gd-row">
        {state?.canTrain && !state.train && !state.isPair && (
          <Live store={store}>
            <button type="button" onClick={() => store.ask("configure", { settings })}>
              Show a training step
            </button>
          </Live>
        )}
        <span class="gd-muted">{whyEmpty(store)}</span>
      </div>
    </div>
  );
}
