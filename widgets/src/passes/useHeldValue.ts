import { useSignal } from "@preact/signals";
import { useRef } from "preact/hooks";

const PAUSE_MS = 600;

/** `value`, held back for a moment after each `hold()`, so that a list stays put under a click. */
export function useHeldValue<Value>(value: Value): [Value, () => void] {
  const isHeld = useSignal(false);
  const shown = useRef(value);
  const timer = useRef<ReturnType<typeof setTimeout> | undefined>(undefined);
  if (!isHeld.value) shown.current = value;

  function hold() {
    isHeld.value = true;
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      isHeld.value = false;
    }, PAUSE_MS);
  }
  return [shown.current, hold];
}
