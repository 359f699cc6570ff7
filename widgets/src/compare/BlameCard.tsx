import { SaveForm } from "../controls/SaveForm";
import type { BlameDoc } from "../protocol";
import type { Props } from "../store";
import { Headline } from "./Headline";

interface CardProps extends Props {
  blame: BlameDoc;
  /** It is of a setting that the user has since left, as by switching its passes off. */
  isEarlier: boolean;
}

export function BlameCard({ store, blame, isEarlier }: CardProps) {
  const { node, source } = blame;
  const side = store.sideOf("optimized");
  const isGone = !!side && !!node && !store.nodeOf({ side, name: node });
  const graph = isGone ? "exported" : blame.node_graph;
  const isShort = isEarlier || store.docs.compare.value?.optimized?.basis === blame.basis;

  const line = source && <code title={`${source.file}:${source.line}`}> {source.code}</code>;
  return (
    <div class="gd-blame">
      {isEarlier ? (
        <p>
          <span class="gd-muted">Before the setting changed:</span> {blame.finding}
        </p>
      ) : (
        <Headline told={blame} isOk={blame.symptom === "none"} isShort={isShort} />
      )}
      <div class="gd-row">
        {blame.passes.length > 0 && !isEarlier && (
          <button
            type="button"
            class="primary"
            onClick={() => store.ask("switch", { names: blame.passes, on: false })}
          >
            Switch {blame.passes.length > 1 ? "them" : "it"} off
          </button>
        )}
        {blame.reproducible && !store.needs.value && (
          <SaveForm
            action="Save a reproduction"
            label="Folder for the reproduction"
            path={store.reproFolder}
            write={(overwrite) =>
              store.ask("repro", {
                folder: store.reproFolder.value,
                passes: blame.passes,
                overwrite,
              })
            }
          />
        )}
      </div>
      {node && !isEarlier && (
        <p>
          {blame.value ? `The value at fault is ${blame.value}, from ` : "The node is "}
          <button type="button" class="gd-link" onClick={() => store.selectIn(graph, node)}>
            {node}
          </button>
          {line}
        </p>
      )}
      {blame.detail && !isEarlier && (
        <p>
          {blame.detail}
          {!node && line}
        </p>
      )}
      {blame.enablers.length > 0 && (
        <p class="gd-muted">Only set up by {blame.enablers.join(", ")}.</p>
      )}
      {blame.workaround && (
        <details>
          <summary>Code that avoids it in production</summary>
          <pre class="gd-code">{blame.workaround}</pre>
        </details>
      )}
    </div>
  );
}
