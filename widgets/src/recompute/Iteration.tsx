import { useCallback } from "preact/hooks";
import { Canvas, inks } from "../controls/Canvas";
import { bytes } from "../format";
import type { Point, Size } from "../panes/camera";
import type { IterationDoc } from "../protocol";
import type { PlanProps } from "./RecomputePanel";

const FOOT = 14;
const PHASES = [
  { name: "forward", short: "forward", from: 0, to: 0.34 },
  { name: "backward", short: "backward", from: 0.34, to: 0.86 },
  { name: "optimizer", short: "opt.", from: 0.86, to: 1 },
];
const COLOURS: Record<string, [light: string, dark: string]> = {
  weights: ["#a9b2bf", "#5b6573"],
  "optimizer state": ["#9a6fdc", "#b392f0"],
  gradients: ["#e8a04c", "#f0a050"],
  inputs: ["#b5cdf9", "#3b5f99"],
  activations: ["#5b8ff2", "#6ea8fe"],
  temporaries: ["#45b39d", "#56c8b0"],
};

export const colourOf = (part: string, isDark: boolean): string =>
  COLOURS[part]?.[Number(isDark)] ?? "gray";

/** Where each step begins, and the last ends. A phase has its share of the width, however long. */
function edgesOf({ parts, nodes, backward_from }: IterationDoc): number[] {
  const counts = [
    backward_from,
    nodes.length - backward_from,
    (parts.weights?.length ?? 0) - nodes.length,
  ];
  const starts = PHASES.flatMap(({ from, to }, phase) => {
    const length = counts[phase] ?? 0;
    return Array.from({ length }, (_, step) => from + ((to - from) * step) / length);
  });
  return [...starts, 1];
}

/** What a card holds over a whole iteration, stacked by kind. */
export function Iteration({ store, plan }: PlanProps) {
  const [isDark, { iteration, footprint }] = [store.isDark.value, plan];
  const paint = useCallback(
    (context: CanvasRenderingContext2D, { width, height }: Size) => {
      const [edges, floor] = [edgesOf(iteration), height - FOOT];
      const yOf = (held: number) => floor - (held / footprint.total_bytes) * (floor - 1);
      let sums = edges.slice(1).map(() => 0);
      const layers = Object.entries(iteration.parts).map(([part, sizes]) => {
        sums = sums.map((sum, step) => sum + (sizes[step] ?? 0));
        return { part, tops: sums };
      });
      for (const { part, tops } of layers.reverse()) {
        context.beginPath();
        context.moveTo(0, floor);
        for (const [step, held] of tops.entries()) {
          context.lineTo((edges[step] ?? 0) * width, yOf(held));
          context.lineTo((edges[step + 1] ?? 1) * width, yOf(held));
        }
        context.lineTo(width, floor);
        context.fillStyle = context.strokeStyle = colourOf(part, isDark);
        context.fill();
        context.stroke(); // a peak of one step is narrower than a pixel
      }
      context.fillStyle = inks(isDark).text;
      context.font = "10.5px system-ui, sans-serif";
      context.textAlign = "center";
      for (let x = 0; x < width; x += 6) context.fillRect(x, 0, 3, 1);
      for (const { name: whole, short, from, to } of PHASES) {
        const name = width < 320 ? short : whole;
        if (from) context.fillRect(from * width, floor, 1, 5);
        const half = context.measureText(name).width / 2;
        context.fillText(name, Math.min(((from + to) / 2) * width, width - half), height - 2);
      }
    },
    [iteration, footprint, isDark],
  );
  const stepAt = ({ x }: Point) =>
    Math.max(edgesOf(iteration).findIndex((edge) => edge > x) - 1, 0);
  function describe(at: Point) {
    const step = stepAt(at);
    const parts = Object.entries(iteration.parts).reverse();
    const lines = parts.map(([part, sizes]) => `${part} ${bytes(sizes[step] ?? 0)}`);
    return [iteration.nodes[step] ?? "optimizer.step()", ...lines].join("\n");
  }
  return (
    <div class="gd-plot">
      <Canvas
        label="Memory over one iteration"
        paint={paint}
        describe={describe}
        onPick={(at) => {
          const name = iteration.nodes[stepAt(at)];
          if (name) store.selectIn("optimized", name);
        }}
      />
    </div>
  );
}
