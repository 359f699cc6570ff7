import { SIDES } from "../documents";
import { bytes } from "../format";
import type { MemoryDoc } from "../protocol";
import type { Props } from "../store";

const ROWS: [string, string, (memory: MemoryDoc) => number | undefined][] = [
  ["No reuse", "Predicted: every buffer has storage of its own", (m) => m.total_bytes],
  ["Clusters", "Predicted: buffers take turns in shared blocks", (m) => m.cluster_bytes],
  ["Arena", "Predicted: buffers are placed at offsets in one block", (m) => m.arena_bytes],
  ["Floor", "Predicted: the most bytes that are live at once", (m) => m.peak_bytes],
  [
    "Measured",
    "The runtime's allocator, with its own reuse off",
    (m) => m.measured.reuse_off?.peak_bytes,
  ],
  [
    "… with reuse",
    "The runtime's allocator, with its own reuse on",
    (m) => m.measured.reuse_on?.peak_bytes,
  ],
  ["Weights", "Always alive, and counted apart", (m) => m.weight_bytes],
];

export const Plans = ({ store }: Props) => (
  <table class="gd-table gd-plans">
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
            const memory = store.bySide(store.docs.memory.value)[side];
            const size = memory && read(memory);
            return <td key={side}>{size === undefined ? "–" : bytes(size)}</td>;
          })}
        </tr>
      ))}
    </tbody>
  </table>
);
