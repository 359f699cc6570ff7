import { Live } from "../controls/Live";
import type { Props } from "../store";

export function CheckForm({ store, isFirst }: Props & { isFirst: boolean }) {
  const dimension = Object.keys(store.docs.state.value?.dims ?? {}).at(-1) ?? "batch";

  function onSubmit(event: SubmitEvent) {
    event.preventDefault();
    const data = new FormData(event.currentTarget as HTMLFormElement);
    const typed = (name: string) => String(data.get(name) ?? "").trim();
    store.ask("check", {
      samples: typed("samples"),
      sweep: typed("sweep"),
      steps: typed("steps"),
      metric: typed("metric"),
      limit: typed("limit"),
    });
  }

  return (
    <form class="gd-row gd-check-form" onSubmit={onSubmit}>
      <Live store={store} capability="run">
        <button type="submit" class={isFirst ? "primary" : ""} disabled={store.isWaiting.value}>
          Check
        </button>
        <input name="samples" aria-label="Samples" placeholder="Folder or glob of input files" />
        <label>
          Sweep <input name="sweep" placeholder={`${dimension}=1,7,64`} />
        </label>
        <label>
          Steps <input name="steps" inputMode="numeric" placeholder="1" />
        </label>
        <select name="metric" aria-label="Metric">
          <option value="">relative</option>
          <option>cosine</option>
          <option>top1</option>
        </select>
        <label>
          Limit <input name="limit" inputMode="decimal" placeholder="default" />
        </label>
      </Live>
    </form>
  );
}
