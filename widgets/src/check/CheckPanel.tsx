import { useSignal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { Choice } from "../controls/Choice";
import { count, figure } from "../format";
import type { CheckDoc, CheckRowDoc } from "../protocol";
import type { Props } from "../store";
import { CheckForm } from "./CheckForm";
import { Spread } from "./Spread";

const ORDERS = ["Worst first", "In order"] as const;

function worseFirst(a: CheckRowDoc, b: CheckRowDoc): number {
  const size = ({ error }: CheckRowDoc) => (typeof error === "number" ? error : Number.MAX_VALUE);
  return +a.ok - +b.ok || +b.checked - +a.checked || size(b) - size(a);
}

function Rows({ store, report }: Props & { report: CheckDoc }) {
  const order = useSignal<(typeof ORDERS)[number]>("Worst first");
  const followed = useSignal<number | null>(null);
  useEffect(() => {
    followed.value = null;
  }, [report]);
  const rows = order.value === "In order" ? report.rows : [...report.rows].sort(worseFirst);
  const canFollow = !store.needs.value && rows.some((row) => row.hasInputs);

  async function follow(row: CheckRowDoc) {
    await store.ask("follow", { row: row.index });
    if (!store.problem.peek()) followed.value = row.index;
  }

  function compare() {
    store.tab.value = "Compare";
    store.ask("analyze", { name: "compare" });
  }

  const name = rows.find((row) => row.index === followed.value)?.name;
  const cut = rows.length < report.count && `The worst ${rows.length} of ${count(report.count)}. `;
  return (
    <figure class="gd-wide">
      <div class="gd-check-head">
        {name ? (
          <figcaption>
            <button type="button" class="gd-link" onClick={compare}>
              Compare
            </button>{" "}
            on {name}, now the session's input
          </figcaption>
        ) : (
          <figcaption>
            {cut}
            {canFollow ? "Click a row to make it the session's input" : "Rows"}
          </figcaption>
        )}
        <Choice
          label="Order of the rows"
          options={ORDERS}
          value={order.value}
          onChoose={(chosen) => {
            order.value = chosen;
          }}
        />
      </div>
      <div class="gd-check-rows">
        {rows.map((row) => {
          const said = [row.cause, ...row.notes].filter(Boolean).join(" ");
          const isOpen = !row.checked || (row.ok && row.error === "nan");
          const [kind, mark] = isOpen ? ["open", "?"] : row.ok ? ["good", "✓"] : ["bad", "✕"];
          return (
            <button
              key={row.index}
              type="button"
              class={kind}
              title={said}
              aria-current={row.index === followed.value}
              disabled={!canFollow || store.isWaiting.value}
              onClick={() => follow(row)}
            >
              <b>{mark}</b>
              <span>{row.name}</span>
              <small>{said}</small>
              <code>{row.checked ? figure(row.error) : "not checked"}</code>
            </button>
          );
        })}
      </div>
    </figure>
  );
}

export function CheckPanel({ store }: Props) {
  const report = store.docs.check.value?.optimized;
  const tone = !report?.ok ? "bad" : report.isSure ? "good" : "unsure";
  const [finding, ...basis] = report?.headline.split(/(?<=\.) /) ?? [];
  return (
    <div class="gd-check">
      {!store.needs.value && (
        <CheckForm
          store={store}
          action="Check"
          capability="run"
          isFirst={!report}
          sweeps
          defaultLimit="auto"
          onAsk={(asked) => store.ask("check", asked)}
        />
      )}
      {report ? (
        <>
          <p>
            <span class={`gd-verdict ${tone}`}>{finding}</span> {basis.join(" ")}
          </p>
          <div class="gd-columns">
            <Rows store={store} report={report} />
            <Spread report={report} />
          </div>
          {report.skipped.map((text) => (
            <p key={text} class="gd-banner warning">
              Skipped: {text}
            </p>
          ))}
          {report.notes.map((text) => (
            <p key={text} class="gd-muted">
              {text}
            </p>
          ))}
        </>
      ) : (
        <p class="gd-muted">
          {store.needs.value
            ? "No check on many inputs was saved."
            : "Judges the outputs on many inputs: a list or DataLoader of the notebook, a folder of input files, or the present input at other sizes."}
        </p>
      )}
    </div>
  );
}
