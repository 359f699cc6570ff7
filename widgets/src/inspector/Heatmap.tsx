import { useSignal } from "@preact/signals";
import { useCallback } from "preact/hooks";
import { Canvas } from "../controls/Canvas";
import { element, exact } from "../format";
import type { Point, Size } from "../panes/camera";
import type { WindowDoc, WindowRequest } from "../protocol";

interface HeatmapProps {
  window: WindowDoc;
  dtype: string;
  isDark: boolean;
  onMove(request: WindowRequest): void;
}

/** NaN for what is not finite. A large integer and a complex number come as text. */
function amountOf(cell: WindowDoc["cells"][number][number]): number {
  if (typeof cell !== "string" || !cell.endsWith("j")) return Number(cell);
  if (/nan|inf/.test(cell)) return Number.NaN;
  return Math.hypot(...(cell.match(/[\d.]+(e[+-]\d+)?/g) ?? []).map(Number));
}

/** Blue below zero and orange above, fading to the background. NaN and Inf are crossed out too. */
function paintCells(
  context: CanvasRenderingContext2D,
  size: Size,
  cells: WindowDoc["cells"],
  dtype: string,
  isDark: boolean,
) {
  const sizes = cells.flat().flatMap((cell) => Math.abs(amountOf(cell)) || []);
  const scale = sizes.sort((a, b) => a - b)[Math.floor((sizes.length - 1) * 0.99)] ?? 1;
  const [width, height] = [size.width / (cells[0]?.length ?? 1), size.height / cells.length];
  context.textAlign = "center";
  context.font = "10px system-ui, sans-serif";
  for (const [row, line] of cells.entries()) {
    for (const [column, cell] of line.entries()) {
      const [x, y] = [Math.round(column * width), Math.round(row * height)];
      const amount = amountOf(cell);
      const isNumber = Number.isFinite(amount);
      const strength = isNumber ? Math.min(1, Math.abs(amount) / scale) * 0.85 : 1;
      context.fillStyle = `rgb(${!isNumber ? "220 40 160" : amount < 0 ? "47 111 237" : "232 118 20"} / ${strength})`;
      context.fillRect(
        x,
        y,
        Math.round((column + 1) * width) - x,
        Math.round((row + 1) * height) - y,
      );
      context.fillStyle = isDark ? "#fff" : "#111";
      const fits = (text: string) => context.measureText(text).width < width - 3;
      const digits = width > 12 && height > 12 ? [6, 4, 3, 2, 1] : [];
      const texts = digits
        .map((n) => element(cell, dtype, n))
        .flatMap((text) => [text, text.replace(/^([-−]?)0\./, "$1.")]);
      const text = texts.find(fits) ?? (!isNumber && Math.min(width, height) > 6 ? "×" : "");
      if (text) context.fillText(text, x + width / 2, y + height / 2 + 3.5);
    }
  }
}

export function Heatmap({
  window: { shape, axes, start, cells },
  dtype,
  isDark,
  onMove,
}: HeatmapProps) {
  const pointed = useSignal<Point>({ x: 0, y: 0 });
  const paint = useCallback(
    (context: CanvasRenderingContext2D, size: Size) =>
      paintCells(context, size, cells, dtype, isDark),
    [cells, dtype, isDark],
  );
  function describe({ x, y }: Point): string {
    const among = (part: number, all: number) =>
      Math.max(0, Math.min(all - 1, Math.floor(part * all)));
    const [row, column] = [among(y, cells.length), among(x, cells[0]?.length ?? 0)];
    const index = start.map(
      (at, axis) => at + (axis === axes.at(-1) ? column : axis === axes[0] ? row : 0),
    );
    return `[${index.join(", ")}] = ${exact(cells[row]?.[column], dtype)}`;
  }
  function copy() {
    const lines = cells.map((line) => line.map((cell) => exact(cell, dtype)).join("\t"));
    navigator.clipboard.writeText(lines.join("\n"));
  }
  if (!cells.length) return null;
  return (
    <>
      {dtype === "string" ? (
        <pre class="gd-code">{cells.map((line) => line.join("  ")).join("\n")}</pre>
      ) : (
        <>
          <div class="gd-heatmap" style={{ height: `${Math.min(100, 20 * cells.length)}px` }}>
            <Canvas
              label="Heatmap"
              paint={paint}
              describe={describe}
              onPick={(at) => {
                pointed.value = at;
              }}
            />
          </div>
          <p class="gd-cell">
            <code title="Click a cell to read it here">{describe(pointed.value)}</code>
            {navigator.clipboard && (
              <button
                type="button"
                class="gd-link"
                title="Copy these cells, with every digit"
                onClick={copy}
              >
                Copy cells
              </button>
            )}
          </p>
        </>
      )}
      <div class="gd-slices">
        {shape.map((size, axis) => {
          const shown = axis === axes.at(-1) ? "→" : axis === axes[0] ? "↓" : "·";
          const show = () =>
            onMove({
              start,
              axes: axes.includes(axis) ? axes.toReversed() : [...axes.slice(1), axis],
            });
          return (
            size > 1 && (
              <span key={axis}>
                <button
                  type="button"
                  aria-label={`Show axis ${axis}`}
                  title="Show this axis"
                  onClick={show}
                >
                  {shown}
                </button>
                <input
                  type="number"
                  aria-label={`Index on axis ${axis}`}
                  min={0}
                  max={size - 1}
                  value={start[axis]}
                  onInput={(event) =>
                    onMove({
                      axes,
                      start: start.with(axis, Math.trunc(Number(event.currentTarget.value))),
                    })
                  }
                />
                /{size}
              </span>
            )
          );
        })}
      </div>
    </>
  );
}
