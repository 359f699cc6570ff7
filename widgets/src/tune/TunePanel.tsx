import { useSignal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { CheckForm } from "../check/CheckForm";
import { Code } from "../controls/Code";
import { SaveForm } from "../controls/SaveForm";
import { entry } from "../documents";
import { figure } from "../format";
import type { TuneDoc } from "../protocol";
import type { Props } from "../store";
import { Effects } from "./Effects";
import { Plans } from "./Plans";

function TuneForm({ store, isFirst }: Props & { isFirst: boolean }) {
  const isOn = !!store.docs.state.value?.lowering;
  return (
    <CheckForm
      store={store}
      action={isOn ? "Tune" : "Tune in int8"}
      capability="tune"
      isFirst={isFirst}
      defaultLimit="0.05"
      onAsk={async ({ samples, metric, limit }) => {
        if (!isOn) await store.ask("configure", { settings: { precision: "int8" } });
        if (isOn || !store.problem.peek()) store.ask("tune", { samples, metric, limit });
      }}
    />
  );
}

/** The model and the code of the present settings. A saved page has the chosen plan's code. */
function TakeAway({ store, tuning, precision }: Props & { tuning?: TuneDoc; precision: string }) {
  const [code, path] = [useSignal(""), useSignal(`model.${precision}.onnx`)];
  const generation = store.docs.generation.value;
  useEffect(() => {
    code.value = "";
  }, [generation]);
  const isLive = !store.needs.value;
  if (!isLive && !tuning?.code) return null;

  async function toggle() {
    if (code.value) code.value = "";
    else code.value = (isLive ? await store.ask("code", {}) : tuning?.code) ?? "";
  }

  return (
    <>
      {isLive && (
        <SaveForm
          key={generation}
          action="Save model"
          label="File for the model"
          path={path}
          write={(overwrite) =>
            store.ask("save_model", { path: path.value, graph: "precision", overwrite })
          }
        />
      )}
      <button type="button" class="gd-link" aria-expanded={!!code.value} onClick={toggle}>
        {code.value ? "Hide code" : "Show code"}
      </button>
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
  const precision = String(state?.controls.find(({ name }) => name === "precision")?.value);
  const tone = !tuning?.ok ? "bad" : isApplied && !tuning.warnings.length ? "good" : "unsure";
  const [finding, ...rest] = tuning?.finding.split(/(?<=:) |(?<=\.) /) ?? [];
  return (
    <div class="gd-tune">
      <div class="gd-tune-bar">
        {!store.needs.value && <TuneForm store={store} isFirst={!tuning} />}
        {state?.lowering && (
          <TakeAway key={precision} store={store} tuning={tuning} precision={precision} />
        )}
      </div>
      {tuning ? (
        <>
          <div class="gd-headline">
            <p>
              {tuning.ok && !isApplied && "Other settings are in use now. The search found: "}
              <span class={`gd-verdict ${tone}`}>{finding}</span> {rest.join(" ")}
            </p>
            {tuning.warnings.map((text) => (
              <p key={text} class="gd-caveat">
                {text}
              </p>
            ))}
          </div>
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
