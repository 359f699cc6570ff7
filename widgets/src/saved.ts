/** The data of a saved page: the same documents as a kernel sends, for a few settings. */

import { batch, type Signal, signal } from "@preact/signals";
import { entry, FIRST_PAIR, otherSide, type Side } from "./documents";
import {
  DOCUMENT_NAMES,
  type Documents,
  type PageData,
  type PaneChoices,
  type PassDoc,
  type SelectArguments,
  type ShowArguments,
  type StateDoc,
  type StoredSetting,
  type SwitchArguments,
} from "./protocol";
import type { Source } from "./source";
import { parse } from "./startup/unpack";

const NEEDS_KERNEL =
  "This needs a running kernel, and this is a saved page. Open the model with gdebug to go on.";

export function openSaved({ common, settings }: PageData): Source {
  const documents: Record<string, Signal<unknown>> = Object.fromEntries(
    DOCUMENT_NAMES.map((name) => [name, signal(common[name] ?? null)]),
  );
  const [state, first] = [common.state as StateDoc, settings[0] as StoredSetting];
  const keyOf = (names: Iterable<string>) => [...names].sort().join("\n");
  const byKey = new Map(settings.map((setting) => [keyOf(setting.disabled), setting]));
  let [current, pair] = [first, FIRST_PAIR];

  function afterSwitch(names: string[], on: boolean) {
    const next = new Set(current.disabled);
    for (const { name, stage } of state.passes) {
      if (names.includes(name) || names.includes(stage)) on ? next.delete(name) : next.add(name);
    }
    return byKey.get(keyOf(next));
  }

  function publish(own: Documents) {
    const describe = (pass: PassDoc): PassDoc => {
      const enabled = !current.disabled.includes(pass.name);
      return { ...pass, enabled, needsKernel: !afterSwitch([pass.name], !enabled) };
    };
    const shown: Documents = {
      ...common,
      ...own,
      state: { ...state, graphs: current.graphs, passes: state.passes.map(describe) },
    };
    batch(() => {
      for (const name of DOCUMENT_NAMES.filter((name) => name !== "selection"))
        (documents[name] as Signal<unknown>).value = shown[name] ?? null;
    });
  }

  /** A setting that lacks one of the wanted graphs shows the first pair. */
  function show(setting: StoredSetting, wanted: Record<Side, string>) {
    const isHeld = Object.values(wanted).every((name) => setting.graphs.includes(name));
    const { left, right } = isHeld && setting.packedChoices ? wanted : FIRST_PAIR;
    [current, pair] = [setting, { left, right }];
    const own = { ...(setting.documents ?? parse<Documents>(setting.packed ?? "")) };
    if (left !== FIRST_PAIR.left || right !== FIRST_PAIR.right) {
      const choices = parse<PaneChoices>(setting.packedChoices ?? "");
      const graphs = [own.left ?? common.left, own.right, ...choices.graphs];
      [own.left, own.right] = [left, right].map((name) => graphs.find((it) => it?.name === name));
      own.diff = entry(entry(choices.diffs, left), right);
    }
    publish(own);
  }

  function showIn({ side, graph }: ShowArguments) {
    const other = otherSide(side);
    const beside = pair[other] === graph ? pair[side] : pair[other];
    show(current, { ...pair, [side]: graph, [other]: beside });
  }

  function switchPasses({ names, on }: SwitchArguments) {
    const setting = on === null ? first : afterSwitch(names, on);
    if (!setting) {
      throw new Error(
        `This page holds ${settings.length > 1 ? `${settings.length} settings` : "one setting"} of the passes, and another needs a running kernel. Reset goes back to the first.`,
      );
    }
    show(setting, pair);
  }

  function reveal({ graph, name }: SelectArguments) {
    if (name && graph && !Object.values(pair).includes(graph))
      showIn({ side: graph === "exported" ? "left" : "right", graph });
  }

  publish(first.documents ?? {});
  return {
    documents: documents as unknown as Source["documents"],
    async request(method, args) {
      if (method === "switch") switchPasses(args as SwitchArguments);
      else if (method === "show") showIn(args as ShowArguments);
      else if (method === "select") reveal(args as SelectArguments);
      else if (method !== "inspect") throw new Error(NEEDS_KERNEL);
      return undefined;
    },
  };
}
