import { useSignal } from "@preact/signals";
import { Fragment } from "preact";
import { breakable } from "../controls/breakable";
import { IconButton } from "../controls/IconButton";
import { Live } from "../controls/Live";
import { entry, type Selection, type Value, valueAt } from "../documents";
import { KernelPreview } from "../dynamo/KernelPanel";
import { bytes, typeText } from "../format";
import { partitionAt } from "../partitions/lookup";
import { StoppedPatterns } from "../passes/NearMisses";
import type { FrameDoc, GraphDoc, NodeDoc } from "../protocol";
import { runOn } from "../run/runs";
import type { Props } from "../store";
import { Lineage } from "./Lineage";
import { Precision } from "./Precision";
import { Tensor } from "./Tensor";
import { Training } from "./Training";

interface NodeProps extends Props {
  selection: Selection;
  node: NodeDoc;
  graph: GraphDoc;
}

const Line = ({ frame }: { frame: FrameDoc }) => (
  <div class="gd-source" title={frame.file}>
    <span>
      {frame.short}:{frame.line}
    </span>
    {frame.code && <code>{frame.code}</code>}
  </div>
);

function SourceLines({ frames: [innermost, ...callers] }: { frames: FrameDoc[] }) {
  return innermost ? (
    <section>
      <Line frame={innermost} />
      {callers.length > 0 && (
        <details>
          <summary>Called from</summary>
          {callers.map((frame) => (
            <Line key={`${frame.file}:${frame.line}`} frame={frame} />
          ))}
        </details>
      )}
    </section>
  ) : null;
}

function remarks(value: Value): string {
  const origins: Record<string, string> = {
    inference: "shape inferred",
    lineage: "shape from lineage",
    measured: "shape measured",
  };
  return [
    value.bytes !== undefined && bytes(value.bytes),
    value.kind !== "activation" && value.kind,
    value.saved && "kept from the forward pass",
    value.aliasOf && `stored in ${value.aliasOf}`,
    value.layout && `${value.layout} layout`,
    value.strides && `strides ${value.strides.join(", ")}`,
    origins[value.shapeFrom ?? ""],
  ]
    .filter(Boolean)
    .join(" · ");
}

const Actions = ({ store, selection: { side }, node }: NodeProps) => (
  <div class="gd-row">
    <Live store={store} capability="step">
      <button
        type="button"
        onClick={() =>
          store.ask("move", { graph: store.graphOn(side), how: "goto", node: node.name })
        }
      >
        Run to here
      </button>
      <button
        type="button"
        onClick={() => store.ask("breakpoint", { graph: store.graphOn(side), node: node.name })}
      >
        Break here
      </button>
    </Live>
  </div>
);

function Values({ store, selection, node, graph }: NodeProps) {
  const picked = useSignal<{ node: string; slot: string } | null>(null);
  const run = runOn(store, selection.side);
  const usual =
    !run || !(run.position || run.error)
      ? ""
      : run.error && run.next_node === node.name
        ? "in 0"
        : "out 0";
  const open = picked.value?.node === node.name ? picked.value.slot : usual;
  const slots = (["out", "in"] as const).flatMap((way) =>
    (way === "in" ? node.inputs : node.outputs).map((at, n) => ({
      way,
      slot: `${way} ${n}`,
      value: valueAt(graph, at),
    })),
  );
  return (
    <section class="gd-values">
      {!!run?.position && <Actions {...{ store, selection, node, graph }} />}
      {slots.map(({ way, slot, value }) => (
        <Fragment key={slot}>
          <button
            type="button"
            aria-expanded={slot === open}
            title={`${value.name}\n${remarks(value)}`}
            onClick={() => {
              picked.value = { node: node.name, slot: slot === open ? "" : slot };
            }}
          >
            <small>{way}</small>
            <span>
              {breakable(value.name)}{" "}
              <code>{value.literal ?? typeText(value.dtype, value.shape)}</code>
              {run?.replaced.includes(value.name) && <em> replaced</em>}
            </span>
          </button>
          {slot === open && (
            <div class="gd-shown">
              <Tensor
                key={selection.side + value.name}
                store={store}
                side={selection.side}
                value={value}
                node={node.name}
              />
              <p class="gd-muted">{remarks(value)}</p>
            </div>
          )}
        </Fragment>
      ))}
      {node.attributes && (
        <dl class={node.attributes.call ? "gd-attributes stacked" : "gd-attributes"}>
          {Object.entries(node.attributes).map(([name, text]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{text}</dd>
            </div>
          ))}
        </dl>
      )}
    </section>
  );
}

function Device({ store, selection, node, graph }: NodeProps) {
  const device = store.docs.state.value?.controls.find(({ name }) => name === "device")?.value;
  const part = partitionAt(store, selection);
  if (!graph.offDevice || (graph.name === "exported" && !part)) return null;
  const reason = entry(graph.offDevice, node.name);
  const copies = graph.nodes.filter(
    (other) =>
      reason &&
      other.op.startsWith("Memcpy") &&
      (other.outputs.some((at) => node.inputs.includes(at)) ||
        other.inputs.some((at) => node.outputs.includes(at))),
  );
  return (
    <section>
      <p>
        {reason
          ? `Runs on the CPU: ${reason}.`
          : `Runs on ${device}${part ? `, in the partition ${part.name}` : ""}.`}
      </p>
      <div class="gd-chips">
        {copies.map(({ name, op }) => (
          <button
            key={name}
            type="button"
            class="gd-chip quantize"
            onClick={() => store.select({ side: selection.side, name })}
          >
            {op}
          </button>
        ))}
      </div>
    </section>
  );
}

export function Inspector({ store }: Props) {
  const selection = store.selection.value;
  const node = store.nodeOf(selection);
  const graph = selection && store.docs[selection.side].value;
  if (!selection || !node || !graph) {
    return (
      <aside class="gd-inspector empty" aria-label="Inspector">
        <h3>Inspector</h3>
        <p class="gd-muted">
          Click a node to see where it came from, the pass that made it and your source line.
        </p>
      </aside>
    );
  }
  const props = { store, selection, node, graph };
  const code = graph.codes?.[node.code ?? -1];
  const isRunning = !!runOn(store, selection.side)?.position;
  return (
    <aside class="gd-inspector" aria-label="Inspector">
      <h3>
        <b title={node.op}>{node.op}</b>
        <span title={node.name}>{node.name}</span>
        <IconButton
          icon="close"
          label="Clear the selection"
          hint="Esc"
          onClick={() => store.select(null)}
        />
      </h3>
      <div class={isRunning ? "gd-scroll running" : "gd-scroll"}>
        <div class="gd-story">
          {(node.scope || node.domain) && (
            <p class="gd-muted">
              {breakable([node.scope, node.domain].filter(Boolean).join(" · "))}
            </p>
          )}
          <StoppedPatterns store={store} selection={selection} />
          <Lineage store={store} selection={selection} />
          <Training store={store} selection={selection} />
          <Precision store={store} selection={selection} node={node} />
          <SourceLines frames={graph.sources[node.source ?? -1] ?? []} />
          <Device {...props} />
          {code && <KernelPreview store={store} code={code} />}
          {!isRunning && <Actions {...props} />}
        </div>
        <Values {...props} />
      </div>
    </aside>
  );
}
