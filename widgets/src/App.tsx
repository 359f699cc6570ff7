import { useSignal } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { IconButton } from "./controls/IconButton";
import { useSize } from "./controls/useSize";
import { Dock } from "./Dock";
import { Header } from "./header/Header";
import { Inspector } from "./inspector/Inspector";
import { Graphs } from "./panes/Graphs";
import { Passes } from "./passes/Passes";
import { KERNEL_GONE } from "./source";
import type { Props } from "./store";

/** Widths from which there is room beside the two graphs. */
const ROOM = { passes: 920, inspector: 1360 };

function Messages({ store }: Props) {
  const state = store.docs.state.value;
  const closed = store.docs.status.value?.closed
    ? ["This session is closed. Run its cell again to go on."]
    : store.isGone.value
      ? [KERNEL_GONE]
      : [];
  return (
    <div class="gd-messages">
      {[...closed, ...(state?.notices ?? [])].map((notice) => (
        <p key={notice} class="gd-banner warning">
          {notice}
        </p>
      ))}
      {store.problem.value && (
        <p class="gd-banner" role="alert">
          {store.problem}
          <IconButton
            icon="close"
            label="Dismiss"
            onClick={() => {
              store.problem.value = "";
            }}
          />
        </p>
      )}
    </div>
  );
}

export function App({ store }: Props) {
  const room = useSignal<"narrow" | "medium" | "wide">("medium");
  const passesWanted = useSignal<boolean | null>(null);
  const root = useSize<HTMLDivElement>(({ width }) => {
    room.value = width < ROOM.passes ? "narrow" : width < ROOM.inspector ? "medium" : "wide";
  });
  const showsPasses =
    !store.docs.state.value?.isPair && (passesWanted.value ?? room.value !== "narrow");

  function onKeyDown(event: KeyboardEvent) {
    const isTyping = (event.target as Element).matches(
      "input[type=text], input[type=search], input[type=number], select",
    );
    const withControl = event.ctrlKey || event.metaKey;
    const move = (how: "step" | "back") => () =>
      store.ask("move", { graph: store.graphOn(store.side.value), how });
    const search = () => root.current?.querySelector<HTMLElement>("[type=search]")?.focus();
    const actions: Record<string, () => void> = withControl
      ? { f: search }
      : isTyping
        ? {}
        : {
            "/": search,
            n: () => store.stepChange(1),
            p: () => store.stepChange(-1),
            ".": move("step"),
            ",": move("back"),
            Escape: () => store.select(null),
          };
    const action = actions[event.key];
    if (action) event.preventDefault();
    // A plain key would otherwise be a notebook command: D twice deletes the cell.
    if (action || !withControl) event.stopPropagation();
    action?.();
  }

  // Made once: these follow their own signals, and need not be drawn again when the frame is.
  const parts = useMemo(
    () => ({
      passes: <Passes store={store} />,
      graphs: <Graphs store={store} />,
      inspector: <Inspector store={store} />,
      dock: <Dock store={store} />,
    }),
    [store],
  );
  return (
    <div
      ref={root}
      class={`gdebug ${room.value} ${store.isDark.value ? "dark" : "light"} ${showsPasses ? "" : "no-passes"}`}
      role="group"
      aria-label="gdebug"
      aria-busy={store.isBusy.value}
      data-lm-suppress-shortcuts="true"
      onKeyDown={onKeyDown}
    >
      <Header
        store={store}
        showsPasses={showsPasses}
        passesWanted={passesWanted}
        onFullScreen={() =>
          document.fullscreenElement ? document.exitFullscreen() : root.current?.requestFullscreen()
        }
      />
      <Messages store={store} />
      {parts.passes}
      {parts.graphs}
      {parts.inspector}
      {parts.dock}
    </div>
  );
}
