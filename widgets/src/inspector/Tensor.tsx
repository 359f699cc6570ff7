import { useSignal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { Live } from "../controls/Live";
import type { Side } from "../documents";
import { count, counted, figure, typeText } from "../format";
import type { InspectedDoc, SummaryDoc, ValueDoc, WindowRequest } from "../protocol";
import type { Props } from "../store";
import { Heatmap } from "./Heatmap";

function Figures({ summary }: { summary: SummaryDoc }) {
  const tallest = Math.max(...summary.histogram);
  const counts = { NaN: summary.nan, Inf: summary.inf, zeros: summary.zeros };
  if (!summary.shape) return <p>{summary.first.join(", ") || "It holds nothing."}</p>;
  if (!summary.size) return <p class="gd-muted">It has no elements.</p>;
  if (summary.dtype === "string") return null;
  return (
    <>
      <dl class="gd-figures">
        {(["min", "max", "mean", "std"] as const).map((name) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{figure(summary[name])}</dd>
          </div>
        ))}
        {Object.entries(counts).map(([name, n]) => (
          <div key={name} class={n && name !== "zeros" ? "gd-alarm" : undefined}>
            <dt>{name}</dt>
            <dd>{count(n)}</dd>
          </div>
        ))}
      </dl>
      {summary.histogram.length > 1 && (
        <svg
          class="gd-histogram"
          role="img"
          aria-label="Histogram"
          viewBox={`0 0 ${summary.histogram.length} 1`}
          preserveAspectRatio="none"
        >
          <path
            d={summary.histogram
              .map((n, bin) => `M${bin + 0.08},1v${n ? -Math.max(n / tallest, 0.04) : 0}h0.84V1z`)
              .join("")}
          />
        </svg>
      )}
    </>
  );
}

/** A value's figures and a window onto it, asked for again whenever the run moves. */
export function Tensor({
  store,
  side,
  value,
  node,
}: Props & { side: Side; value: ValueDoc; node: string }) {
  const seen = useSignal<InspectedDoc | null | undefined>(undefined);
  const failure = useSignal("");
  const wanted = useSignal<WindowRequest>({});
  const run = store.run.value;
  const graph = store.graphOn(side);
  const request = wanted.value;
  const moment = `${run?.graph} ${run?.position} ${run?.edits}`;
  useEffect(() => {
    let isCurrent = true;
    store.request("inspect", { graph, value: value.name, window: request }).then(
      (reply) => {
        if (isCurrent) [seen.value, failure.value] = [reply ?? null, ""];
      },
      (error: Error) => {
        if (isCurrent) failure.value = error.message;
      },
    );
    return () => {
      isCurrent = false;
    };
  }, [store, graph, value.name, request, moment, seen, failure]);

  if (failure.value)
    return (
      <p role="alert" class="gd-alarm">
        {failure}
      </p>
    );
  if (seen.value === undefined) return <p class="gd-muted">Reading …</p>;
  if (seen.value === null) {
    return (
      <Live store={store} capability="step">
        <button type="button" onClick={() => store.ask("move", { graph, how: "goto", node })}>
          Run to this node to see it
        </button>
      </Live>
    );
  }
  const { summary, window } = seen.value;
  const isSequence = summary.dtype.startsWith("sequence");
  const item = request.item ?? 0;
  const shown = isSequence ? summary.items[item] : summary;
  return (
    <div class="gd-tensor">
      <p class="gd-muted">
        {typeText(summary.dtype, summary.shape)} on {summary.device}
        {isSequence && `, ${counted(summary.size, "tensor")}`}
      </p>
      {isSequence && summary.size > 0 && (
        <label class="gd-slices">
          item
          <input
            type="number"
            min={0}
            max={summary.size - 1}
            value={item}
            onInput={(event) => {
              wanted.value = { item: Math.trunc(Number(event.currentTarget.value)) };
            }}
          />
          {shown && typeText(shown.dtype, shown.shape)}
        </label>
      )}
      {shown && <Figures summary={shown} />}
      <Heatmap
        window={window}
        isText={summary.dtype.includes("string")}
        isDark={store.isDark.value}
        onMove={(moved) => {
          wanted.value = { ...moved, item };
        }}
      />
      {run?.side === side && summary.shape && summary.dtype !== "string" && (
        <form
          class="gd-row"
          onSubmit={(event) => {
            event.preventDefault();
            store.ask("replace", {
              graph,
              value: value.name,
              text: new FormData(event.currentTarget).get("fill") as string,
            });
          }}
        >
          <input type="text" name="fill" aria-label="Fill value" placeholder="a number" required />
          <button type="submit">Replace</button>
        </form>
      )}
    </div>
  );
}
