import { useCallback } from "preact/hooks";
import { Canvas, inks } from "../controls/Canvas";
import { bytes } from "../format";
import type { Point, Size } from "../panes/camera";
import type { CurveDoc } from "../protocol";
import { choicesOf } from "./choices";
import { Iteration } from "./Iteration";
import type { PlanProps } from "./RecomputePanel";

const FOOT = 15;

/** The forward pass takes the left 40%, so that curves of different lengths line up. */
const placeOf = (curve: CurveDoc, step: number): number =>
  step < curve.backward_from
    ? (0.4 * step) / curve.backward_from
    : 0.4 + (0.6 * (step - curve.backward_from)) / (curve.held.length - curve.backward_from);

function Step({ store, plan }: PlanProps) {
  const isDark = store.isDark.value;
  const paint = useCallback(
    (context: CanvasRenderingContext2D, { width, height }: Size) => {
      const ink = inks(isDark);
      const [floor, top] = [height - FOOT, Math.max(plan.peak_bytes, plan.unplanned_peak_bytes)];
      const yOf = (held: number) => floor - (held / top) * (floor - 14);
      function area(curve: CurveDoc, colour: string) {
        context.beginPath();
        context.moveTo(0, floor);
        for (const [step, held] of curve.held.entries()) {
          context.lineTo(placeOf(curve, step) * width, yOf(held));
          context.lineTo(placeOf(curve, step + 1) * width, yOf(held));
        }
        context.lineTo(width, floor);
        context.fillStyle = colour;
        context.fill();
        context.strokeStyle = colour; // a peak of one step is narrower than a pixel
        context.stroke();
      }
      function level(held: number, colour: string, align: "left" | "right") {
        context.fillStyle = colour;
        for (let x = 0; x < width; x += 6) context.fillRect(x, yOf(held), 3, 1);
        context.textAlign = align;
        const isCrowded = held < top && yOf(held) - yOf(top) < 14;
        context.fillText(
          bytes(held),
          align === "left" ? 0 : width,
          yOf(held) + (isCrowded ? 12 : -4),
        );
      }
      context.font = "10.5px system-ui, sans-serif";
      if (plan.isPlanned) area(plan.baseline, `${ink.text}30`);
      area(plan.curve, `${ink.accent}99`);
      if (plan.isPlanned) level(plan.unplanned_peak_bytes, ink.text, "left");
      level(plan.peak_bytes, ink.accent, "right");
      context.fillStyle = ink.text;
      context.fillRect(0.4 * width, floor, 1, 5);
      context.textAlign = "center";
      context.fillText("forward", 0.2 * width, height - 3);
      context.fillText("backward", 0.7 * width, height - 3);
    },
    [plan, isDark],
  );
  const stepAt = ({ x }: Point) =>
    plan.curve.held.findIndex((_, step) => placeOf(plan.curve, step + 1) >= x);
  return (
    <div class="gd-plot">
      <Canvas
        label="Memory over one step"
        paint={paint}
        describe={(at) =>
          `${plan.curve.nodes[stepAt(at)]}: ${bytes(plan.curve.held[stepAt(at)] ?? 0)}`
        }
        onPick={(at) => {
          const name = plan.curve.nodes[stepAt(at)];
          if (name) store.selectIn("optimized", name);
        }}
      />
    </div>
  );
}

/** The whole iteration by kind, or one step with and without the plan. */
export function Curve({ store, plan }: PlanProps) {
  const { showsIteration } = choicesOf(store);
  const Chart = showsIteration.value ? Iteration : Step;
  return (
    <figure>
      <figcaption>
        {showsIteration.value ? (
          "One iteration"
        ) : (
          <>
            <i class="gd-key area" /> this plan <i class="gd-key baseline" /> without
          </>
        )}
        <button
          type="button"
          class="gd-link"
          onClick={() => {
            showsIteration.value = !showsIteration.value;
          }}
        >
          {showsIteration.value ? "one step" : "iteration"}
        </button>
      </figcaption>
      <Chart store={store} plan={plan} />
    </figure>
  );
}
