import { Live } from "../controls/Live";
import type { FasterDoc, TimeRatioDoc } from "../protocol";
import type { Props, Store } from "../store";

const TONES: Record<string, string> = { kept: "good", fails: "bad", "fails the check": "bad" };
const WIDEST = 0.6;

function chooseFaster(store: Store) {
  const { samples, metric, limit } = store.checkForm.value;
  store.changesView.value = "Timings";
  store.tab.value = "Changes";
  store.viewports.touch();
  store.ask("faster", { samples, metric, limit });
}

export const FasterButton = ({ store }: Props) => (
  <Live store={store} capability="run">
    <button
      type="button"
      title="Time each stage and pass, and keep what is faster beyond the noise and passes the check"
      disabled={store.isWaiting.value}
      onClick={() => chooseFaster(store)}
    >
      Choose faster
    </button>
  </Live>
);

/** The quartiles and the median of a ratio, beside the band of the noise around 1. */
function Range({ ratio, noise, reach }: { ratio: TimeRatioDoc; noise: number; reach: number }) {
  const at = (value: number) => 50 + 50 * Math.max(-1, Math.min(1, (value - 1) / reach));
  const span = (low: number, high: number) => ({
    left: `${at(low)}%`,
    right: `${100 - at(high)}%`,
  });
  return (
    <div class="gd-range" aria-hidden="true">
      <span style={span(1 - noise, 1 + noise)} />
      <i style={span(ratio.low, ratio.high)} />
      <b style={{ left: `${at(ratio.median)}%` }} />
    </div>
  );
}

function Trials({ found }: { found: FasterDoc }) {
  const ends = found.trials.flatMap(({ ratio }) => (ratio ? [ratio.low, ratio.high] : []));
  const reach = Math.min(WIDEST, 1.1 * Math.max(found.noise, ...ends.map((x) => Math.abs(x - 1))));
  return (
    <table class="gd-table gd-trials" aria-label="Timed changes">
      <thead>
        <tr>
          <th>change</th>
          <th>verdict</th>
          <th>← faster · slower →</th>
          <th>time</th>
          <th>spread</th>
        </tr>
      </thead>
      <tbody>
        {found.trials.map(({ name, on, verdict, ratio, detail }) => (
          <tr key={`${name} ${on}`} class={TONES[verdict]} title={detail}>
            <td>
              {name} {on ? "on" : "off"}
            </td>
            <td>{verdict}</td>
            <td>{ratio && <Range ratio={ratio} noise={found.noise} reach={reach} />}</td>
            <td>{ratio && `${ratio.median.toFixed(2)}×`}</td>
            <td class="gd-muted">
              {ratio && `${ratio.low.toFixed(2)} to ${ratio.high.toFixed(2)}`}
            </td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}

/** The result of `choose_faster()` for this setting. */
export function Timings({ store }: Props) {
  const found = store.docs.faster.value?.optimized;
  const { samples } = store.checkForm.value;
  const intro = store.needs.value
    ? "No timings of the switches were saved."
    : `Choose faster, under the passes, times each stage and pass. It keeps what is faster beyond the noise and passes the check on ${samples || "the present input. The Check tab takes more samples"}.`;
  return (
    <>
      <p>{found ? <strong>{found.headline}</strong> : <span class="gd-muted">{intro}</span>}</p>
      {found?.code && (
        <details>
          <summary>Code that runs this setting in production</summary>
          <pre class="gd-code">{found.code}</pre>
        </details>
      )}
      {found && <Trials found={found} />}
      {(found ? [found.method, ...found.notes] : []).map((text) => (
        <p key={text} class="gd-muted">
          {text}
        </p>
      ))}
    </>
  );
}
