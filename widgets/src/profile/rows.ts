import { type BySide, SIDES, type Side } from "../documents";
import type { ProfileDoc, TimingDoc } from "../protocol";

export type Grouping = "ops" | "scopes" | "nodes";
export type Row = { name: string } & BySide<TimingDoc>;

export interface Order {
  by: Side | "name";
  descending: boolean;
}

/** One row for each name, with the timings of both graphs beside each other. */
export function joinedRows(
  profiles: BySide<ProfileDoc>,
  grouping: Grouping,
  { by, descending }: Order,
): Row[] {
  const rows = new Map<string, Row>();
  for (const side of SIDES) {
    for (const timing of profiles[side]?.[grouping] ?? []) {
      rows.set(timing.name, { ...rows.get(timing.name), name: timing.name, [side]: timing });
    }
  }
  const compare = (a: Row, b: Row) =>
    by === "name"
      ? a.name.localeCompare(b.name, "en", { numeric: true })
      : (a[by]?.seconds ?? -1) - (b[by]?.seconds ?? -1);
  return [...rows.values()].sort((a, b) => (descending ? compare(b, a) : compare(a, b)));
}
