/** Starting the debugger, and saying so where it is slow to start or cannot. It imports nothing. */

/** Draws the debugger, and returns what takes it away. It calls `fail` if it cannot go on. */
export type Show = (element: HTMLElement, fail: (error: unknown) => void) => () => void;

const SLOW_MS = 15_000;

export function launch(parent: HTMLElement, prepare: () => Promise<Show>): () => void {
  let hide: (() => void) | undefined;
  let timer: ReturnType<typeof setTimeout> | undefined;
  let isDisposed = false;

  function clear() {
    clearTimeout(timer);
    hide?.();
    hide = undefined;
    parent.replaceChildren();
  }

  function say(role: "status" | "alert", text: string) {
    if (isDisposed) return;
    clear();
    const note = parent.appendChild(document.createElement("p"));
    Object.assign(note, { className: "gd-startup", role, textContent: text });
    if (role === "status") return;
    const button = note.appendChild(document.createElement("button"));
    Object.assign(button, { type: "button", textContent: "Try again", onclick: start });
  }

  function fail(error: unknown) {
    console.error(error);
    say("alert", `The debugger stopped: ${error instanceof Error ? error.message : error}`);
  }

  /** Of two attempts, the first that is ready is shown. */
  async function start() {
    say("status", "Loading the debugger …");
    timer = setTimeout(() => say("alert", "The debugger is still loading."), SLOW_MS);
    try {
      const show = await prepare();
      if (isDisposed || hide) return;
      clear();
      // Later, since it may be called while the debugger is being drawn.
      hide = show(parent, (error) => queueMicrotask(() => fail(error)));
    } catch (error) {
      if (!hide) fail(error);
    }
  }

  start();
  return () => {
    isDisposed = true;
    clear();
  };
}
