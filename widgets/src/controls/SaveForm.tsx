import { type Signal, useSignal } from "@preact/signals";
import type { Written } from "../protocol";

interface SaveProps {
  action: string;
  /** The name of the box. */
  label: string;
  path: Signal<string>;
  write(overwrite: boolean): Promise<Written | undefined>;
}

/** Has the kernel write a file, and asks before that replaces one. */
export function SaveForm({ action, label, path, write }: SaveProps) {
  const answer = useSignal<Written | undefined>(undefined);
  const dismiss = () => {
    answer.value = undefined;
  };
  async function save(overwrite: boolean) {
    dismiss();
    answer.value = await write(overwrite);
  }

  if (answer.value && !answer.value.is_saved)
    return (
      <div class="gd-row" role="alert">
        <span>{answer.value.text}</span>
        <button type="button" onClick={() => save(true)}>
          Overwrite
        </button>
        <button type="button" onClick={dismiss}>
          Keep it
        </button>
      </div>
    );
  return (
    <>
      <form
        class="gd-row"
        onSubmit={(event) => {
          event.preventDefault();
          save(false);
        }}
      >
        <input
          type="text"
          aria-label={label}
          value={path}
          onInput={({ currentTarget }) => {
            path.value = currentTarget.value;
          }}
          required
        />
        <button type="submit">{action}</button>
      </form>
      {answer.value && (
        <p class="gd-written" role="status">
          {answer.value.text}
        </p>
      )}
    </>
  );
}
