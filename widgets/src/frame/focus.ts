/** The browser drops the focus when its element goes away. Here it stays inside the page. */

import type { Side } from "../documents";

export function focusPane(inside: Element, side: Side) {
  const root = inside.closest(".gdebug");
  const pane =
    root?.querySelector<HTMLElement>(`.gd-pane.${side}:not([hidden])`) ??
    root?.querySelector<HTMLElement>(".gd-pane:not([hidden])");
  pane?.focus({ preventScroll: true });
}

/** The same control, if it was drawn anew in another place, as a pass is when it changes lists. */
function successor(root: HTMLElement, lost: HTMLElement): HTMLElement | null {
  const label = lost.getAttribute("aria-label");
  if (lost.isConnected) return lost;
  return label ? root.querySelector(`${lost.tagName}[aria-label="${CSS.escape(label)}"]`) : null;
}

/** Returns a way to stop. `side` is the pane that takes the focus when nothing else can. */
export function keepFocus(root: HTMLElement, side: () => Side): () => void {
  let last: HTMLElement | null = null;
  /** A host may mount the page in a shadow root, which knows its own active element. */
  const active = () => (root.getRootNode() as Document).activeElement;
  const isDropped = () =>
    document.activeElement === document.body || active()?.matches(":disabled");

  function onFocusIn({ target }: FocusEvent) {
    last = target as HTMLElement;
  }

  // A removal is seen by the observer before this runs, so what is left is the user's own move.
  function onFocusOut() {
    setTimeout(() => {
      if (!root.contains(active())) last = null;
    });
  }

  const observer = new MutationObserver(() => {
    if (!last || !isDropped()) return;
    successor(root, last)?.focus({ preventScroll: true });
    if (isDropped()) focusPane(root, side());
  });
  observer.observe(root, { subtree: true, childList: true, attributeFilter: ["disabled"] });
  root.addEventListener("focusin", onFocusIn);
  root.addEventListener("focusout", onFocusOut);
  return () => {
    observer.disconnect();
    root.removeEventListener("focusin", onFocusIn);
    root.removeEventListener("focusout", onFocusOut);
  };
}
