import type { Figure } from "./documents";
import type { TypeDoc } from "./protocol";

const GROUPED = new Intl.NumberFormat("en-US"); // toLocaleString builds one for each call
export const count = (n: number): string => GROUPED.format(n);
export const counted = (n: number, noun: string): string =>
  `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const signed = (n: number): string =>
  n > 0 ? `+${count(n)}` : n < 0 ? `−${count(-n)}` : "±0";
export const clip = (text: string, most: number): string =>
  text.length > most ? `${text.slice(0, most - 1)}…` : text;

export function bytes(n: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(n / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

export const signedBytes = (n: number): string =>
  n ? (n < 0 ? "−" : "+") + bytes(Math.abs(n)) : "±0";

export function flops(n: number): string {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(n, 1)) / 3));
  return `${(n / 1000 ** power).toFixed(power ? 1 : 0)} ${["", "k", "M", "G", "T"][power]}FLOP`;
}

export const percent = (share: number): string =>
  share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;

export function seconds(n: number): string {
  if (n >= 1) return `${n.toFixed(2)} s`;
  return n >= 1e-3 ? `${(n * 1e3).toFixed(n >= 0.1 ? 0 : 1)} ms` : `${Math.round(n * 1e6)} µs`;
}

export function figure(n: Figure | boolean | undefined): string {
  if (n === null || n === undefined) return "–";
  if (typeof n === "string") return { nan: "NaN", inf: "Inf", "-inf": "-Inf" }[n] ?? n;
  if (typeof n === "boolean") return String(n);
  const size = Math.abs(n);
  if (Number.isInteger(n) && size < 1e9) return String(n);
  return size >= 1e5 || size < 1e-3 ? n.toExponential(1) : rounded(n, 3);
}

/** To that many digits, but with all of those before the point: 1236.25 never reads 1240. */
const rounded = (n: number, digits: number): string =>
  Math.abs(n) >= 10 ** digits ? n.toFixed(0) : String(Number(n.toPrecision(digits)));

export type Element = Figure | boolean | undefined;
const isIntegral = (dtype: string) => /^(u?int|bool)/.test(dtype);

/** An element of a tensor, with every digit that tells it from its neighbours in that type. */
export function exact(n: Element, dtype: string): string {
  if (typeof n !== "number") return figure(n);
  if (Object.is(n, -0)) return "-0";
  const whole = String(n);
  if (dtype === "float64" || whole.length <= 12 || Number.isSafeInteger(n)) return whole;
  for (let digits = 1; digits <= 9; digits++) {
    const short = Number(n.toPrecision(digits));
    if (Math.fround(short) === n) return Math.abs(n) < 1e9 ? String(short) : short.toExponential();
  }
  return whole;
}

/** An element where room is short. Only a float is rounded. */
export function element(n: Element, dtype: string, digits = 6): string {
  if (typeof n !== "number" || isIntegral(dtype) || n === 0) return exact(n, dtype);
  const size = Math.abs(n);
  if (size >= 1e-3 && size < 10 ** (digits + 2)) return rounded(n, digits);
  return Number(n.toPrecision(Math.max(1, digits - 2))).toExponential();
}

/** Short enough for an edge: `batch_size` is `batch`, and `sequence_length` is `seq`. */
export const shapeText = (value: TypeDoc): string =>
  (value.shape?.join("×") ?? "").replace(
    /\b([a-z]{3})([a-z]*)(_size|_len|_length)\b/gi,
    (_, start, rest) => (rest.length > 3 ? start : start + rest),
  );

export function typeText(dtype: string | undefined, shape: (number | string)[] | null): string {
  const short = (dtype ?? "unknown")
    .replace(/float(?=\d)/, "f")
    .replace(/\b(u?)int(?=\d)/, (_, u) => u || "i");
  return shape ? `${short}[${shape.join(", ")}]` : short;
}

/** The last part of a path, and as many parts before it as tell it from the others. */
export function distinctTail(name: string, others: string[]): string {
  const parts = name.split("/");
  for (let from = parts.length - 1; from > 0; from--) {
    const tail = parts.slice(from).join("/");
    const isShared = (other: string) => other !== name && `/${other}`.endsWith(`/${tail}`);
    if (tail && !others.some(isShared)) return tail;
  }
  return name;
}
