import { useSignal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { Live } from "../controls/Live";
import type { Side, Value } from "../documents";
import { count, counted, element, exact, typeText } from "../format";
import type { InspectedDoc, StandingDoc, SummaryDoc, WindowRequest } from "../protocol";
import { runOn } from "../run/runs";
import type { Props } from "../store";
import { Heatmap } from "./Heatmap";

/** What is copied of a rounded figure has all of its digits. */
function copyInFull(event: ClipboardEvent & { currentTarget: HTMLElement }) {
  const selection = getSelection();
  const chosen = [...event.currentTarget.querySelectorAll("dd")].filter(
    (figure) => figure.firstChild && selection?.containsNode(figure.firstChild, true),
  );
  if (!chosen.some(({ title }) => title)) return;
  const lines = chosen.map(({ title, textContent, previousSibling }) =>
    chosen.length > 1 ? `${previousSibling?.textContent}\t${title || textContent}` : title,
  );
  event.clipboardData?.setData("text/plain", lines.join("\n"));
  event.preventDefault();
}

function Standing({ standing }: { standing: StandingDoc }) {
  const where = standing.iterations.map(([loop, at]) => `iteration ${at} of ${loop}`);
  return (
    <>
      {where.length > 0 && <p>From {where.join(" › ")}</p>}
      {standing.is_replaced && <p class="gd-banner warning">Replaced by you</p>}
      {standing.depends_on.length > 0 && (
        <p class="gd-banner warning">Computed from the replaced {standing.depends_on.join(", ")}</p>
      )}
    </>
  );
}

function Figures({ summary }: { summary: SummaryDoc }) {
  const tallest = Math.max(...summary.histogram);
  const counts = { NaN: summary.nan, Inf: summary.inf, zeros: summary.zeros };
  if (!summary.shape) return <p>{summary.first.join(", ") || "It holds nothing."}</p>;
  if (!summary.size) return <p class="gd-muted">It has no elements.</p>;
  if (summary.dtype === "string") return null;
  const figures = (["min", "max", "mean", "std"] as const).map((name) => {
    const dtype = name === "min" || name === "max" ? summary.dtype : "float64";
    return { name, short: element(summary[name], dtype), full: exact(summary[name], dtype) };
  });
  return (
    <>
      {summary.dtype.startsWith("complex") && <p class="gd-muted">Of the magnitudes:</p>}
      <dl class="gd-figures" onCopy={copyInFull}>
        {figures.map(({ name, short, full }) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd title={full}>{short}</dd>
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

/** Unlike `scrollIntoView`, this never moves the notebook. */
function reveal(part: HTMLElement | null) {
  const box = part?.closest(".gd-scroll");
  if (!part || !box) return;
  const below = part.getBoundingClientRect().bottom - box.getBoundingClientRect().bottom;
  box.scrollTop += Math.max(0, below + 8);
}

/** A value's figures and a window onto it, asked for again whenever the run or the setting moves. */
export function Tensor({
  store,
  side,
  value,
  node,
}: Props & { side: Side; value: Value; node: string }) {
  const seen = useSignal<InspectedDoc | null | undefined>(undefined);
  const failure = useSignal("");
  const refusal = useSignal("");
  const wanted = useSignal<WindowRequest>({});
  const run = runOn(store, side);
  const graph = store.graphOn(side);
  const request = wanted.value;
  const generation = store.docs.generation.value;
  const moment = `${generation} ${run?.graph} ${run?.position} ${run?.edits} ${run?.replaced} ${run?.stack.map((at) => at.iteration)}`;
  // Another setting's figures go at once: the answer may wait for the optimizer.
  useEffect(() => {
    seen.value = undefined;
  }, [generation, seen]);
  useEffect(() => {
    let isCurrent = true;
    refusal.value = "";
    store.request("inspect", { graph, value: value.name, node, window: request }).then(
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
  }, [store, graph, value.name, node, request, moment, seen, failure, refusal]);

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
  const { summary, window, standing } = seen.value;
  const isSequence = summary.dtype.startsWith("sequence");
  const item = request.item ?? 0;
  const shown = isSequence ? summary.items[item] : summary;
  return (
    <div class="gd-tensor">
      <p class="gd-muted">
        {typeText(summary.dtype, summary.shape)} on {summary.device}
        {isSequence && `, ${counted(summary.size, "tensor")}`}
      </p>
      {seen.value.is_misstated && (
        <p class="gd-banner warning">
          The graph states {typeText(value.dtype, value.shape)}, and its size in bytes is for that.
        </p>
      )}
      <Standing standing={standing} />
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
        dtype={summary.dtype.replace(/^sequence<|>$/g, "")}
        isDark={store.isDark.value}
        onMove={(moved) => {
          wanted.value = { ...moved, item };
        }}
      />
      {run && !standing.why_fixed && summary.shape && summary.dtype !== "string" && (
        <form
          class="gd-row gd-replace"
          onSubmit={(event) => {
            event.preventDefault();
            const text = new FormData(event.currentTarget).get("fill") as string;
            store.request("replace", { graph, value: value.name, text }).catch((error: Error) => {
              refusal.value = error.message;
            });
          }}
        >
          <input type="text" name="fill" aria-label="Fill value" placeholder="a number" required />
          <button type="submit">Replace</button>
        </form>
      )}
      {refusal.value && (
        <p role="alert" class="gd-banner" ref={reveal}>
          {refusal}
        </p>
      )}
      {run && standing.why_fixed && summary.shape && (
        <p class="gd-muted" title={standing.why_fixed}>
          It cannot be replaced here.
        </p>
      )}
    </div>
  );
}
