/** The module that anywidget loads. It allows two seconds for that, so the debugger comes later. */

import type { AnyModel, RenderProps } from "@anywidget/types";
import { launch } from "./launch";

/** The host's own model, as far as ipywidgets and anywidget show it. */
interface HostModel {
  comm?: { on_msg(handle: (message: object) => void): void; send(data: object): void };
  _handle_comm_msg(message: object): Promise<void>;
}

/** Once anywidget's two seconds have passed, it drops every message from the kernel for good.
 * This hands them to the class beneath it, and asks again for what was dropped. */
async function reconnect(model: AnyModel) {
  const own = (await model.widget_manager?.get_model?.(model.get("name"))) as unknown as HostModel;
  if (!own?.comm || !own._handle_comm_msg) return;
  try {
    await own._handle_comm_msg({ content: { data: { method: "probe" } } });
  } catch {
    const beneath: HostModel = Object.getPrototypeOf(Object.getPrototypeOf(own));
    own._handle_comm_msg = beneath._handle_comm_msg.bind(own);
    own.comm.on_msg(own._handle_comm_msg);
    own.comm.send({ method: "request_state" });
  }
}

async function load(source: string): Promise<typeof import("../index")> {
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

function render({ model, el }: RenderProps) {
  reconnect(model).catch(() => "this host has no such model");
  return launch(el, async () => {
    const { showLive } = await load(model.get("script"));
    return (element, fail) => showLive(model, element, fail);
  });
}

export default { render };
