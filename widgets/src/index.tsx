import type { RenderProps } from "@anywidget/types";
import { render as mount } from "preact";
import { App } from "./App";
import { Engine } from "./layout/engine";
import { connect } from "./source";
import { createStore } from "./store";
import { watchTheme } from "./theme";
import "./frame.css";
import "./controls/controls.css";
import "./panes/panes.css";
import "./inspector/inspector.css";
import "./panels.css";
import "./recompute/recompute.css";

function render({ model, el }: RenderProps) {
  const engine = new Engine();
  const source = connect(model);
  const store = createStore(source, engine.layOut);
  const stopWatching = watchTheme((isDark) => {
    store.isDark.value = isDark;
  });
  mount(<App store={store} />, el);
  return () => {
    mount(null, el);
    stopWatching();
    for (const part of [store, source, engine]) part.dispose();
  };
}

export default { render };
