/** Painting the memory charts. All share one axis: the steps of the run, from left to right. */

import { inks } from "../controls/Canvas";
import { bytes } from "../format";
import type { Point, Size } from "../panes/camera";
import type { BufferDoc, MemoryDoc } from "../protocol";

export type View = "buffers" | "arena";

/** A buffer's rectangle, in fractions of the chart, measured from its bottom left. */
export interface Bar {
  buffer: BufferDoc;
  left: number;
  right: number;
  low: number;
  high: number;
}

/** In the arena a buffer lies at its offset. Otherwise each cluster is a lane as tall as its largest member. */
export function barsOf(memory: MemoryDoc, view: View): Bar[] {
  const tallest: number[] = [];
  for (const { cluster, nbytes } of memory.buffers)
    tallest[cluster] = Math.max(tallest[cluster] ?? 0, nbytes);
  const lanes = [0];
  for (const size of tallest) lanes.push((lanes.at(-1) ?? 0) + size);
  const whole = (view === "arena" ? memory.arena_bytes : memory.cluster_bytes) || 1;
  const steps = memory.live_bytes.length;
  return memory.buffers.map((buffer) => {
    const low = view === "arena" ? buffer.offset : (lanes[buffer.cluster] ?? 0);
    return {
      buffer,
      left: buffer.start / steps,
      right: buffer.end / steps,
      low: low / whole,
      high: (low + buffer.nbytes) / whole,
    };
  });
}

export function barAt(bars: Bar[], { x, y }: Point): Bar | undefined {
  const near = (reach: number) =>
    bars.find(
      (bar) =>
        bar.left - reach <= x &&
        x < bar.right + reach &&
        bar.low - 3 * reach <= 1 - y &&
        1 - y < bar.high + 3 * reach,
    );
  return near(0) ?? near(0.004);
}

export const hueOf = (group: number): number => (218 + group * 137.5) % 360;

/** Bars by hue, so that thousands of them need only a few changes of colour. */
export function byHue(bars: Bar[], groupOf: (buffer: BufferDoc) => number): Map<number, Bar[]> {
  const groups = new Map<number, Bar[]>();
  for (const bar of bars) {
    const hue = Math.round(hueOf(groupOf(bar.buffer)));
    if (!groups.get(hue)?.push(bar)) groups.set(hue, [bar]);
  }
  return groups;
}

/** With a cluster chosen, the others fade. Of bars narrower than a pixel, repeats are skipped. */
export function paintBars(
  context: CanvasRenderingContext2D,
  { width, height }: Size,
  groups: Map<number, Bar[]>,
  cluster: number | null,
) {
  for (const [hue, bars] of groups) {
    context.fillStyle = `hsl(${hue} 58% 57%)`;
    const drawn = new Set<number>();
    for (const { buffer, left, right, low, high } of bars) {
      const [wide, tall, column] = [
        (right - left) * width,
        (high - low) * height,
        Math.floor(left * width),
      ];
      const place = (column * 1e3 + Math.round(high * height)) * 1e3 + Math.round(tall);
      if (wide < 1 && drawn.has(place)) continue;
      drawn.add(place);
      context.globalAlpha = cluster === null || cluster === buffer.cluster ? 1 : 0.2;
      context.fillRect(
        left * width,
        (1 - high) * height,
        wide > 3 ? wide - 1 : Math.max(wide, 0.6),
        tall > 3 ? tall - 1 : Math.max(tall, 0.6),
      );
    }
  }
}

export function paintCurve(
  context: CanvasRenderingContext2D,
  { width, height }: Size,
  memory: MemoryDoc,
  isDark: boolean,
) {
  const ink = inks(isDark);
  const measured = memory.measured.reuse_off;
  const top = Math.max(memory.peak_bytes, measured?.peak_bytes ?? 0) || 1;
  const slot = width / memory.live_bytes.length;
  const yOf = (held: number) => height - (held / top) * (height - 15);
  const trace = (curve: (number | null)[]) => {
    context.beginPath();
    for (const [step, held] of curve.entries()) {
      if (held === null) continue;
      context.lineTo(step * slot, yOf(held));
      context.lineTo((step + 1) * slot, yOf(held));
    }
  };
  trace(memory.live_bytes);
  context.lineTo(width, height);
  context.lineTo(0, height);
  context.fillStyle = `${ink.accent}55`;
  context.fill();
  if (measured) {
    trace(measured.curve);
    context.strokeStyle = ink.warm;
    context.lineWidth = 1;
    context.stroke();
  }
  const x = (memory.peak_step + 0.5) * slot;
  context.fillStyle = ink.text;
  context.font = "10.5px system-ui, sans-serif";
  context.textAlign = x > width / 2 ? "right" : "left";
  const text = `peak ${bytes(memory.peak_bytes)}`;
  context.fillText(
    x > width / 2 ? `${text} ▾` : `▾ ${text}`,
    x + (x > width / 2 ? 3 : -3),
    yOf(memory.peak_bytes) - 4,
  );
}
