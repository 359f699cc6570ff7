import { useSignal } from "@preact/signals";
import { Fragment } from "preact";
import { Live } from "../controls/Live";
import { entry } from "../documents";
import { bytes, flops, percent, signedBytes } from "../format";
import type { OptionDoc } from "../protocol";
import { choicesOf } from "./choices";
import type { PlanProps } from "./RecomputePanel";

export function Options({ store, plan }: PlanProps) {
  const { opened } = choicesOf(store);
  /** Ticks that the kernel has not confirmed yet, each with the click that set it. */
  const wished = useSignal(new Map<string, { on: boolean }>());
  const formulas = store.docs.frontier.value?.optimized?.formulas;

  async function tick(id: string, on: boolean) {
    const wish = { on };
    store.viewports.touch();
    wished.value = new Map([...wished.value, [id, wish]]);
    await store.ask("plan", { how: on ? "enable" : "disable", id });
    wished.value = new Map([...wished.value].filter(([, other]) => other !== wish));
  }

  const box = (id: string, chosen: number, of: number) => (
    <Live store={store} withoutModel>
      <input
        type="checkbox"
        aria-label={id}
        checked={wished.value.get(id)?.on ?? chosen > 0}
        indeterminate={!wished.value.has(id) && chosen > 0 && chosen < of}
        onChange={() => tick(id, !(wished.value.get(id)?.on ?? chosen === of))}
      />
    </Live>
  );
  const cost = (count: number) => <td title={flops(count)}>{percent(count / plan.step_flops)}</td>;

  function occurrences(option: OptionDoc) {
    return option.occurrences.map(({ name, node, scope, saved_bytes, flops: count, enabled }) => (
      <tr key={name} class="gd-occurrence">
        <td title={`${name}\n${scope}`}>
          <div>
            {box(name, Number(enabled), 1)}
            <button
              type="button"
              class="gd-link plain"
              onClick={() => node && store.selectIn("optimized", node)}
            >
              {scope.replace(/^(\w+\.)+?(?=\w+\.\d)/, "") || name}
            </button>
          </div>
        </td>
        <td />
        <td>{bytes(saved_bytes)}</td>
        {cost(count)}
        <td />
      </tr>
    ));
  }

  return (
    <div class="gd-wide gd-scroll">
      <table class="gd-table gd-options" aria-label="Recompute options">
        <thead>
          <tr>
            <th>Recompute</th>
            <th title="How often the pattern occurs">Times</th>
            <th title="How much less is kept for the backward pass">Saves</th>
            <th title="Extra FLOPs, as a share of one step">Costs</th>
            <th title="What it does to the peak, with the rest of the plan as it is">Peak</th>
          </tr>
        </thead>
        <tbody>
          {plan.options.map((option) => {
            const { id, count, chosen } = option;
            const isOpen = opened.value === id;
            const times = chosen && chosen < count ? `${chosen} of ${count}` : `${count}`;
            const formula = option.formula ?? entry(formulas, id);
            return (
              <Fragment key={`${id}:${option.strategy}`}>
                <tr>
                  <td title={id}>
                    {/* biome-ignore lint/a11y/noLabelWithoutControl: `box` makes the input */}
                    <label>
                      {box(id, chosen, count)}
                      <span>
                        {id.split(/(?<=\+)/).flatMap((op) => [op, <wbr key={op} />])}{" "}
                        {option.strategy === 2 && <small>compromised</small>}
                      </span>
                    </label>
                  </td>
                  <td>
                    <button
                      type="button"
                      class="gd-link"
                      aria-label={`Details of ${id}`}
                      aria-expanded={isOpen}
                      onClick={() => {
                        opened.value = isOpen ? null : id;
                      }}
                    >
                      {times} {isOpen ? "▾" : "▸"}
                    </button>
                  </td>
                  <td title={formula}>
                    {(option.saved_bytes < 0 ? signedBytes : bytes)(option.saved_bytes)}
                  </td>
                  {cost(option.flops)}
                  <td class={(option.peak_change ?? 0) < 0 ? "" : "gd-muted"}>
                    {option.peak_change === null ? "–" : signedBytes(option.peak_change)}
                  </td>
                </tr>
                {isOpen && (
                  <tr class="gd-occurrence">
                    <td colSpan={5} class="gd-muted" title={formula}>
                      {plan.canPick ? "Saves" : "The runtime states"} {formula ?? "…"} bytes, for{" "}
                      {flops(option.flops)}
                    </td>
                  </tr>
                )}
                {isOpen && plan.canPick && occurrences(option)}
              </Fragment>
            );
          })}
        </tbody>
      </table>
      {!plan.options.length && <p class="gd-muted">Nothing here can be recomputed.</p>}
    </div>
  );
}
