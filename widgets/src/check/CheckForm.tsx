import { Live } from "../controls/Live";
import { Suggestions } from "../controls/Suggestions";
import type { Props, Store } from "../store";

type Asked = Store["checkForm"]["value"];

const LIMITS = ["0.0001", "0.001", "0.01", "0.02", "0.05", "0.1", "0.2"];

/** A short, an odd and a long size of each axis. A module's axes need not be open for a sweep. */
function sweepsOf({ docs }: Store): string[] {
  const { dims = {}, fixedAxes = {} } = docs.state.value ?? {};
  return Object.entries({ ...fixedAxes, ...dims }).map(([name, size]) => {
    const sizes = /height|width/.test(name) ? [size >> 1, size, 2 * size] : [1, 7, 64];
    return `${name}=${sizes.join(",")}`;
  });
}

interface FormProps extends Props {
  action: string;
  capability: string;
  isFirst: boolean;
  /** It has the fields Sweep and Steps too. */
  sweeps?: boolean;
  defaultLimit: string;
  onAsk(asked: Asked): void;
}

/** What a model is judged on. Check, Tune and Choose faster share the entries. */
export function CheckForm(props: FormProps) {
  const { store, action, capability, isFirst, sweeps, defaultLimit, onAsk } = props;
  const form = store.checkForm;
  const { samples = [], metrics = [] } = store.docs.variables.value ?? {};
  const set = (name: keyof Asked) => (text: string) => {
    form.value = { ...form.value, [name]: text };
  };
  const field = (name: keyof Asked) => ({
    name,
    value: form.value[name],
    onInput: ({ currentTarget }: Event) => set(name)((currentTarget as HTMLInputElement).value),
  });
  const isOwnMetric = !["", "cosine", "top1"].includes(form.value.metric);
  const functions = new Set([...metrics, ...(isOwnMetric ? [form.value.metric] : [])]);

  return (
    <form
      class="gd-row gd-check-form"
      onSubmit={(event) => {
        event.preventDefault();
        onAsk(form.value);
      }}
    >
      <Live store={store} capability={capability}>
        <button type="submit" class={isFirst ? "primary" : ""} disabled={store.isWaiting.value}>
          {action}
        </button>
        <Suggestions offers={samples} onPick={set("samples")}>
          <input
            {...field("samples")}
            aria-label="Samples"
            placeholder="Samples: a variable or folder"
            title="A list or DataLoader of the notebook, or a folder or glob of input files. Empty: the present input"
          />
        </Suggestions>
        {sweeps && (
          <>
            <Suggestions offers={sweepsOf(store)} onPick={set("sweep")}>
              <input
                {...field("sweep")}
                aria-label="Sweep"
                placeholder="Sweep sizes"
                title="Sizes to try each sample at, as seq=1,7,512"
              />
            </Suggestions>
            <label title="Calls in a row, with buffers and a key-value cache carried along">
              Steps <input {...field("steps")} type="number" min={1} placeholder="1" />
            </label>
          </>
        )}
        <select {...field("metric")} aria-label="Metric" title="The measure of error">
          <option value="">relative</option>
          <option>cosine</option>
          <option>top1</option>
          {functions.size > 0 && (
            <optgroup label="Your f(expected, actual)">
              {[...functions].map((name) => (
                <option key={name}>{name}</option>
              ))}
            </optgroup>
          )}
        </select>
        <span title="The largest error allowed on any sample">
          Limit{" "}
          <Suggestions offers={LIMITS} onPick={set("limit")}>
            <input
              {...field("limit")}
              aria-label="Limit"
              inputMode="decimal"
              placeholder={defaultLimit}
            />
          </Suggestions>
        </span>
      </Live>
    </form>
  );
}
