import type { Side } from "../documents";
import { distinctTail } from "../format";
import { familyOf } from "../graph/ops";
import type { Props } from "../store";

const MOST_LISTED = 24;
const MOST_IN_FULL = 3;

/** Nodes of one graph, as buttons that select them. */
export const Chips = ({ store, side, names }: Props & { side: Side; names: string[] }) => (
  <div class="gd-chips">
    {names.slice(0, MOST_LISTED).map((name) => {
      const op = store.nodeOf({ side, name })?.op ?? "";
      return (
        <button
          key={name}
          type="button"
          class={`gd-chip ${familyOf(op)}`}
          title={name}
          onClick={() => store.select({ side, name })}
        >
          <strong>{op}</strong>{" "}
          <span>{names.length > MOST_IN_FULL ? distinctTail(name, names) : name}</span>
        </button>
      );
    })}
    {names.length > MOST_LISTED && (
      <span class="gd-muted">and {names.length - MOST_LISTED} more</span>
    )}
  </div>
);
