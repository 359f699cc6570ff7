/** The state that all panels share: the documents, one selection and one cursor.
 *
 * The kernel names graphs, and the panes have sides. This is where one becomes the other.
 */

import { computed, effect, signal, untracked } from "@preact/signals";
import {
  type ArgumentsOf,
  type BySide,
  entry,
  FIRST_PAIR,
  type Method,
  type Selection,
  SIDES,
  type Side,
} from "./documents";
import { Lineage } from "./graph/lineage";
import { buildTree } from "./graph/tree";
import type { Level, LevelLayout } from "./layout/level";
import { Viewports } from "./panes/viewports";
import type { NodeDoc, SelectionDoc } from "./protocol";
import type { Source } from "./source";

export const TABS = [
  "Changes",
  "Partitions",
  "Dynamo",
  "Kernel",
  "Run",
  "Compare",
  "Check",
  "Tune",
  "Memory",
  "Recompute",
  "Profile",
] as const;
export type Tab = (typeof TABS)[number];

export const CHANGES_VIEWS = ["Rewrites", "Near misses", "Timings"] as const;
type ChangesView = (typeof CHANGES_VIEWS)[number];

/** A saved page opens on its most telling result. */
function firstTab(docs: Source["documents"]): Tab {
  if (docs.state.value?.train) return "Recompute";
  if (docs.tune.value) return "Tune";
  if (docs.check.value) return "Check";
  if (docs.compare.value || docs.blame.value) return "Compare";
  if (docs.partitions.value) return "Partitions";
  if (docs.faster.value) return "Changes";
  return docs.memory.value ? "Memory" : docs.profile.value ? "Profile" : "Run";
}

export function createStore(source: Source, layOut: (level: Level) => Promise<LevelLayout>) {
  const docs = source.documents;
  const treeOf = (side: Side) => computed(() => docs[side].value && buildTree(docs[side].value));
  const trees = { left: treeOf("left"), right: treeOf("right") };
  const lineage = computed(() => new Lineage(docs.left.value, docs.right.value, docs.diff.value));
  const viewports = new Viewports(trees, lineage, layOut);

  const graphOn = (side: Side) => docs[side].value?.name ?? FIRST_PAIR[side];
  const sideOf = (graph?: string | null) => SIDES.find((side) => graphOn(side) === graph);
  const nodeOf = (at: Selection | null): NodeDoc | undefined =>
    at ? trees[at.side].value?.nodes.get(at.name) : undefined;
  function locate(graph: string, name: string | null): Selection | null {
    const side = sideOf(graph);
    return side && name && nodeOf({ side, name }) ? { side, name } : null;
  }
  function graphTitle(graph: string) {
    if (graph === "exported") return "Exported";
    if (graph !== "optimized") return graph;
    return docs.state.value?.isPair ? "Second model" : "Optimized";
  }

  const chosen = signal<SelectionDoc | null>(null);
  /** Its origin stands in for a chosen node that a pass switch has removed. */
  const selection = computed(() => {
    const at = chosen.value;
    return at && (locate(at.graph, at.name) ?? locate("exported", at.origin));
  });
  /** The latest run, with the side of its graph if a pane shows that. */
  const run = computed(
    () => docs.run.value && { ...docs.run.value, side: sideOf(docs.run.value.graph) },
  );
  const side = signal<Side>("right");
  const pending = signal(0);
  const problem = signal("");
  const isGone = computed(() => !!source.isGone?.value);

  /** A request that the page waits for. Its failure is shown in place. */
  async function ask<Name extends Method>(method: Name, args: ArgumentsOf<Name>) {
    problem.value = "";
    pending.value = pending.peek() + 1;
    try {
      return await source.request(method, args);
    } catch (error) {
      problem.value = error instanceof Error ? error.message : String(error);
      return undefined;
    } finally {
      pending.value = pending.peek() - 1;
    }
  }

  /** A choice whose graph no pane showed yet. */
  let awaited: SelectionDoc | null = null;
  function show(next: SelectionDoc | null, inPassing = false) {
    const at = next && locate(next.graph, next.name);
    awaited = SIDES.some((side) => docs[side].value?.name === next?.graph) ? null : next;
    chosen.value = next;
    if (at) viewports.reveal(at, inPassing);
  }

  let unconfirmed = 0;
  /** Select a node of any graph. If no pane shows that graph, one will. */
  function selectIn(graph: string, name: string | null) {
    const origin = nodeOf(locate(graph, name))?.origins?.at(-1) ?? null;
    show(name === null ? null : { graph, name, origin });
    unconfirmed++;
    source.request("select", { graph, name }).finally(() => unconfirmed--);
  }
  const select = (next: Selection | null) =>
    selectIn(graphOn(next?.side ?? "left"), next?.name ?? null);

  /** Where the run was last seen. Only a move takes the panels to its graph. */
  let followed = "";
  const stops = [
    viewports.dispose,
    effect(() => {
      const next = docs.selection.value;
      untracked(() => {
        const isNew = next?.name !== chosen.value?.name || next?.graph !== chosen.value?.graph;
        const isCursor = !!next && next.name === docs.run.value?.node;
        if (isNew && !unconfirmed) show(next, isCursor);
      });
    }),
    effect(() => {
      const drawn = SIDES.map((side) => docs[side].value?.name);
      untracked(() => awaited && drawn.includes(awaited.graph) && show(awaited));
    }),
    effect(() => {
      const { side: running, next_node: name } = run.value ?? {};
      const place = `${running} ${run.value?.graph} ${run.value?.position}`;
      if (running && place !== followed) side.value = running;
      followed = place;
      const prepare = () => running && name && viewports.prepare({ side: running, name });
      const timer = setTimeout(prepare, 60);
      return () => clearTimeout(timer);
    }),
  ];

  return {
    docs,
    trees,
    lineage,
    viewports,
    graphOn,
    sideOf,
    graphTitle,
    sideName: (which: Side) => graphTitle(graphOn(which)),
    /** Of an analysis's results by graph, those of the two panes. */
    bySide: <Result>(results: Record<string, Result> | null): BySide<Result> => ({
      left: entry(results, graphOn("left")),
      right: entry(results, graphOn("right")),
    }),
    selection,
    select,
    selectIn,
    nodeOf,
    run,
    ask,
    request: source.request,
    problem,
    isGone,
    /** What is missing for the controls that compute. */
    needs: computed(() => (isGone.value ? "kernel" : docs.state.value?.needs)),
    /** The pane that the Run and Memory panels work on. */
    side,
    tab: signal(firstTab(docs)),
    /** Nodes that a panel points at, such as those of a storage cluster. */
    lit: signal<{ side: Side; names: string[] } | null>(null),
    changesView: signal<ChangesView>(docs.faster.value ? "Timings" : "Rewrites"),
    /** The pass whose near misses are shown. */
    askedPass: signal<string | null>(null),
    /** What was typed into these two forms, which outlives their tabs. */
    checkForm: signal({ samples: "", sweep: "", steps: "", metric: "", limit: "" }),
    reproFolder: signal("repro"),
    isDark: signal(false),
    isBusy: computed(
      () =>
        pending.value > 0 ||
        viewports.isLayingOut.value ||
        (!!docs.status.value?.busy && !isGone.value),
    ),
    isWaiting: computed(() => pending.value > 0),
    stepChange(by: 1 | -1) {
      const next = lineage.value.changeFrom(selection.value, by);
      if (next) select(next);
    },
    dispose() {
      for (const stop of stops) stop();
    },
  };
}

export type Store = ReturnType<typeof createStore>;
export interface Props {
  store: Store;
}
