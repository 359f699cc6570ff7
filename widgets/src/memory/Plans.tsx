import { SIDES } from "../documents";
import { bytes } from "../format";
import type { MemoryDoc } from "../protocol";
import type { Props } from "../store";

const ROWS: [string, string, (memory: MemoryDoc) => number | string | undefined][] = [
  ["No reuse", "Predicted: every buffer has storage of its own", (m) => m.total_bytes],
  ["Clusters", "Predicted: buffers take turns in shared blocks", (m) => m.cluster_bytes],
  ["Arena", "Predicted: buffers are placed at offsets in one block", (m) => m.arena_bytes],
  ["Floor", "Predicted: the most bytes that are live at once", (m) => m.peak_bytes],
  [
    "Measured",
    "The runtime's allocator, with its own reuse off",
    (m) => m.measured.reuse_off?.peak_bytes ?? m.unmeasured.reuse_off,
  ],
  [
    "… with reuse",
    "The runtime's allocator, with its own reuse on",
    (m) => m.measured.reuse_on?.peak_bytes ?? m.unmeasured.reuse_on,
  ],
  ["Weights", "Always alive, and counted apart", (m) => m.weight_bytes],
];

export function Plans({ store }: Props) {
  const plans = store.bySide(store.docs.memory.value);
  const reasons = new Set(SIDES.flatMap((side) => Object.values(plans[side]?.unmeasured ?? {})));
  const notes = new Set(SIDES.flatMap((side) => plans[side]?.notes ?? []));
  return (
    <div class="gd-plans">
      <table class="gd-table">
        <thead>
          <tr>
            <th>Plan</th>
            {SIDES.map((side) => (
              <th key={side}>{store.sideName(side)}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {ROWS.map(([name, meaning, read]) => (
            <tr key={name} title={meaning}>
              <td>{name}</td>
              {SIDES.map((side) => {
                const memory = plans[side];
                const size = memory && read(memory);
                return typeof size === "number" ? (
                  <td key={side}>{bytes(size)}</td>
                ) : (
                  <td key={side} title={size}>
                    –
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      </table>
      {[...notes].map((note) => (
        <p key={note} class="gd-muted">
          {note}
        </p>
      ))}
      {[...reasons].map((reason) => (
        <p key={reason} class="gd-muted">
          Not measured: {reason}
        </p>
      ))}
    </div>
  );
}
