import type { ComponentChildren } from "preact";
import type { Props } from "../store";

interface LiveProps extends Props {
  /** A kernel is enough: these controls work on a loaded file too. */
  withoutModel?: boolean;
  children: ComponentChildren;
}

/** Controls that a saved page cannot serve. They fade there, and say why when they are used. */
export function Live({ store, withoutModel, children }: LiveProps) {
  const needs = store.needs.value;
  const isOff = needs === "kernel" || (needs === "model" && !withoutModel);
  const reason = needs === "kernel" ? "Needs a running kernel" : "Needs the model";
  return (
    <span class={isOff ? "gd-live off" : "gd-live"} title={isOff ? reason : undefined}>
      {children}
    </span>
  );
}
