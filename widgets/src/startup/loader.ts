/** The module that anywidget loads. It allows two seconds for that, so the debugger comes later. */

import type { RenderProps } from "@anywidget/types";
import { launch } from "./launch";
import { reconnect } from "./reconnect";

async function load(source: string): Promise<typeof import("../index")> {
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

function render({ model, el }: RenderProps) {
  const stopAsking = reconnect(model);
  const hide = launch(el, async () => {
    const { showLive } = await load(model.get("script"));
    return (element, fail) => showLive(model, element, fail);
  });
  return () => {
    stopAsking();
    hide();
  };
}

export default { render };
