/** The data of a saved page: the same documents as a kernel sends, for a few settings. */

import { batch, type Signal, signal } from "@preact/signals";
import type { Documents, PassDoc } from "./documents";
import { fromBase64 } from "./download";
import { NAMES, type Source } from "./source";

type Stored = Partial<Documents> & { error?: string };

export interface PageData {
  common: Pick<Documents, "exported" | "state"> & Partial<Documents>;
  /** The first is shown at the start. The others are gzipped, in base 64. */
  settings: { disabled: string[]; documents?: Stored; packed?: string }[];
}

const NEEDS_KERNEL =
  "This needs a running kernel, and this is a saved page. Open the model with gdebug to go on.";

async function unpack(packed: string): Promise<Stored> {
  const stream = new Blob([fromBase64(packed)])
    .stream()
    .pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

export function openSaved({ common, settings }: PageData): Source {
  const documents: Record<string, Signal<unknown>> = Object.fromEntries(
    NAMES.map((name) => [name, signal(common[name] ?? null)]),
  );
  const { passes } = common.state;
  const keyOf = (names: Iterable<string>) => [...names].sort().join("\n");
  const byKey = new Map(settings.map((setting) => [keyOf(setting.disabled), setting]));
  let disabled = new Set<string>();

  function afterSwitch(names: string[], on: boolean) {
    const next = new Set(disabled);
    for (const { name, stage } of passes) {
      if (names.includes(name) || names.includes(stage)) on ? next.delete(name) : next.add(name);
    }
    return byKey.get(keyOf(next));
  }

  function show(off: string[], stored: Stored) {
    disabled = new Set(off);
    const describe = (pass: PassDoc): PassDoc => {
      const enabled = !disabled.has(pass.name);
      return { ...pass, enabled, needsKernel: !afterSwitch([pass.name], !enabled) };
    };
    const state = { ...common.state, passes: passes.map(describe), error: stored.error };
    const shown: Partial<Documents> = { ...common, ...stored, state };
    batch(() => {
      for (const name of NAMES.filter((name) => name !== "selection"))
        (documents[name] as Signal<unknown>).value = shown[name] ?? null;
    });
  }

  async function switchPasses({ names, on }: { names: string[]; on: boolean | null }) {
    const setting = on === null ? settings[0] : afterSwitch(names, on);
    if (!setting) {
      throw new Error(
        `This page holds ${settings.length} settings of the passes, and another needs a running kernel. Reset goes back to the first.`,
      );
    }
    show(setting.disabled, setting.documents ?? (await unpack(setting.packed ?? "")));
  }

  show(settings[0]?.disabled ?? [], settings[0]?.documents ?? {});
  return {
    documents: documents as unknown as Source["documents"],
    async request(method, args) {
      if (method === "switch") await switchPasses(args as Parameters<typeof switchPasses>[0]);
      else if (method !== "select" && method !== "inspect") throw new Error(NEEDS_KERNEL);
      return undefined;
    },
  };
}
