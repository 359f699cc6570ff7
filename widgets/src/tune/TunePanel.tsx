import { useSignal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { Live } from "../controls/Live";
import { entry } from "../documents";
import { figure } from "../format";
import type { TuneDoc } from "../protocol";
import { Code } from "../recompute/Code";
import type { Props } from "../store";
import { Effects } from "./Effects";
import { Plans } from "./Plans";

function TuneForm({ store, isFirst }: Props & { isFirst: boolean }) {
  const form = store.checkForm;
  const field = (name: "samples" | "metric" | "limit") => ({
    name,
    value: form.value[name],
    onInput({ currentTarget }: Event) {
      form.value = { ...form.value, [name]: (currentTarget as HTMLInputElement).value };
    },
  });
  const isOn = !!store.docs.state.value?.lowering;

  async function onSubmit(event: SubmitEvent) {
    event.preventDefault();
    const { samples, metric, limit } = form.value;
    if (!isOn) await store.ask("configure", { settings: { precision: "int8" } });
    if (isOn || !store.problem.peek())
      store.ask("tune", { samples: samples.trim(), metric, limit: limit.trim() });
  }

  return (
    <form class="gd-row gd-check-form" onSubmit={onSubmit}>
      <Live store={store} capability="tune">
        <button type="submit" class={isFirst ? "primary" : ""} disabled={store.isWaiting.value}>
          {isOn ? "Tune" : "Tune in int8"}
        </button>
        <input {...field("samples")} aria-label="Samples" placeholder="Folder or glob of inputs" />
        <select {...field("metric")} aria-label="Metric">
          <option value="">relative</option>
          <option>cosine</option>
          <option>top1</option>
        </select>
        <label>
          Limit <input {...field("limit")} inputMode="decimal" placeholder="0.05" />
        </label>
      </Live>
    </form>
  );
}

/** The model and the code of the present settings. A saved page has the chosen plan's code. */
function TakeAway({ store, tuning }: Props & { tuning?: TuneDoc }) {
  const [code, saved] = [useSignal(""), useSignal("")];
  const generation = store.docs.generation.value;
  useEffect(() => {
    [code.value, saved.value] = ["", ""];
  }, [generation]);
  const state = store.docs.state.value;
  const isLive = !store.needs.value;
  if (!isLive && !tuning?.code) return null;
  const precision = state?.controls.find(({ name }) => name === "precision")?.value;

  async function save(event: SubmitEvent) {
    event.preventDefault();
    const path = String(new FormData(event.currentTarget as HTMLFormElement).get("path"));
    saved.value = (await store.ask("save_model", { path, graph: "precision" })) ?? "";
  }

  async function toggle() {
    if (code.value) code.value = "";
    else code.value = (isLive ? await store.ask("code", {}) : tuning?.code) ?? "";
  }

  return (
    <>
      <form class="gd-row" onSubmit={save}>
        {isLive && (
          <>
            <button type="submit">Save model</button>
            <input
              key={precision}
              name="path"
              aria-label="File for the model"
              defaultValue={`model.${precision}.onnx`}
            />
          </>
        )}
        <button type="button" class="gd-link" aria-expanded={!!code.value} onClick={toggle}>
          {code.value ? "Hide code" : "Show code"}
        </button>
      </form>
      {saved.value && <p class="gd-muted">Saved {saved.value}</p>}
      {code.value && <Code pieces={{ "The same model without gdebug": code.value }} />}
    </>
  );
}

function Overflows({ store, tuning }: Props & { tuning: TuneDoc }) {
  return (
    <details>
      <summary>Values that do not fit float16: {tuning.overflows.length}</summary>
      <div class="gd-chips">
        {tuning.overflows.map(({ value, node, largest }) => (
          <button
            key={value}
            type="button"
            class="gd-chip"
            disabled={!node}
            onClick={() => store.selectIn("exported", node)}
          >
            {value} <span>{figure(largest)}</span>
          </button>
        ))}
      </div>
    </details>
  );
}

export function TunePanel({ store }: Props) {
  const state = store.docs.state.value;
  const tuning = store.docs.tune.value?.optimized;
  const reason = store.needs.value ? "No tuning was saved." : entry(state?.unavailable, "tune");
  if (!tuning && reason) return <p class="gd-muted">{reason}</p>;
  const isApplied = !!tuning?.plans[state?.lowering?.plan ?? -1]?.isChosen;
  const tone = !tuning?.ok ? "bad" : isApplied ? "good" : "unsure";
  const [finding, ...rest] = tuning?.finding.split(/(?<=:) |(?<=\.) /) ?? [];
  return (
    <div class="gd-tune">
      <div class="gd-tune-bar">
        {!store.needs.value && <TuneForm store={store} isFirst={!tuning} />}
        {state?.lowering && <TakeAway store={store} tuning={tuning} />}
      </div>
      {tuning ? (
        <>
          <p>
            {tuning.ok && !isApplied && "Other settings are in use now. The search found: "}
            <span class={`gd-verdict ${tone}`}>{finding}</span> {rest.join(" ")}
          </p>
          {tuning.warnings.map((text) => (
            <p key={text} class="gd-banner warning">
              {text}
            </p>
          ))}
          <div class="gd-columns">
            <Plans store={store} tuning={tuning} />
            <Effects store={store} tuning={tuning} />
          </div>
          {tuning.overflows.length > 0 && <Overflows store={store} tuning={tuning} />}
        </>
      ) : (
        <p class="gd-muted">
          Finds the fastest model in the header's precision whose error on every sample is within
          the limit, by leaving some layers in float32. Cancel keeps the best plan so far.
        </p>
      )}
    </div>
  );
}
