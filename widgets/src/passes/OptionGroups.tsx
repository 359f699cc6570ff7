import { Control } from "../header/Settings";
import type { Props } from "../store";

export function OptionGroup({
  store,
  group,
  isTitled,
}: Props & { group: string; isTitled?: true }) {
  const controls = store.docs.state.value?.controls.filter((it) => it.group === group) ?? [];
  if (!controls.length) return null;
  return (
    <section class="gd-option-group" aria-label={isTitled ? group : `Settings of ${group}`}>
      {isTitled && <div class="gd-pass gd-stage">{group}</div>}
      {controls.map((control) => (
        <Control key={control.name} store={store} control={control} />
      ))}
    </section>
  );
}

/** The backend's options that stand above the passes. A stage's own stand under its switch. */
export function OptionGroups({ store }: Props) {
  const { controls = [], passes = [] } = store.docs.state.value ?? {};
  return [...new Set(controls.map((control) => control.group))]
    .filter((group) => group && !passes.some((pass) => pass.stage === group))
    .map((group) => <OptionGroup key={group} store={store} group={group} isTitled />);
}
