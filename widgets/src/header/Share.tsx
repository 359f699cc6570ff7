import { useSignal } from "@preact/signals";
import { download, fromBase64 } from "../download";
import type { Props } from "../store";

export function Share({ store }: Props) {
  const isOpen = useSignal(false);
  const omissions = useSignal<string[]>([]);
  const included = useSignal({ source: true, inputs: true });
  const title = store.docs.state.value?.title ?? "model";
  const stem = title.replace(/\.onnx$/i, "").replace(/[^\p{L}\p{N}.-]+/gu, "-");

  function close() {
    [isOpen.value, omissions.value] = [false, []];
  }

  async function save(what: "page" | "archive") {
    close();
    const { source, inputs } = included.value;
    const file = await (what === "page"
      ? store.ask(what, { source })
      : store.ask(what, { inputs }));
    if (!file) return;
    if (what === "page") download(`${stem}.html`, file.data, "text/html");
    else download(`${stem}.gdebug`, fromBase64(file.data), "application/zip");
    omissions.value = file.omissions;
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
        if (event.key === "Escape") close();
      }}
      onFocusOut={({ currentTarget, relatedTarget }) => {
        if (!currentTarget.contains(relatedTarget as Node | null)) close();
      }}
    >
      <button
        type="button"
        aria-expanded={isOpen.value}
        onClick={() => {
          [isOpen.value, omissions.value] = [!isOpen.value, []];
        }}
      >
        Share <span aria-hidden="true">▾</span>
      </button>
      {omissions.value.length > 0 && (
        <div class="gd-menu" role="status" tabIndex={-1}>
          <section>
            <strong>Downloaded, with omissions</strong>
            {omissions.value.map((omission) => (
              <p key={omission}>{omission}</p>
            ))}
            <button type="button" onClick={close}>
              OK
            </button>
          </section>
        </div>
      )}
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
