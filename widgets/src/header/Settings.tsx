import { useSignal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Suggestions } from "../controls/Suggestions";
import type { ConfigureArguments, ControlDoc } from "../protocol";
import type { Props, Store } from "../store";

const FIRST_SIZES = 3;

/** Resolves to whether the kernel took the change. */
async function configure(store: Store, settings: ConfigureArguments["settings"]) {
  store.viewports.touch();
  await store.ask("configure", { settings });
  return !store.problem.peek();
}

/** A box that follows a setting and keeps the focus. It is left alone while a change is on its way. */
function useBox(value: string, change: (text: string) => Promise<boolean>) {
  const ref = useRef<HTMLInputElement>(null);
  const known = useRef({ value, pending: 0 }).current;
  useLayoutEffect(() => {
    known.value = value;
    if (ref.current && !known.pending) ref.current.value = value;
  }, [value, known]);

  async function onChange({ currentTarget }: Event) {
    const input = currentTarget as HTMLInputElement;
    known.pending++;
    const isTaken = await change(input.value);
    known.pending--;
    if (!known.pending && !isTaken) input.value = known.value;
  }
  return { ref, onChange };
}

interface ControlProps extends Props {
  control: ControlDoc;
  toSetting?(chosen: string): string | boolean;
  onRefused?(): void;
}

/** One of the backend's options. After a refusal it shows what is really set. */
export function Control({
  store,
  control,
  toSetting = (chosen) => chosen,
  onRefused,
}: ControlProps) {
  const { name, label, help, kind, value, choices, placeholder } = control;
  const box = useBox(String(value), (text) => configure(store, { [name]: toSetting(text) }));

  async function set({ currentTarget }: Event) {
    const input = currentTarget as HTMLInputElement;
    const wanted = kind === "flag" ? input.checked : toSetting(input.value);
    if (await configure(store, { [name]: wanted })) return;
    onRefused?.();
    if (typeof value === "boolean") input.checked = value;
    else input.value = value;
  }

  return (
    // biome-ignore lint/a11y/noLabelWithoutControl: each branch is a control
    <label title={help}>
      {label}
      {typeof value === "boolean" ? (
        <input type="checkbox" checked={value} onChange={set} />
      ) : kind === "names" ? (
        <input type="text" placeholder={placeholder} {...box} />
      ) : kind === "samples" ? (
        <Suggestions
          offers={store.docs.variables.value?.samples ?? []}
          onPick={(variable) => configure(store, { [name]: variable })}
        >
          <input type="text" placeholder={placeholder} {...box} />
        </Suggestions>
      ) : (
        <select aria-label={label} value={value} onChange={set}>
          {choices.map((choice) => (
            <option key={choice}>{choice}</option>
          ))}
        </select>
      )}
    </label>
  );
}

function Size({ store, name, size }: Props & { name: string; size: number }) {
  const box = useBox(String(size), async (text) => {
    if (/^\d+$/.test(text)) return configure(store, { dims: { [name]: Number(text) } });
    store.problem.value = `The size of ${name} is a whole number. It stays ${size}.`;
    return false;
  });
  return (
    <label>
      {name}
      <input type="number" min={0} {...box} />
    </label>
  );
}

/** Exports a module again with one more axis dynamic, at the size that it has. */
function OpenAxis({ store, axes }: Props & { axes: Record<string, number> }) {
  return (
    <select
      aria-label="Open an axis"
      title="Export the model with this axis dynamic, so that its size can change"
      value=""
      onChange={({ currentTarget }) => {
        const name = currentTarget.value;
        currentTarget.value = "";
        configure(store, { dims: { [name]: axes[name] ?? 1 } });
      }}
    >
      <option value="" hidden>
        + axis
      </option>
      {Object.keys(axes).map((name) => (
        <option key={name}>{name}</option>
      ))}
    </select>
  );
}

/** The options that belong in the header, the mode, and the symbolic sizes. */
export function Settings({ store }: Props) {
  const showsAll = useSignal(false);
  const state = store.docs.state.value;
  if (!state) return null;
  const sizes = Object.entries(state.dims);
  const mode: ControlDoc = {
    name: "train",
    label: "Mode",
    help: "inference, or a training step",
    kind: "choice",
    value: state.train ? "train" : "eval",
    placeholder: "",
    choices: ["eval", "train"],
    group: "",
  };
  return (
    <div class="gd-settings">
      {state.controls
        .filter((control) => !control.group)
        .map((control) => (
          <Control key={control.name} store={store} control={control} />
        ))}
      {state.canTrain && !state.isPair && (
        <Control
          store={store}
          control={mode}
          toSetting={(chosen) => chosen === "train"}
          onRefused={() => {
            if (state.canChooseLoss) store.tab.value = "Recompute";
          }}
        />
      )}
      {sizes.slice(0, showsAll.value ? undefined : FIRST_SIZES).map(([name, size]) => (
        <Size key={name} store={store} name={name} size={size} />
      ))}
      {Object.keys(state.fixedAxes).length > 0 && <OpenAxis store={store} axes={state.fixedAxes} />}
      {sizes.length > FIRST_SIZES && (
        <button
          type="button"
          class="gd-link"
          aria-expanded={showsAll.value}
          onClick={() => {
            showsAll.value = !showsAll.value;
          }}
        >
          {showsAll.value ? "fewer" : `${sizes.length - FIRST_SIZES} more sizes`}
        </button>
      )}
    </div>
  );
}
