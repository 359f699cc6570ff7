/** The state that all panels share: the documents, one selection and one cursor. */

import { computed, effect, signal, untracked } from "@preact/signals";
import type { NodeDoc, Selection, Side } from "./documents";
import { Lineage } from "./graph/lineage";
import { buildTree } from "./graph/tree";
import type { Level, LevelLayout } from "./layout/level";
import { Stage } from "./panes/stage";
import type { Source } from "./source";

export const TABS = ["Run", "Compare", "Memory", "Recompute", "Profile"] as const;
export type Tab = (typeof TABS)[number];

/** A saved page opens on its most telling result. */
function firstTab(docs: Source["documents"]): Tab {
  if (docs.state.value?.settings.train) return "Recompute";
  if (docs.compare.value || docs.blame.value) return "Compare";
  return docs.memory.value ? "Memory" : docs.profile.value ? "Profile" : "Run";
}

export function createStore(source: Source, layOut: (level: Level) => Promise<LevelLayout>) {
  const docs = source.documents;
  const treeOf = (side: Side) => computed(() => docs[side].value && buildTree(docs[side].value));
  const trees = { exported: treeOf("exported"), optimized: treeOf("optimized") };
  const lineage = computed(() => new Lineage(docs.exported.value, docs.optimized.value));
  const stage = new Stage(trees, lineage, layOut);

  const chosen = signal<Selection | null>(null);
  /** What the chosen node came from, so that the selection outlives a pass switch that removes it. */
  let fallback: Selection | null = null;
  const nodeOf = (at: Selection | null): NodeDoc | undefined =>
    at ? trees[at.side].value?.nodes.get(at.name) : undefined;
  const selection = computed(() => [chosen.value, chosen.value && fallback].find(nodeOf) ?? null);
  const side = signal<Side>("optimized");
  const pending = signal(0);
  const problem = signal("");
  const isGone = computed(() => !!source.isGone?.value);

  function show(next: Selection | null, inPassing = false) {
    const origin = next?.side === "optimized" ? nodeOf(next)?.origins?.at(-1) : undefined;
    fallback = origin ? { side: "exported", name: origin } : null;
    chosen.value = next;
    if (next) stage.reveal(next, inPassing);
  }

  /** A request that the page waits for. Its failure is shown in place. */
  async function ask<Result>(method: string, args: object = {}): Promise<Result | undefined> {
    problem.value = "";
    pending.value = pending.peek() + 1;
    try {
      return await source.request<Result>(method, args);
    } catch (error) {
      problem.value = error instanceof Error ? error.message : String(error);
      return undefined;
    } finally {
      pending.value = pending.peek() - 1;
    }
  }

  let unconfirmed = 0;
  function select(next: Selection | null) {
    show(next);
    unconfirmed++;
    source.request("select", next ?? {}).finally(() => unconfirmed--);
  }

  const stops = [
    stage.dispose,
    effect(() => {
      const next = docs.selection.value;
      const isDrawn = !next || !!trees[next.side].value;
      untracked(() => {
        const isNew = next?.name !== chosen.value?.name || next?.side !== chosen.value?.side;
        const isCursor = !!next && next.name === docs.run.value?.node;
        if (isNew && isDrawn && !unconfirmed) show(next, isCursor);
      });
    }),
    effect(() => {
      const { side: running, next_node: name } = docs.run.value ?? {};
      if (running) side.value = running;
      const timer = setTimeout(() => running && name && stage.prepare({ side: running, name }), 60);
      return () => clearTimeout(timer);
    }),
  ];

  return {
    docs,
    trees,
    lineage,
    stage,
    selection,
    select,
    nodeOf,
    ask,
    request: source.request,
    problem,
    isGone,
    /** What is missing for the controls that compute. */
    needs: computed(() => (isGone.value ? "kernel" : docs.state.value?.needs)),
    /** The graph that the Run and Memory panels work on. */
    side,
    tab: signal(firstTab(docs)),
    /** Nodes that a panel points at, such as those of a storage cluster. */
    lit: signal<{ side: Side; names: string[] } | null>(null),
    isDark: signal(false),
    isBusy: computed(
      () =>
        pending.value > 0 || stage.isLayingOut.value || (!!docs.state.value?.busy && !isGone.value),
    ),
    isWaiting: computed(() => pending.value > 0),
    sideName: (which: Side) =>
      which === "exported" ? "Exported" : docs.state.value?.isPair ? "Second model" : "Optimized",
    stepChange(by: 1 | -1) {
      const { changes } = lineage.value;
      const now = selection.value;
      const at = changes.findIndex(
        (change) => change.name === now?.name && change.side === now.side,
      );
      const next = changes.at((at < 0 && by < 0 ? -1 : at + by) % changes.length);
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
