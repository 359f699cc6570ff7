import { useSignal } from "@preact/signals";
import { Live } from "../controls/Live";
import { useSize } from "../controls/useSize";
import { bytes, percent } from "../format";
import type { PriceDoc } from "../protocol";
import type { PlanProps } from "./RecomputePanel";

const MARGIN = { left: 10, right: 10, top: 20, bottom: 16 };
const LEAST_GAP = 7;

/** Peak against extra compute, for the best plans that the search found. */
export function Frontier({ store, plan }: PlanProps) {
  const size = useSignal({ width: 0, height: 0 });
  const frame = useSize<HTMLDivElement>((measured) => {
    size.value = measured;
  });
  const { points = [], checkpointing = null } = store.docs.frontier.value?.optimized ?? {};
  const isSaved = store.needs.value === "kernel";
  const all = [plan, ...points, ...(checkpointing ? [checkpointing] : [])];
  const mostFlops = Math.max(1, ...all.map((point) => point.extra_flops));
  const top = Math.max(1, ...all.map((point) => point.peak_bytes));
  const [right, floor] = [size.value.width - MARGIN.right, size.value.height - MARGIN.bottom];
  const x = (at: PriceDoc) => MARGIN.left + (at.extra_flops / mostFlops) * (right - MARGIN.left);
  const y = (at: PriceDoc) => floor - (at.peak_bytes / top) * (floor - MARGIN.top);
  const text = (at: PriceDoc) =>
    `${bytes(at.peak_bytes)} for ${percent(at.extra_flops / plan.step_flops)} more FLOPs`;

  // From the lowest peak up, without those that would lie on top of each other.
  const shown: PriceDoc[] = [];
  for (const point of [...points].reverse()) {
    const last = shown.at(-1);
    if (!last || Math.hypot(x(last) - x(point), y(last) - y(point)) > LEAST_GAP) shown.push(point);
  }
  function take(point: PriceDoc) {
    store.viewports.touch();
    store.ask("plan", { how: "take", peak: point.peak_bytes });
  }

  return (
    <figure>
      <figcaption>
        {points.length
          ? "Peak by FLOPs: click a plan"
          : plan.canPick && !isSaved
            ? "Searching for plans …"
            : "Peak by extra FLOPs"}
      </figcaption>
      <div class="gd-plot" ref={frame}>
        {!points.length && isSaved && (
          <div class="gd-placeholder">The search for plans needs a running kernel.</div>
        )}
        {!points.length && !plan.canPick && !isSaved && (
          <div class="gd-placeholder">
            <Live store={store}>
              <button type="button" onClick={() => store.ask("analyze", { name: "frontier" })}>
                Try the options
              </button>
            </Live>
            <p>
              Runs about {3 * plan.options.length} steps, to find each option's peak and the best
              plans.
            </p>
          </div>
        )}
        {points.length > 0 && right > 0 && (
          <svg class="gd-frontier" role="group" aria-label="Peak against extra compute">
            <path class="axis" d={`M${MARGIN.left - 6},${MARGIN.top}V${floor}H${right}`} />
            <text x={MARGIN.left - 6} y={MARGIN.top - 9}>
              {bytes(top)}
            </text>
            <text x={MARGIN.left - 9} y={floor + 13}>
              0
            </text>
            <text class="end" x={right} y={floor + 13}>
              +{percent(mostFlops / plan.step_flops)} FLOPs
            </text>
            <polyline points={points.map((point) => `${x(point)},${y(point)}`).join(" ")} />
            {checkpointing && (
              <g transform={`translate(${x(checkpointing)},${y(checkpointing)})`}>
                <title>PyTorch's checkpoint around each layer: {text(checkpointing)}</title>
                <path class="checkpoint" d="M0,-5.5L5.5,0L0,5.5L-5.5,0z" />
                <text
                  class={x(checkpointing) > right / 2 ? "end" : ""}
                  x={4}
                  y={y(checkpointing) < 22 ? 19 : -10}
                >
                  checkpoint each layer
                </text>
              </g>
            )}
            {shown.map((point) => (
              <circle
                key={point.peak_bytes}
                cx={x(point)}
                cy={y(point)}
                r={3}
                role="button"
                tabindex={0}
                aria-label={text(point)}
                onClick={() => take(point)}
                onKeyDown={(event) => event.key === "Enter" && take(point)}
              >
                <title>{text(point)}</title>
              </circle>
            ))}
            <circle class="now" cx={x(plan)} cy={y(plan)} r={6.5} />
          </svg>
        )}
      </div>
    </figure>
  );
}
