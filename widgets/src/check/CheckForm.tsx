import { Live } from "../controls/Live";
import type { Props } from "../store";

export function CheckForm({ store, isFirst }: Props & { isFirst: boolean }) {
  const dimension = Object.keys(store.docs.state.value?.dims ?? {}).at(-1) ?? "batch";

  const form = store.checkForm;
  type Field = keyof typeof form.value;
  const field = (name: Field) => ({
    name,
    value: form.value[name],
    onInput({ currentTarget }: Event) {
      form.value = { ...form.value, [name]: (currentTarget as HTMLInputElement).value };
    },
  });

  function onSubmit(event: SubmitEvent) {
    event.preventDefault();
    const typed = (name: Field) => form.value[name].trim();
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
        <input
          {...field("samples")}
          aria-label="Samples"
          placeholder="Folder or glob of input files"
        />
        <label>
          Sweep <input {...field("sweep")} placeholder={`${dimension}=1,7,64`} />
        </label>
        <label>
          Steps <input {...field("steps")} inputMode="numeric" placeholder="1" />
        </label>
        <select {...field("metric")} aria-label="Metric">
          <option value="">relative</option>
          <option>cosine</option>
          <option>top1</option>
        </select>
        <label>
          Limit <input {...field("limit")} inputMode="decimal" placeholder="default" />
        </label>
      </Live>
    </form>
  );
}
