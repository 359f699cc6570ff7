import type { Props } from "../store";

const SELECTS = { cast_strategy: "Casts", cast_level: "Cast level", shapes: "Shapes" } as const;

/** The options of onnxruntime-training's gradient builder. */
export function Builder({ store }: Props) {
  const state = store.docs.state.value;
  if (!state?.choices.cast_strategy) return null;
  const { settings, choices } = state;
  const set = (change: object) => {
    store.stage.touch();
    store.ask("configure", change);
  };
  // After a refusal the controls are made anew, to show what is really set.
  return (
    <section class="gd-builder" key={store.problem.value} aria-label="Gradient builder">
      <div class="gd-pass gd-stage">Gradient builder</div>
      {(Object.keys(SELECTS) as (keyof typeof SELECTS)[]).map((name) => (
        <label key={name}>
          {SELECTS[name]}
          <select
            aria-label={SELECTS[name]}
            value={String(settings[name])}
            onChange={({ currentTarget }) => set({ [name]: currentTarget.value })}
          >
            {choices[name]?.map((choice) => (
              <option key={choice}>{choice}</option>
            ))}
          </select>
        </label>
      ))}
      <label title="The ops that casts may move across, at cast level 0">
        Allow
        <input
          type="text"
          placeholder="Add, Relu"
          key={settings.allow?.join()}
          defaultValue={settings.allow?.join(", ")}
          onChange={({ currentTarget }) => set({ allow: currentTarget.value.match(/\w+/g) ?? [] })}
        />
      </label>
      <label>
        Layer norm in float32
        <input
          type="checkbox"
          checked={settings.layer_norm_fp32}
          onChange={({ currentTarget }) => set({ layer_norm_fp32: currentTarget.checked })}
        />
      </label>
    </section>
  );
}
