import type { ComponentChildren } from "preact";
import { entry } from "../documents";
import type { Props } from "../store";

interface LiveProps extends Props {
  /** A kernel is enough: these controls work on a loaded file too. */
  withoutModel?: boolean;
  /** The field of the backend's `Capabilities` that these controls use. */
  capability?: string;
  children: ComponentChildren;
}

/** Controls that a saved page or a backend may not serve. They fade then, and say why. */
export function Live({ store, withoutModel, capability = "", children }: LiveProps) {
  const needs = store.needs.value;
  const reason =
    needs === "kernel"
      ? "Needs a running kernel"
      : needs === "model" && !withoutModel
        ? "Needs the model"
        : entry(store.docs.state.value?.unavailable, capability);
  return (
    <span class={reason ? "gd-live off" : "gd-live"} title={reason}>
      {children}
    </span>
  );
}
