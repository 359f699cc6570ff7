import { useSignal } from "@preact/signals";
import { download, fromBase64 } from "../download";
import type { Props } from "../store";

export function Share({ store }: Props) {
  const isOpen = useSignal(false);
  const included = useSignal({ source: true, inputs: true });
  const title = store.docs.state.value?.title ?? "model";
  const stem = title.replace(/\.onnx$/i, "").replace(/[^\p{L}\p{N}.-]+/gu, "-");

  async function save(what: "page" | "archive") {
    isOpen.value = false;
    const { source, inputs } = included.value;
    const data = await store.ask<string>(what, what === "page" ? { source } : { inputs });
    if (data && what === "page") download(`${stem}.html`, data, "text/html");
    else if (data) download(`${stem}.gdebug`, fromBase64(data), "application/zip");
  }

  const include = (name: "source" | "inputs", label: string) => (
    <label>
      <input
        type="checkbox"
        checked={included.value[name]}
        onChange={({ currentTarget }) => {
          included.value = { ...included.value, [name]: currentTarget.checked };
        }}
      />
      {label}
    </label>
  );

  return (
    <div
      class="gd-share"
      role="group"
      onKeyDown={(event) => {
        if (event.key === "Escape") isOpen.value = false;
      }}
      onFocusOut={({ currentTarget, relatedTarget }) => {
        if (!currentTarget.contains(relatedTarget as Node | null)) isOpen.value = false;
      }}
    >
      <button
        type="button"
        aria-expanded={isOpen.value}
        onClick={() => {
          isOpen.value = !isOpen.value;
        }}
      >
        Share <span aria-hidden="true">▾</span>
      </button>
      {isOpen.value && (
        <div class="gd-menu" tabIndex={-1}>
          <section>
            <button type="button" class="primary" onClick={() => save("page")}>
              Download a page
            </button>
            <p class="gd-muted">
              One HTML file that works offline, with the results so far. It holds no weights, inputs
              or paths.
            </p>
            {include("source", "Include source lines")}
          </section>
          <section>
            <button type="button" onClick={() => save("archive")}>
              Download the session
            </button>
            <p class="gd-muted">For gdebug.load(). With the model, it is live again.</p>
            {include("inputs", "Include the inputs")}
          </section>
        </div>
      )}
    </div>
  );
}
