import { useCallback } from "preact/hooks";
import { Canvas } from "../controls/Canvas";
import { figure } from "../format";
import type { Point, Size } from "../panes/camera";
import type { WindowDoc, WindowRequest } from "../protocol";

interface HeatmapProps {
  window: WindowDoc;
  isText: boolean;
  isDark: boolean;
  onMove(request: WindowRequest): void;
}

/** Blue below zero and orange above, fading to the background. NaN and Inf are crossed out too. */
function paintCells(
  context: CanvasRenderingContext2D,
  size: Size,
  cells: WindowDoc["cells"],
  isDark: boolean,
) {
  const sizes = cells
    .flat()
    .flatMap((cell) => (typeof cell === "number" && cell ? Math.abs(cell) : []));
  const scale = sizes.sort((a, b) => a - b)[Math.floor((sizes.length - 1) * 0.99)] ?? 1;
  const [width, height] = [size.width / (cells[0]?.length ?? 1), size.height / cells.length];
  context.textAlign = "center";
  context.font = "10px system-ui, sans-serif";
  for (const [row, line] of cells.entries()) {
    for (const [column, cell] of line.entries()) {
      const [x, y] = [Math.round(column * width), Math.round(row * height)];
      const isNumber = typeof cell === "number";
      const strength = isNumber ? Math.min(1, Math.abs(cell) / scale) * 0.85 : 1;
      context.fillStyle = `rgb(${!isNumber ? "220 40 160" : cell < 0 ? "47 111 237" : "232 118 20"} / ${strength})`;
      context.fillRect(
        x,
        y,
        Math.round((column + 1) * width) - x,
        Math.round((row + 1) * height) - y,
      );
      context.fillStyle = isDark ? "#fff" : "#111";
      const text =
        width > 36 && height > 12
          ? figure(cell)
          : !isNumber && Math.min(width, height) > 6
            ? "×"
            : "";
      if (text) context.fillText(text, x + width / 2, y + height / 2 + 3.5);
    }
  }
}

export function Heatmap({
  window: { shape, axes, start, cells },
  isText,
  isDark,
  onMove,
}: HeatmapProps) {
  const paint = useCallback(
    (context: CanvasRenderingContext2D, size: Size) => paintCells(context, size, cells, isDark),
    [cells, isDark],
  );
  function describe({ x, y }: Point): string {
    const [row, column] = [Math.floor(y * cells.length), Math.floor(x * (cells[0]?.length ?? 0))];
    const index = start.map(
      (at, axis) => at + (axis === axes.at(-1) ? column : axis === axes[0] ? row : 0),
    );
    return `[${index.join(", ")}] = ${figure(cells[row]?.[column])}`;
  }
  if (!cells.length) return null;
  return (
    <>
      {isText ? (
        <pre class="gd-code">{cells.map((line) => line.join("  ")).join("\n")}</pre>
      ) : (
        <div class="gd-heatmap" style={{ height: `${Math.min(132, 20 * cells.length)}px` }}>
          <Canvas label="Heatmap" paint={paint} describe={describe} />
        </div>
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
