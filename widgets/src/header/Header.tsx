import { type Signal, useSignal } from "@preact/signals";
import { IconButton } from "../controls/IconButton";
import { Live } from "../controls/Live";
import type { Props } from "../store";
import { Search } from "./Search";
import { Share } from "./Share";

const SETTINGS = {
  target: "Target",
  device: "Device",
  precision: "Precision",
  level: "Level",
  order: "Order",
} as const;

const FIRST_SIZES = 3;

function Settings({ store }: Props) {
  const showsAll = useSignal(false);
  const state = store.docs.state.value;
  if (!state) return null;

  /** A refused change leaves the control showing what is really set. */
  async function set(
    control: HTMLInputElement | HTMLSelectElement,
    change: object,
    before: string,
  ) {
    store.stage.touch();
    await store.ask("configure", change);
    if (store.problem.peek()) control.value = before;
  }

  const sizes = Object.entries(state.settings.dims).map(([name, size]) => (
    <label key={name}>
      {name}
      <input
        key={size}
        type="number"
        min={0}
        defaultValue={size}
        onChange={({ currentTarget }) =>
          set(currentTarget, { dims: { [name]: Number(currentTarget.value) } }, String(size))
        }
      />
    </label>
  ));
  const mode = state.settings.train ? "train" : "eval";
  return (
    <div class="gd-settings">
      {(Object.keys(SETTINGS) as (keyof typeof SETTINGS)[]).map((name) => {
        const now = state.settings[name] ?? "fp32";
        const choices = state.choices[name]?.length ? state.choices[name] : undefined;
        return (
          choices && (
            <label key={name}>
              {SETTINGS[name]}
              <select
                aria-label={SETTINGS[name]}
                value={now}
                onChange={({ currentTarget }) =>
                  set(currentTarget, { [name]: currentTarget.value }, now)
                }
              >
                {[...new Set([...choices, now])].map((choice) => (
                  <option key={choice}>{choice}</option>
                ))}
              </select>
            </label>
          )
        );
      })}
      {!state.isPair && (
        <label>
          Mode
          <select
            aria-label="Mode"
            value={mode}
            onChange={({ currentTarget }) =>
              set(currentTarget, { train: currentTarget.value === "train" }, mode)
            }
          >
            <option>eval</option>
            <option>train</option>
          </select>
        </label>
      )}
      {sizes.slice(0, showsAll.value ? undefined : FIRST_SIZES)}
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

interface HeaderProps extends Props {
  showsPasses: boolean;
  passesWanted: Signal<boolean | null>;
  onFullScreen(): void;
}

export function Header({ store, showsPasses, passesWanted, onFullScreen }: HeaderProps) {
  const state = store.docs.state.value;
  return (
    <header class="gd-header">
      {!state?.isPair && (
        <button
          type="button"
          aria-pressed={showsPasses}
          onClick={() => {
            passesWanted.value = !showsPasses;
          }}
        >
          Passes
        </button>
      )}
      <h2 title={state?.title}>{state?.title}</h2>
      <Live store={store}>
        <Settings store={store} />
      </Live>
      <div class="gd-actions">
        <Search store={store} />
        <IconButton icon="expand" label="Full screen" onClick={onFullScreen} />
        {store.needs.value !== "kernel" && <Share store={store} />}
      </div>
    </header>
  );
}
