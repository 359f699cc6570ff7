/** Which keys are the page's, and which the notebook's. */

import type { Store } from "../store";

/** JupyterLab ignores the keys that are pressed inside an element with this attribute. */
export const OWN_KEYS = "data-lm-suppress-shortcuts";

const TYPED_INTO = "input:not([type=checkbox], [type=radio], [type=range]), select, textarea";

/** Saving, and the three ways to run a cell. */
function isForNotebook({ key, ctrlKey, metaKey, shiftKey, altKey }: KeyboardEvent): boolean {
  if (key === "Enter") return ctrlKey || metaKey || shiftKey || altKey;
  return key.toLowerCase() === "s" && (ctrlKey || metaKey);
}

/** The browser has one undo history for a document, so an undo here can edit a notebook cell. */
function confineUndo(root: HTMLElement) {
  const refuse = (event: InputEvent) => {
    if (!event.inputType.startsWith("history") || event.composedPath().includes(root)) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("beforeinput", refuse, true);
  setTimeout(() => removeEventListener("beforeinput", refuse, true));
}

export function handleKey(store: Store, event: KeyboardEvent) {
  const root = event.currentTarget as HTMLElement;
  const isTyping = (event.target as Element).matches(TYPED_INTO);
  if (isForNotebook(event) && !event.defaultPrevented) {
    // From a text box the notebook would not run the cell, and a button would be pressed as well.
    if (event.key === "Enter") root.focus({ preventScroll: true });
    root.removeAttribute(OWN_KEYS);
    setTimeout(() => root.setAttribute(OWN_KEYS, "true"));
    return;
  }
  const withControl = event.ctrlKey || event.metaKey;
  if (withControl) confineUndo(root);
  const hasText = isTyping && !(event.target as Element).matches("select");
  if (withControl && !hasText && /^[zy]$/i.test(event.key)) event.preventDefault();
  const move = (how: "step" | "back") => () =>
    store.ask("move", { graph: store.graphOn(store.side.value), how });
  const search = () => {
    const box = root.querySelector<HTMLInputElement>("[type=search]");
    box?.focus();
    box?.select();
  };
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
