import type { RenderProps } from "@anywidget/types";
import { render as mount } from "preact";
import { App } from "./App";
import { Engine } from "./layout/engine";
import { openSaved } from "./saved";
import { connect, type Source } from "./source";
import { createStore } from "./store";
import { watchTheme } from "./theme";
import "./frame.css";
import "./controls/controls.css";
import "./panes/panes.css";
import "./inspector/inspector.css";
import "./panels.css";
import "./recompute/recompute.css";

function show(source: Source, element: HTMLElement, stillName?: string) {
  const engine = new Engine();
  const store = createStore(source, engine.layOut);
  const stopWatching = watchTheme((isDark) => {
    store.isDark.value = isDark;
  });
  mount(
    <>
      {stillName && <style>{`.${stillName} { display: none }`}</style>}
      <App store={store} />
    </>,
    element,
  );
  return () => {
    mount(null, element);
    stopWatching();
    store.dispose();
    engine.dispose();
  };
}

function render({ model, el }: RenderProps) {
  const source = connect(model);
  const hide = show(source, el, model.get("name"));
  return () => {
    hide();
    source.dispose();
  };
}

// A saved page holds this same bundle, beside its data.
const saved = document.getElementById("gdebug-page")?.textContent;
if (saved)
  show(openSaved(JSON.parse(saved)), document.body.appendChild(document.createElement("main")));

export default { render };
