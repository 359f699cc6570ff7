import type { AnyModel } from "@anywidget/types";
import { render as mount } from "preact";
import { useErrorBoundary } from "preact/hooks";
import { App } from "./App";
import { Engine } from "./layout/engine";
import { openSaved } from "./saved";
import { connect, type Source } from "./source";
import { launch, type Show } from "./startup/launch";
import { createStore, type Props } from "./store";
import { watchTheme } from "./theme";
import "./startup/startup.css";
import "./frame.css";
import "./controls/controls.css";
import "./header/header.css";
import "./passes/passes.css";
import "./panes/panes.css";
import "./panes/scene.css";
import "./changes/changes.css";
import "./inspector/inspector.css";
import "./panels.css";
import "./memory/memory.css";
import "./partitions/partitions.css";
import "./dynamo/dynamo.css";
import "./compare/compare.css";
import "./check/check.css";
import "./recompute/recompute.css";
import "./tune/tune.css";

type Fail = (error: unknown) => void;

function Guarded({ store, fail }: Props & { fail: Fail }) {
  const [error] = useErrorBoundary(fail);
  return error ? null : <App store={store} />;
}

function show(source: Source, element: HTMLElement, fail: Fail, stillName?: string) {
  const engine = new Engine(fail);
  const store = createStore(source, engine.layOut);
  const stopWatching = watchTheme((isDark) => {
    store.isDark.value = isDark;
  });
  mount(
    <>
      {stillName && <style>{`.${stillName} { display: none }`}</style>}
      <Guarded store={store} fail={fail} />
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

export function showLive(model: AnyModel, element: HTMLElement, fail: Fail) {
  const source = connect(model);
  const hide = show(source, element, fail, model.get("name"));
  return () => {
    hide();
    source.dispose();
  };
}

// A saved page holds this same bundle, beside its data.
const saved = document.getElementById("gdebug-page")?.textContent;
if (saved) {
  const showSaved: Show = (element, fail) => show(openSaved(JSON.parse(saved)), element, fail);
  launch(document.body.appendChild(document.createElement("main")), async () => showSaved);
}
