import { useSignal } from "@preact/signals";
import { Choice } from "../controls/Choice";
import { useSize } from "../controls/useSize";
import { bytes, counted, figure, seconds } from "../format";
import type { PrecisionPlanDoc, TuneDoc } from "../protocol";
import type { Props } from "../store";

const MARGIN = { left: 42, right: 14, top: 16, bottom: 17 };
const COSTS = ["Time", "Size"] as const;

/** Error against time or size, for the best plans that the search ran. */
export function Plans({ store, tuning }: Props & { tuning: TuneDoc }) {
  const size = useSignal({ width: 0, height: 0 });
  const frame = useSize<HTMLDivElement>((measured) => {
    size.value = measured;
  });
  const cost = useSignal<(typeof COSTS)[number]>("Time");
  const pointed = useSignal<number | null>(null);
  const isTime = cost.value === "Time";
  const [show, wide] = isTime ? [seconds, tuning.floatSeconds ?? 0] : [bytes, tuning.floatBytes];
  const points = tuning.plans.flatMap((plan, index) => {
    const amount = isTime ? plan.seconds : plan.bytes;
    return typeof plan.error === "number" && amount
      ? [{ plan, index, amount, error: plan.error }]
      : [];
  });

  const limit = typeof tuning.limit === "number" ? tuning.limit : 0;
  const errors = [limit, ...points.map(({ error }) => error)].filter((error) => error > 0);
  const [least, most] = errors.length ? [Math.min(...errors), Math.max(...errors)] : [0.01, 1];
  const [low, high] = [Math.max(least, most / 1e4) / 1.3, most * 1.15];
  const amounts = [wide, ...points.map(({ amount }) => amount)];
  const [first, last] = [0.94 * Math.min(...amounts), 1.02 * Math.max(...amounts)];
  const [right, floor] = [size.value.width - MARGIN.right, size.value.height - MARGIN.bottom];
  const x = (at: number) => MARGIN.left + ((at - first) / (last - first)) * (right - MARGIN.left);
  const y = (error: number) =>
    floor - (Math.log(Math.max(error, low) / low) / Math.log(high / low)) * (floor - MARGIN.top);

  const text = (plan: PrecisionPlanDoc) =>
    [
      `error ${figure(plan.error)}${plan.isChecked ? "" : " in a trial"}`,
      plan.seconds && seconds(plan.seconds),
      bytes(plan.bytes),
      `${counted(plan.kept, "node")} in float32`,
      plan.settings,
    ]
      .filter(Boolean)
      .join(" · ");
  const canApply = !store.needs.value;
  function apply(plan: number) {
    if (!canApply) return;
    store.viewports.touch();
    store.ask("adopt", { plan });
  }
  const applied = store.docs.state.value?.lowering?.plan ?? null;
  const described = tuning.plans[pointed.value ?? applied ?? -1];

  return (
    <figure>
      <div class="gd-check-head">
        <figcaption>
          Largest {tuning.metric}
          {canApply && ": click a plan"}
        </figcaption>
        <Choice
          label="Cost of a plan"
          options={COSTS}
          value={cost.value}
          onChoose={(chosen) => {
            cost.value = chosen;
          }}
        />
      </div>
      <div class="gd-plot" ref={frame}>
        {points.length > 0 && right > 0 && (
          <svg class="gd-frontier" role="group" aria-label={`Error against ${cost.value}`}>
            <path class="axis" d={`M${MARGIN.left},${MARGIN.top - 6}V${floor}H${right}`} />
            {[least, most]
              .filter((error) => !limit || Math.abs(y(error) - y(limit)) > 11)
              .concat(limit || [])
              .map((error) => (
                <text key={error} class="end" x={MARGIN.left - 4} y={y(error) + 3}>
                  {figure(Number(error.toPrecision(2)))}
                </text>
              ))}
            {limit > 0 && <path class="limit" d={`M${MARGIN.left},${y(limit)}H${right}`} />}
            <path class="wide" d={`M${x(wide)},${MARGIN.top - 6}V${floor}`} />
            <text x={MARGIN.left} y={floor + 13}>
              {show(first)}
            </text>
            <text class="end" x={right} y={floor + 13}>
              {show(last)}
            </text>
            <text
              class={x(wide) > right / 2 ? "end" : ""}
              x={x(wide) + (x(wide) > right / 2 ? -4 : 4)}
              y={MARGIN.top - 3}
            >
              float32: {show(wide)}
            </text>
            {points.map(({ plan, index, amount, error }) => (
              <g key={index} transform={`translate(${x(amount)},${y(error)})`}>
                <circle
                  class={error > limit ? "over" : ""}
                  r={3.5}
                  role="button"
                  tabindex={0}
                  aria-label={text(plan)}
                  aria-pressed={index === applied}
                  onClick={() => apply(index)}
                  onKeyDown={(event) => event.key === "Enter" && apply(index)}
                  onPointerEnter={() => {
                    pointed.value = index;
                  }}
                  onPointerLeave={() => {
                    pointed.value = null;
                  }}
                />
                {index === applied && <circle class="now" r={7} />}
              </g>
            ))}
          </svg>
        )}
      </div>
      <figcaption title={described && text(described)}>
        {described ? text(described) : "The dashed line is the limit."}
      </figcaption>
    </figure>
  );
}
