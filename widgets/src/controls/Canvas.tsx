import { useSignal } from "@preact/signals";
import { useLayoutEffect } from "preact/hooks";
import type { Point, Size } from "../panes/camera";
import { useSize } from "./useSize";

interface CanvasProps {
  label: string;
  /** Memoize it: the canvas is painted again whenever this is a new function. */
  paint(context: CanvasRenderingContext2D, size: Size): void;
  /** Points are fractions of the width and the height. */
  onPick?(at: Point): void;
  describe?(at: Point): string;
}

/** A canvas that fills its parent, for charts with too many marks for the DOM. */
export function Canvas({ label, paint, onPick, describe }: CanvasProps) {
  const size = useSignal<Size | null>(null);
  const canvas = useSize<HTMLCanvasElement>((measured) => {
    size.value = measured;
  });
  const now = size.value;
  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context || !now) return;
    context.canvas.width = now.width * devicePixelRatio;
    context.canvas.height = now.height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    paint(context, now);
  }, [paint, now, canvas]);
  const pointOf = (event: MouseEvent): Point => ({
    x: event.offsetX / (now?.width ?? 1),
    y: event.offsetY / (now?.height ?? 1),
  });
  return (
    <canvas
      class="gd-chart"
      ref={canvas}
      role="img"
      aria-label={label}
      onClick={(event) => onPick?.(pointOf(event))}
      onMouseMove={(event) => {
        event.currentTarget.title = describe?.(pointOf(event)) ?? "";
      }}
    />
  );
}

export const inks = (isDark: boolean) =>
  isDark
    ? { text: "#9aa4b2", grid: "#30363f", accent: "#6ea8fe", warm: "#f0a050", wrong: "#ff7b72" }
    : { text: "#5f6b7a", grid: "#e4e8ee", accent: "#2f6fed", warm: "#d9730d", wrong: "#d1242f" };
