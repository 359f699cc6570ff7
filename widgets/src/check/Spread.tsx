import { counted, figure } from "../format";
import type { CheckDoc, SpreadBarDoc } from "../protocol";

const isScaled = (bar: SpreadBarDoc) => bar.low !== bar.high;
const range = (bar: SpreadBarDoc) =>
  isScaled(bar) ? `${figure(bar.low)} to ${figure(bar.high)}` : figure(bar.low);

/** How many rows have each error, on a logarithmic scale. 0 and Inf stand apart. */
export function Spread({ report }: { report: CheckDoc }) {
  const { spread, limit, median } = report;
  const most = Math.max(1, ...spread.map((bar) => bar.right + bar.wrong));
  const scaled = spread.filter(isScaled);
  const [low, high] = [Number(scaled[0]?.low), Number(scaled.at(-1)?.high)];
  const limitAt = typeof limit === "number" ? Math.log(limit / low) / Math.log(high / low) : NaN;

  const bars = (shown: SpreadBarDoc[]) =>
    shown.map((bar) => (
      <div key={bar.low} title={`${range(bar)}: ${counted(bar.right + bar.wrong, "row")}`}>
        {bar.wrong > 0 && <i class="bad" style={{ height: `${(100 * bar.wrong) / most}%` }} />}
        {bar.right > 0 && <i style={{ height: `${(100 * bar.right) / most}%` }} />}
      </div>
    ));
  const apart = (bar: SpreadBarDoc | undefined) =>
    bar &&
    !isScaled(bar) && (
      <section class="apart">
        <div class="gd-bars">{bars([bar])}</div>
        <small>{figure(bar.low)}</small>
      </section>
    );

  return (
    <figure>
      <figcaption>
        Rows by {report.metric}
        {median !== null && `, median ${figure(median)}`}
      </figcaption>
      <div class="gd-spread" role="img" aria-label="The spread of the error">
        {apart(spread[0])}
        {scaled.length > 0 && (
          <section>
            <div class="gd-bars">
              {bars(scaled)}
              {limitAt >= 0 && limitAt <= 1 && (
                <span class={limitAt > 0.6 ? "late" : ""} style={{ left: `${100 * limitAt}%` }}>
                  <small>limit {figure(limit)}</small>
                </span>
              )}
            </div>
            <small>
              <span>{figure(low)}</span>
              <span>{figure(high)}</span>
            </small>
          </section>
        )}
        {spread.length > 1 && apart(spread.at(-1))}
      </div>
    </figure>
  );
}
