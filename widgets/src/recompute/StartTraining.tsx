import { useSignal } from "@preact/signals";
import { Live } from "../controls/Live";
import type { Props } from "../store";

/** No variable can have this name. */
const STAND_IN = "stand-in";

/** Enters a training step, with a choice of loss while that is still open. */
export function StartTraining({ store }: Props) {
  const loss = useSignal("");
  const state = store.docs.state.value;
  const losses = store.docs.variables.value?.losses ?? [];
  if (!state?.canTrain || state.train || state.isPair) return null;

  function start() {
    const chosen = state?.canChooseLoss ? loss.value : "";
    store.ask("train", chosen === STAND_IN ? { stand_in: true } : { loss: chosen });
  }
  return (
    <Live store={store}>
      <button type="button" class="primary" disabled={store.isWaiting.value} onClick={start}>
        Show a training step
      </button>
      {state.canChooseLoss && (
        <select
          aria-label="Loss"
          value={loss.value}
          onChange={({ currentTarget }) => {
            loss.value = currentTarget.value;
          }}
        >
          <option value="">with the model's own loss</option>
          <option value={STAND_IN}>with a stand-in for the loss</option>
          {losses.map((name) => (
            <option key={name} value={name}>
              with the loss {name}(outputs)
            </option>
          ))}
        </select>
      )}
    </Live>
  );
}
