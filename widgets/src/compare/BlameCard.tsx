import { useSignal } from "@preact/signals";
import type { BlameDoc } from "../protocol";
import type { Props } from "../store";

export function BlameCard({ store, blame }: Props & { blame: BlameDoc }) {
  const saved = useSignal("");
  const { node, source } = blame;
  const side = store.sideOf("optimized");
  const isOptimized = !side || (node && store.nodeOf({ side, name: node }));
  const graph = isOptimized ? "optimized" : "exported";

  async function save(event: SubmitEvent) {
    event.preventDefault();
    const folder = new FormData(event.currentTarget as HTMLFormElement).get("folder") as string;
    saved.value = (await store.ask("repro", { folder })) ?? "";
  }

  return (
    <div class="gd-blame">
      <p class={`gd-verdict ${blame.symptom === "none" ? "good" : "bad"}`}>{blame.headline}</p>
      {blame.detail && <p>{blame.detail}</p>}
      {node && (
        <p>
          {blame.value ? `The first wrong value is ${blame.value}, from ` : "The node is "}
          <button type="button" class="gd-link" onClick={() => store.selectIn(graph, node)}>
            {node}
          </button>
          {source && <code title={`${source.file}:${source.line}`}> {source.code}</code>}
        </p>
      )}
      {blame.enablers.length > 0 && (
        <p class="gd-muted">Only set up by {blame.enablers.join(", ")}.</p>
      )}
      <form class="gd-row" onSubmit={save}>
        {blame.passes.length > 0 && (
          <button
            type="button"
            class="primary"
            onClick={() => store.ask("switch", { names: blame.passes, on: false })}
          >
            Switch {blame.passes.length > 1 ? "them" : "it"} off
          </button>
        )}
        {blame.reproducible && !store.needs.value && (
          <>
            <input
              type="text"
              name="folder"
              aria-label="Folder for the reproduction"
              defaultValue="repro"
              required
            />
            <button type="submit">Save a reproduction</button>
          </>
        )}
      </form>
      {saved.value && <p>{saved}</p>}
      {blame.workaround && (
        <details>
          <summary>Code that avoids it in production</summary>
          <pre class="gd-code">{blame.workaround}</pre>
        </details>
      )}
    </div>
  );
}
