import { useSignal } from "@preact/signals";
import type { BlameDoc, ReproDoc } from "../protocol";
import type { Props } from "../store";

export function ReproForm({ store, blame }: Props & { blame: BlameDoc }) {
  const folder = store.reproFolder;
  const answer = useSignal<ReproDoc | undefined>(undefined);

  async function save(overwrite: boolean) {
    answer.value = undefined;
    answer.value = await store.ask("repro", {
      folder: folder.value,
      passes: blame.passes,
      overwrite,
    });
  }
  const dismiss = () => {
    answer.value = undefined;
  };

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
          name="folder"
          aria-label="Folder for the reproduction"
          value={folder}
          onInput={({ currentTarget }) => {
            folder.value = currentTarget.value;
          }}
          required
        />
        <button type="submit">Save a reproduction</button>
      </form>
      {answer.value && <p role="status">{answer.value.text}</p>}
    </>
  );
}
