import { Live } from "../controls/Live";
import { count, seconds } from "../format";
import type { PartitionDoc } from "../protocol";
import type { Props } from "../store";
import { partitionAt } from "./lookup";

const MOST_ROWS = 200;
const MOST_OPS = 4;

interface RowProps extends Props {
  part: PartitionDoc;
  /** The seconds of all partitions. */
  whole: number;
  isCurrent: boolean;
}

function Row({ store, part, whole, isCurrent }: RowProps) {
  const side = store.sideOf("optimized");
  const ops = [
    ...new Set(part.steps.flatMap((name) => store.nodeOf(side ? { side, name } : null)?.op ?? [])),
  ];
  const listed = ops.slice(0, MOST_OPS).join(", ") + (ops.length > MOST_OPS ? ", …" : "");
  const share = 100 * ((part.seconds ?? 0) / (whole || 1));
  return (
    <tr class={isCurrent ? "current" : undefined}>
      <td>
        <button
          type="button"
          class="gd-link plain"
          onClick={() => store.selectIn("optimized", part.steps[0] ?? null)}
        >
          <span class={part.isFallback ? "gd-key fallback" : "gd-key partition"} />
          {part.name}
        </button>
      </td>
      <td>{count(part.nodes.length)}</td>
      <td class="gd-timing">
        {part.seconds === null ? (
          <span class="gd-muted">–</span>
        ) : (
          <div>
            <span>{seconds(part.seconds)}</span>
            <small class="gd-strength" style={{ "--gd-strength": `${share}%` }}>
              {share.toFixed(1)}%
            </small>
          </div>
        )}
      </td>
      <td>
        {part.isFallback ? (
          <>
            {listed && `${listed}: `}
            <span class="gd-muted">{part.reason ?? "the runtime gives no reason"}</span>
          </>
        ) : (
          <span class="gd-muted">{part.provider}</span>
        )}
      </td>
    </tr>
  );
}

/** What the provider took and what fell back, in the order in which they run. */
export function PartitionsPanel({ store }: Props) {
  const partitions = store.docs.partitions.value;
  if (!partitions) {
    return (
      <div>
        <p class="gd-muted">Everything runs on the CPU. Choose another device above.</p>
      </div>
    );
  }
  const { headline, note, parts } = partitions;
  const whole = parts.reduce((sum, part) => sum + (part.seconds ?? 0), 0);
  const current = partitionAt(store, store.selection.value);
  return (
    <div class="gd-partitions">
      <div class="gd-row">
        <Live store={store} capability="profile">
          <button
            type="button"
            class={whole ? "" : "primary"}
            disabled={store.isWaiting.value}
            onClick={() => store.ask("analyze", { name: "profile" })}
          >
            Time the partitions
          </button>
        </Live>
        <strong>{headline}</strong>
      </div>
      {note && <p class="gd-muted">{note}</p>}
      <table class="gd-table" aria-label="Partitions">
        <thead>
          <tr>
            <th>In run order</th>
            <th>Nodes</th>
            <th>Time</th>
            <th>Provider, or what fell back and why</th>
          </tr>
        </thead>
        <tbody>
          {parts.slice(0, MOST_ROWS).map((part) => (
            <Row
              key={part.name}
              store={store}
              part={part}
              whole={whole}
              isCurrent={part === current}
            />
          ))}
        </tbody>
      </table>
      {parts.length > MOST_ROWS && (
        <p class="gd-muted">and {count(parts.length - MOST_ROWS)} more</p>
      )}
    </div>
  );
}
