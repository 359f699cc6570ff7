/** Which near misses the page shows. */

import { entry } from "../documents";
import type { AttributionDoc, NearMissDoc } from "../protocol";
import type { Store } from "../store";

/** Two or three ops line up by chance in any graph, so only more are shown unasked. */
const NOTABLE_OPS = 4;

export interface PassMiss extends NearMissDoc {
  pass: string;
}

export const isNotable = (miss: NearMissDoc) =>
  miss.isClose && miss.matched >= NOTABLE_OPS && miss.nodes.length > 0;

/** Nearest first. A miss that several passes share is listed for the first. */
export function notableMisses(attribution: AttributionDoc | null): PassMiss[] {
  const all = Object.entries(attribution?.nearMisses ?? {}).flatMap(([pass, misses]) =>
    misses.filter(isNotable).map((miss) => ({ ...miss, pass })),
  );
  const repeats = (miss: PassMiss) => (other: PassMiss) =>
    other !== miss &&
    other.nodes[0] === miss.nodes[0] &&
    miss.reason.startsWith(`${other.reason} (`);
  return all.filter((miss) => !all.some(repeats(miss))).sort((a, b) => b.matched - a.matched);
}

/** Those of the pass that was asked about, or else the notable ones. */
export function shownMisses(store: Store): PassMiss[] {
  const [attribution, pass] = [store.docs.attribution.value, store.askedPass.value];
  if (!pass || store.changesView.value !== "Near misses") return notableMisses(attribution);
  return (entry(attribution?.nearMisses, pass) ?? []).map((miss) => ({ ...miss, pass }));
}

export function askWhyNot(store: Store, pass: string) {
  store.askedPass.value = pass;
  store.changesView.value = "Near misses";
  store.tab.value = "Changes";
  const first = shownMisses(store)[0]?.nodes[0];
  if (first) store.selectIn("exported", first);
}

/** Short enough for a tag on a node. */
export const tagOf = ({ reason }: NearMissDoc) =>
  /^wanted \w+(?: or \w+)?(?=,)/.exec(reason)?.[0] ?? "near miss";
