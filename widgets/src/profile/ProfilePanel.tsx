import { useSignal } from "@preact/signals";
import { breakable } from "../controls/breakable";
import { Choice } from "../controls/Choice";
import { Live } from "../controls/Live";
import { SIDES, type Side } from "../documents";
import { download } from "../download";
import { count, counted, seconds } from "../format";
import type { ProfileDoc, TimingDoc } from "../protocol";
import type { Props } from "../store";
import { type Grouping, joinedRows, type Order, type Row } from "./rows";

const MOST_ROWS = 200;
const TOTALS: [string, (profile: ProfileDoc) => number | null, string?][] = [
  ["One run", (p) => p.total.seconds],
  ["… spread", (p) => (p.is_rough ? null : p.total.spread), "Too few runs were timed"],
  ["Set-up", (p) => p.setup_seconds],
  ["First run", (p) => p.first_run_seconds],
  ["Allocation", (p) => p.allocation_seconds, "Only ONNX Runtime on the CPU tells this"],
];

const basis = (profile?: ProfileDoc) =>
  `${counted(profile?.repeats ?? 1, "run")}${profile?.warmup ? "" : " with no warm-up"}`;

const Timing = ({ timing, isRough }: { timing?: TimingDoc; isRough?: boolean }) => (
  <td class="gd-timing">
    {timing && (
      <div>
        <small>{timing.count > 1 && `×${count(timing.count)}`}</small>
        <span>{seconds(timing.seconds)}</span>
        <small class="gd-spread">{isRough ? "rough" : `±${seconds(timing.spread / 2)}`}</small>
        <small class="gd-strength" style={{ "--gd-strength": `${timing.share * 100}%` }}>
          {(timing.share * 100).toFixed(1)}%
        </small>
      </div>
    )}
  </td>
);

export function ProfilePanel({ store }: Props) {
  const grouping = useSignal<Grouping>("ops");
  const order = useSignal<Order>({ by: "right", descending: true });
  const profiles = store.docs.profile.value && store.bySide(store.docs.profile.value);

  async function saveTrace(side: Side) {
    const trace = await store.ask("trace", { graph: store.graphOn(side) });
    if (trace)
      download(`${store.graphOn(side)}.trace.json`, JSON.stringify(trace), "application/json");
  }

  function show(row: Row) {
    const side = row.right ? "right" : "left";
    const slowest = profiles?.[side]?.nodes.find(({ name }) => {
      const node = store.nodeOf({ side, name });
      return grouping.value === "scopes"
        ? `${node?.scope}.`.startsWith(`${row.name}.`)
        : row.name === (grouping.value === "ops" ? node?.op : name);
    });
    if (slowest) store.select({ side, name: slowest.name });
  }

  const heading = (by: Order["by"], text: string) => {
    const { descending } = order.value;
    const isSorted = order.value.by === by;
    const sort = () => {
      order.value = { by, descending: isSorted ? !descending : by !== "name" };
    };
    return (
      <th key={by} aria-sort={isSorted ? (descending ? "descending" : "ascending") : undefined}>
        <button type="button" class="gd-link" onClick={sort}>
          {text} {isSorted && (descending ? "↓" : "↑")}
        </button>
      </th>
    );
  };

  const rough = SIDES.filter((side) => profiles?.[side]?.is_rough);
  const rows = profiles ? joinedRows(profiles, grouping.value, order.value) : [];
  return (
    <div class="gd-profile">
      <div class="gd-row">
        <Live store={store} capability="profile">
          <button
            type="button"
            class={profiles?.right ? "" : "primary"}
            disabled={store.isWaiting.value}
            onClick={() => store.ask("analyze", { name: "profile" })}
          >
            Time both graphs
          </button>
        </Live>
        {profiles ? (
          <Choice
            label="Group by"
            options={["ops", "scopes", "nodes"]}
            value={grouping.value}
            onChoose={(chosen) => {
              grouping.value = chosen;
            }}
          />
        ) : (
          <span class="gd-muted">
            Times every node over ten whole runs, or fewer if they are slow.
          </span>
        )}
        <Live store={store}>
          {SIDES.filter((side) => profiles?.[side]).map((side) => (
            <button key={side} type="button" class="gd-link" onClick={() => saveTrace(side)}>
              Chrome trace: {store.sideName(side).toLowerCase()}
            </button>
          ))}
        </Live>
      </div>
      {rough.length > 0 && (
        <p class="gd-banner warning">
          Rough figures for{" "}
          {rough.length > 1
            ? "both graphs"
            : `the ${store.sideName(rough[0] ?? "left").toLowerCase()} graph`}
          : {basis(profiles?.[rough[0] ?? "left"])}.{" "}
          {store.isWaiting.value
            ? "Better ones are on their way."
            : "That is too few to tell the spread."}
        </p>
      )}
      {SIDES.map((side) =>
        profiles?.[side]?.notes.map((note) => (
          <p key={side + note} class="gd-banner warning">
            {store.sideName(side)}: {note}
          </p>
        )),
      )}
      {profiles && (
        <div class="gd-columns">
          <div class="gd-wide gd-scroll">
            <table class="gd-table" aria-label="Timings">
              <thead>
                <tr>
                  {heading("name", "Name")}
                  {SIDES.map((side) => heading(side, store.sideName(side)))}
                </tr>
              </thead>
              <tbody>
                {rows.slice(0, MOST_ROWS).map((row) => (
                  <tr key={row.name}>
                    <td>
                      <button type="button" class="gd-link plain" onClick={() => show(row)}>
                        {breakable(row.name)}
                      </button>
                    </td>
                    {SIDES.map((side) => (
                      <Timing key={side} timing={row[side]} isRough={profiles[side]?.is_rough} />
                    ))}
                  </tr>
                ))}
              </tbody>
            </table>
            {rows.length > MOST_ROWS && (
              <p class="gd-muted">and {count(rows.length - MOST_ROWS)} more</p>
            )}
          </div>
          <div class="gd-plans">
            <table class="gd-table">
              <thead>
                <tr>
                  <th>Whole model</th>
                  {SIDES.map((side) => (
                    <th key={side}>{store.sideName(side)}</th>
                  ))}
                </tr>
              </thead>
              <tbody>
                {TOTALS.map(([name, read, absence]) => (
                  <tr key={name}>
                    <td>{name}</td>
                    {SIDES.map((side) => {
                      const time = profiles[side] ? read(profiles[side]) : null;
                      const why = profiles[side] ? absence : "This graph was not timed";
                      return time === null ? (
                        <td key={side} title={why}>
                          –
                        </td>
                      ) : (
                        <td key={side}>{seconds(time)}</td>
                      );
                    })}
                  </tr>
                ))}
                <tr>
                  <td>Runs timed</td>
                  {SIDES.map((side) => (
                    <td key={side}>{profiles[side]?.repeats ?? "–"}</td>
                  ))}
                </tr>
              </tbody>
            </table>
          </div>
        </div>
      )}
    </div>
  );
}
