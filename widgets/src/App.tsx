import { useComputed, useSignal } from "@preact/signals";
import { useEffect, useMemo } from "preact/hooks";
import { asPercent, Divider } from "./controls/Divider";
import { useSize } from "./controls/useSize";
import { Dock } from "./Dock";
import { keepFocus } from "./frame/focus";
import { handleKey, OWN_KEYS } from "./frame/keys";
import { Notices, Problem } from "./frame/Messages";
import { Header } from "./header/Header";
import { Inspector } from "./inspector/Inspector";
import { Graphs } from "./panes/Graphs";
import { Toolbar } from "./panes/Toolbar";
import { Passes } from "./passes/Passes";
import type { Props } from "./store";

/** Widths from which there is room beside the two graphs for one column, and for two. */
const ROOM = { medium: 860, wide: 1440 };

/** The page has a fixed height, so that the answer to a click is never below it. */
export function App({ store }: Props) {
  const room = useSignal<"narrow" | "medium" | "wide">("medium");
  const passesWanted = useSignal<boolean | null>(null);
  const sidebarShare = useSignal<number | null>(null);
  const inspectorHeight = useSignal<number | null>(null);
  const inspectorWidth = useSignal<number | null>(null);
  const root = useSize<HTMLDivElement>(({ width }) => {
    room.value = width < ROOM.medium ? "narrow" : width < ROOM.wide ? "medium" : "wide";
  });
  useEffect(
    () => keepFocus(root.current as HTMLElement, () => store.selection.peek()?.side ?? "left"),
    [root, store],
  );
  const isPair = store.docs.state.value?.isPair;
  const isInspecting = useComputed(() => !!store.selection.value).value;
  const [isNarrow, isWide] = [room.value === "narrow", room.value === "wide"];
  const showsPasses = !isPair && (passesWanted.value ?? !isNarrow);
  const sharesSidebar = room.value === "medium" && (showsPasses || isInspecting || isPair);

  // Made once: these follow their own signals, and need not be drawn again when the frame is.
  const parts = useMemo(
    () => ({
      passes: <Passes store={store} />,
      toolbar: <Toolbar store={store} />,
      graphs: <Graphs store={store} />,
      inspector: <Inspector store={store} />,
      dock: <Dock store={store} />,
    }),
    [store],
  );
  const aboveInspector = isInspecting && (
    <Divider label="Height of the inspector" sizes="below" share={inspectorHeight} />
  );
  return (
    <div
      ref={root}
      class={`gdebug ${room.value} ${store.isDark.value ? "dark" : "light"} ${showsPasses ? "" : "no-passes"}`}
      role="group"
      aria-label="gdebug"
      aria-busy={store.isBusy.value}
      tabIndex={-1}
      {...{ [OWN_KEYS]: "true" }}
      onKeyDown={(event) => handleKey(store, event)}
    >
      <Header
        store={store}
        showsPasses={showsPasses}
        passesWanted={passesWanted}
        onFullScreen={() =>
          document.fullscreenElement ? document.exitFullscreen() : root.current?.requestFullscreen()
        }
      />
      <Notices store={store} />
      <div
        class="gd-body"
        style={{
          "--gd-sidebar": asPercent(sidebarShare),
          "--gd-inspector-height": asPercent(inspectorHeight),
          "--gd-inspector-width": asPercent(inspectorWidth),
        }}
      >
        <div class="gd-sidebar" hidden={!sharesSidebar && !(isWide && showsPasses)}>
          {!isNarrow && parts.passes}
          {sharesSidebar && showsPasses && aboveInspector}
          {sharesSidebar && parts.inspector}
        </div>
        <Divider label="Width of the sidebar" sizes="left" share={sidebarShare} />
        <div class="gd-main">
          {parts.toolbar}
          <div class="gd-view">
            {parts.graphs}
            {isNarrow && parts.passes}
            <Problem store={store} />
          </div>
          {isNarrow && aboveInspector}
          {isNarrow && parts.inspector}
          {parts.dock}
        </div>
        {isWide && <Divider label="Width of the inspector" sizes="right" share={inspectorWidth} />}
        {isWide && parts.inspector}
      </div>
    </div>
  );
}
