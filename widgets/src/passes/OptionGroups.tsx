import { Control } from "../header/Settings";
import type { Props } from "../store";

/** The backend's options that stand beside the passes, under their headings. */
export function OptionGroups({ store }: Props) {
  const controls = store.docs.state.value?.controls.filter((control) => control.group) ?? [];
  return [...new Set(controls.map((control) => control.group))].map((group) => (
    <section key={group} class="gd-option-group" aria-label={group}>
      <div class="gd-pass gd-stage">{group}</div>
      {controls
        .filter((control) => control.group === group)
        .map((control) => (
          <Control key={control.name} store={store} control={control} />
        ))}
    </section>
  ));
}
