import { useSignal } from "@preact/signals";

/** Pieces of code side by side, each under its title and with a way to copy it. */
export function Code({ pieces }: { pieces: Record<string, string> }) {
  const copied = useSignal("");
  async function copy(code: string, block: Element | null | undefined) {
    // Without HTTPS there is no clipboard, and the text is left selected instead.
    if (block) getSelection()?.selectAllChildren(block);
    await navigator.clipboard?.writeText(code).then(
      () => {
        copied.value = code;
      },
      () => "it stays selected",
    );
  }
  return (
    <div class="gd-pieces">
      {Object.entries(pieces).map(([title, code]) => (
        <figure key={title}>
          <figcaption>
            {title}
            <button
              type="button"
              class="gd-link"
              onClick={({ currentTarget }) =>
                copy(code, currentTarget.closest("figure")?.querySelector("pre"))
              }
            >
              {copied.value === code ? "Copied" : "Copy"}
            </button>
          </figcaption>
          <pre class="gd-code">{code}</pre>
        </figure>
      ))}
    </div>
  );
}
