import { useSignal } from "@preact/signals";
import { useRef } from "preact/hooks";
import { breakable } from "../controls/breakable";
import { Live } from "../controls/Live";
import { entry } from "../documents";
import { signed } from "../format";
import type { PassDoc } from "../protocol";
import type { Props } from "../store";
import { askWhyNot, isNotable, notableMisses } from "./misses";
import { OptionGroup, OptionGroups } from "./OptionGroups";
import { FasterButton } from "./Timings";
import { useHeldValue } from "./useHeldValue";

export function Passes({ store }: Props) {
  /** Switches that the kernel has not confirmed yet, each with the click that set it. */
  const wished = useSignal(new Map<string, { on: boolean }>());
  const filter = useSignal("");
  /** A pass stays in the short list once it is there, so that no row moves under the pointer. */
  const listed = useRef(new Set<string>()).current;
  const passes = store.docs.state.value?.passes ?? [];
  const [attribution, hold] = useHeldValue(store.docs.attribution.value);
  const isOn = (pass: PassDoc) => wished.value.get(pass.name)?.on ?? pass.enabled;

  async function toggle(name: string, members: PassDoc[], on: boolean) {
    const wish = { on };
    store.viewports.touch();
    wished.value = new Map([...wished.value, ...members.map((pass) => [pass.name, wish] as const)]);
    await store.ask("switch", { names: [name], on });
    wished.value = new Map([...wished.value].filter(([, other]) => other !== wish));
  }

  function row(pass: PassDoc) {
    const effect = entry(attribution?.effects, pass.name);
    const isNear = entry(attribution?.nearMisses, pass.name)?.some(isNotable);
    const said = [
      pass.description,
      effect?.text,
      pass.required && "The runtime runs it even when it is off.",
      pass.needsKernel && "Switching it from here needs a running kernel.",
    ];
    return (
      <label
        key={pass.name}
        class={`gd-pass ${isOn(pass) ? "" : "off"} ${pass.needsKernel ? "unstored" : ""}`}
        title={said.filter(Boolean).join("\n")}
      >
        <input
          type="checkbox"
          aria-label={pass.name}
          checked={isOn(pass)}
          onChange={(event) => toggle(pass.name, [pass], event.currentTarget.checked)}
        />
        <span>{breakable(pass.name)}</span>
        {attribution && pass.enabled && (effect === undefined || isNear) && (
          <button
            type="button"
            class={isNear ? "gd-why near" : "gd-why"}
            aria-label="Why not"
            aria-pressed={store.askedPass.value === pass.name}
            title={isNear ? "It came close. Show where" : "Why did it not fire?"}
            onClick={() => askWhyNot(store, pass.name)}
          >
            ?
          </button>
        )}
        <small class={effect?.nodes ? "" : "gd-muted"}>
          {effect
            ? `${effect.isBorrowed ? "≈" : ""}${signed(effect.nodes)}`
            : effect === null && store.needs.value !== "kernel"
              ? "…"
              : ""}
        </small>
      </label>
    );
  }

  for (const miss of notableMisses(attribution)) listed.add(miss.pass);

  function stageOf(stage: string) {
    const members = passes.filter((pass) => pass.stage === stage);
    const on = members.filter(isOn).length;
    for (const pass of members) {
      const standsOut =
        !pass.enabled && members.filter((other) => other.enabled).length > members.length / 2;
      if (entry(attribution?.effects, pass.name) !== undefined || standsOut) listed.add(pass.name);
    }
    const wanted = filter.value.toLowerCase();
    const isShown = (pass: PassDoc) =>
      wanted ? pass.name.toLowerCase().includes(wanted) : listed.has(pass.name);
    const rest = wanted ? [] : members.filter((pass) => !isShown(pass));
    const fate = !on ? "off" : attribution?.done ? "changed nothing" : "more";
    return (
      <section key={stage} class={on ? undefined : "off"} onPointerMove={hold} onPointerDown={hold}>
        <label class="gd-pass gd-stage">
          <input
            type="checkbox"
            aria-label={stage}
            checked={on > 0}
            indeterminate={on > 0 && on < members.length}
            onChange={() => toggle(stage, members, on < members.length)}
          />
          <span>{stage}</span>
        </label>
        {on > 0 && (
          <Live store={store}>
            <OptionGroup store={store} group={stage} />
          </Live>
        )}
        {members.filter(isShown).map(row)}
        {rest.length > 0 && (
          <details>
            <summary>
              {rest.length} {fate}
            </summary>
            {rest.map(row)}
          </details>
        )}
      </section>
    );
  }

  const fired = Object.keys(attribution?.effects ?? {}).length;
  return (
    <aside class="gd-passes" aria-label="Passes">
      <h3>
        Passes
        {attribution && <span>{`${fired} of ${passes.length} fired`}</span>}
        <button
          type="button"
          class="gd-link"
          onClick={() => store.ask("switch", { names: [], on: null })}
        >
          Reset
        </button>
      </h3>
      <div class="gd-scroll">
        <Live store={store}>
          <OptionGroups store={store} />
        </Live>
        <input
          type="text"
          aria-label="Filter passes"
          placeholder="Filter"
          onInput={(event) => {
            filter.value = event.currentTarget.value;
          }}
        />
        {[...new Set(passes.map((pass) => pass.stage))].map(stageOf)}
        {attribution?.error && (
          <p class="gd-muted">Not all effects are known: {attribution.error}</p>
        )}
      </div>
      {!store.needs.value && passes.length > 0 && (
        <footer>
          <FasterButton store={store} />
        </footer>
      )}
    </aside>
  );
}
