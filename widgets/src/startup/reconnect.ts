/** Getting back the kernel's messages that were lost while the page opened. */

import type { AnyModel } from "@anywidget/types";
import type { Reply, StatusDoc } from "../protocol";

/** The host's own model, as far as ipywidgets and anywidget show it. */
interface HostModel {
  comm?: { on_msg(handle: (message: object) => void): void };
  _handle_comm_msg?(message: object): Promise<void>;
}

const FIRST_WAIT_MS = 4000;
const LONGEST_WAIT_MS = 60_000;

/** Once anywidget's two seconds have passed, it drops every message from the kernel for good.
 * This hands them to the class beneath it, and tells whether that was needed. */
async function bypassTimeout(model: AnyModel): Promise<boolean> {
  const own = (await model.widget_manager?.get_model?.(model.get("name"))) as unknown as HostModel;
  try {
    await own?._handle_comm_msg?.({ content: { data: { method: "probe" } } });
    return false;
  } catch {
    const beneath: Required<HostModel> = Object.getPrototypeOf(Object.getPrototypeOf(own));
    own._handle_comm_msg = beneath._handle_comm_msg.bind(own);
    own.comm?.on_msg(own._handle_comm_msg);
    return true;
  }
}

/** Asks for the documents again, ever more seldom, until the first picture is whole. */
export function reconnect(model: AnyModel): () => void {
  let [isMissing, isStopped, wait] = [false, false, FIRST_WAIT_MS];
  let timer: ReturnType<typeof setTimeout> | undefined;

  function hear(reply: Reply) {
    if (reply.id === "resend") isMissing = false;
  }

  async function look(isFirst: boolean) {
    if (await bypassTimeout(model).catch(() => false)) isMissing = true;
    const status: StatusDoc | null = JSON.parse(model.get("status"));
    if (isStopped || !(isMissing || status?.busy)) return;
    const request = { id: "resend", method: "resend", arguments: { is_lost: isMissing } };
    if (isMissing || !isFirst) model.send(request);
    timer = setTimeout(() => look(false), wait);
    wait = Math.min(2 * wait, LONGEST_WAIT_MS);
  }

  model.on("msg:custom", hear);
  look(true);
  return () => {
    isStopped = true;
    clearTimeout(timer);
    model.off("msg:custom", hear);
  };
}
