/** The page's own words for what `protocol.ts` declares. */

import type {
  DiffDoc,
  Documents,
  GraphDoc,
  Requests,
  SummaryDoc,
  TypeDoc,
  ValueDoc,
} from "./protocol";

export type Side = keyof DiffDoc;
export const SIDES: readonly Side[] = ["left", "right"];
export const otherSide = (side: Side): Side => (side === "left" ? "right" : "left");
export type BySide<T> = Partial<Record<Side, T>>;
export const FIRST_PAIR: Record<Side, string> = { left: "exported", right: "optimized" };
export type NodeState = DiffDoc[Side][string];
/** NaN and Inf travel as text. */
export type Figure = SummaryDoc["min"];

/** A node in one of the panes. */
export interface Selection {
  side: Side;
  name: string;
}

export type Value = ValueDoc & TypeDoc;

/** A value by its number, with its type. */
export function valueAt(graph: GraphDoc, at: number): Value {
  const value = graph.values[at] as ValueDoc;
  return { ...(graph.types[value.type] as TypeDoc), ...value };
}

export type DocumentName = keyof Documents;
export type DocumentOf<Name extends DocumentName> = NonNullable<Documents[Name]>;
export type Method = keyof Requests;
export type ArgumentsOf<Name extends Method> = Requests[Name]["arguments"];
export type ResultOf<Name extends Method> = Requests[Name]["result"];

/** An entry of a record whose keys come from a model, where "constructor" is a name like any other. */
export function entry<T>(record: Record<string, T> | null | undefined, key: string): T | undefined {
  return record && Object.hasOwn(record, key) ? record[key] : undefined;
}
