import { useSignal } from "@preact/signals";
import { asPercent, Divider } from "../controls/Divider";
import type { Props } from "../store";
import { Pane } from "./Pane";

export function Graphs({ store }: Props) {
  const share = useSignal<number | null>(null);
  return (
    <div class="gd-graphs" style={{ "--gd-left": asPercent(share) }}>
      <Pane store={store} side="left" />
      {!store.viewports.alone.value && (
        <Divider label="Width of the left graph" sizes="left" share={share} />
      )}
      <Pane store={store} side="right" />
    </div>
  );
}
