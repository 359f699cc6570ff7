/** Where the panels get their data: documents that the kernel pushes, and requests to it. */

import type { AnyModel } from "@anywidget/types";
import { batch, type ReadonlySignal, type Signal, signal } from "@preact/signals";
import type { ArgumentsOf, DocumentName, DocumentOf, Method, ResultOf } from "./documents";
import { DOCUMENT_NAMES, type Reply } from "./protocol";
import { parse } from "./startup/unpack";

export interface Source {
  documents: { [Name in DocumentName]-?: ReadonlySignal<DocumentOf<Name> | null> };
  /** Whether the kernel that made the documents is gone. */
  isGone?: ReadonlySignal<boolean>;
  /** Resolves once the documents that it changed have arrived; with undefined if cancelled. */
  request<Name extends Method>(
    method: Name,
    args: ArgumentsOf<Name>,
  ): Promise<ResultOf<Name> | undefined>;
}

export const KERNEL_GONE = "The kernel was restarted or stopped. Run the cell again to go on.";

export function connect(model: AnyModel): Source & { dispose(): void } {
  const texts = new Map<string, string>();
  const documents: Record<string, Signal<unknown>> = Object.fromEntries(
    DOCUMENT_NAMES.map((name) => [name, signal(null)]),
  );
  // Every view of a widget hears every reply.
  const view = Math.random().toString(36).slice(2);
  const waiting = new Map<string, (reply: Reply) => void>();
  let early: Reply[] = [];
  let count = 0;

  function update() {
    batch(() => {
      for (const [name, document] of Object.entries(documents)) {
        const text: string = model.get(name);
        if (text !== texts.get(name)) document.value = parse(text);
        texts.set(name, text);
      }
    });
    // A message can overtake the state update that was sent before it.
    const due = early.filter((reply) => reply.revision <= model.get("revision"));
    early = early.filter((reply) => !due.includes(reply));
    for (const reply of due) {
      waiting.get(reply.id)?.(reply);
      waiting.delete(reply.id);
    }
  }

  function hear(reply: Reply) {
    if (waiting.has(reply.id)) early.push(reply);
    update();
  }

  const isGone = signal(false);
  function lose(is = true) {
    isGone.value = is;
    for (const [id, answer] of is ? waiting : []) answer({ id, revision: 0 });
    if (is) waiting.clear();
  }
  const onClose = () => lose();
  /** The event comes for a reconnection too, and only the host's own model tells which it is. */
  async function checkKernel() {
    const own = await model.widget_manager?.get_model?.(model.get("name"));
    if (own && "comm_live" in own) lose(!own.comm_live);
  }
  const onLiveness = () => void checkKernel().catch(onClose);

  update();
  checkKernel().catch(() => "this host does not tell");
  model.on("comm_live_update", onLiveness);
  model.on("comm:close", onClose);
  model.on("change:revision", update);
  model.on("msg:custom", hear);
  return {
    documents: documents as unknown as Source["documents"],
    isGone,
    request: (method, args) =>
      new Promise((resolve, reject) => {
        if (isGone.peek()) return resolve(undefined);
        const id = `${view}-${count++}`;
        waiting.set(id, (reply) =>
          reply.error
            ? reject(new Error(reply.error))
            : resolve(reply.result as ResultOf<typeof method>),
        );
        model.send({ id, method, arguments: args });
      }),
    dispose() {
      model.off("comm_live_update", onLiveness);
      model.off("comm:close", onClose);
      model.off("change:revision", update);
      model.off("msg:custom", hear);
    },
  };
}
