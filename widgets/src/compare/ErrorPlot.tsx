import { useCallback } from "preact/hooks";
import { Canvas, inks } from "../controls/Canvas";
import { figure } from "../format";
import type { Point, Size } from "../panes/camera";
import type { ComparedDoc } from "../protocol";
import type { Props } from "../store";

const DECADES = 9;
/** The share of the width that the labels of the axis keep for themselves. */
const GUTTER = 0.1;

/** From 0 (1e-8 or less) to 1 (10 or more, or no figure at all). */
function levelOf(row: ComparedDoc): number {
  if (typeof row.relative !== "number" || row.verdict === "nonfinite")
    return row.verdict === "none" ? 0 : 1;
  return Math.min(1, Math.max(0, (Math.log10(row.relative) + DECADES - 1) / DECADES));
}

export function ErrorPlot({ store, rows }: Props & { rows: ComparedDoc[] }) {
  const isDark = store.isDark.value;
  const selected = store.selection.value?.name;
  const paint = useCallback(
    (context: CanvasRenderingContext2D, { width, height }: Size) => {
      const ink = inks(isDark);
      const yOf = (level: number) => height - 6 - level * (height - 14);
      const slot = ((1 - GUTTER) * width) / rows.length;
      context.font = "10px system-ui, sans-serif";
      for (const [at, row] of rows.entries()) {
        const [x, y] = [GUTTER * width + (at + 0.5) * slot, yOf(levelOf(row))];
        context.fillStyle =
          row.status === "wrong" ? ink.wrong : row.node === selected ? ink.warm : ink.accent;
        context.globalAlpha = row.node === selected ? 1 : 0.3;
        context.fillRect(
          x - Math.min(slot, 8) * 0.35,
          y,
          Math.max(1, Math.min(slot, 8) * 0.7),
          yOf(0) - y,
        );
        context.globalAlpha = 1;
        context.beginPath();
        context.arc(x, y, Math.min(3.5, Math.max(1.2, slot / 2)), 0, 7);
        if (row.status === "wrong") context.fillText("✕", x - 4, y + 3.5);
        else context.fill();
      }
      for (let power = 0; power > -DECADES; power -= 2) {
        const y = yOf((power + DECADES - 1) / DECADES);
        context.globalCompositeOperation = "destination-over";
        context.fillStyle = ink.grid;
        context.fillRect(0, y, width, 1);
        context.globalCompositeOperation = "source-over";
        context.fillStyle = ink.text;
        context.fillText(power ? `1e${power}` : "1", 2, y - 3);
      }
    },
    [rows, isDark, selected],
  );
  const rowAt = ({ x }: Point) => rows[Math.floor(((x - GUTTER) / (1 - GUTTER)) * rows.length)];
  return (
    <Canvas
      label="Relative error along the graph"
      paint={paint}
      describe={(at) => {
        const row = rowAt(at);
        const figures = `relative ${figure(row?.relative)}, absolute ${figure(row?.absolute)}, cosine ${figure(row?.cosine)}`;
        return row ? `${row.name}: ${row.status}\n${row.expected} → ${row.actual}\n${figures}` : "";
      }}
      onPick={(at) => {
        const name = rowAt(at)?.node;
        if (name) store.selectIn("optimized", name);
      }}
    />
  );
}
