import { useSignal } from "@preact/signals";
import { useCallback, useEffect, useMemo } from "preact/hooks";
import { Canvas } from "../controls/Canvas";
import { Choice } from "../controls/Choice";
import { Live } from "../controls/Live";
import { SideChoice } from "../controls/SideChoice";
import { bytes, count, counted } from "../format";
import type { Tree } from "../graph/tree";
import type { Point, Size } from "../panes/camera";
import type { BufferDoc, MemoryDoc } from "../protocol";
import { Footprint } from "../recompute/Footprint";
import { Iteration } from "../recompute/Iteration";
import type { Props } from "../store";
import { barAt, barsOf, byHue, paintBars, paintCurve, type View } from "./charts";
import { LiveBuffers } from "./LiveBuffers";
import { Plans } from "./Plans";

interface Looks {
  view: View;
  colour: "cluster" | "scope";
}

function Timeline({
  store,
  memory,
  tree,
  view,
  colour,
}: Props & Looks & { memory: MemoryDoc; tree: Tree }) {
  const [side, isDark, run] = [store.side.value, store.isDark.value, store.run.value];
  const schedule = useMemo(() => tree.doc.nodes.filter((node) => node.step !== undefined), [tree]);
  const bars = useMemo(() => barsOf(memory, view), [memory, view]);
  const picked = useSignal<{ of: Tree; cluster: number } | null>(null);
  const cluster = picked.value?.of === tree ? picked.value.cluster : null;
  const selected =
    store.selection.value?.side === side ? store.nodeOf(store.selection.value) : undefined;
  const isRunning = run?.side === side && run.position > 0;
  // The list stays on a step that it was given, until the run or the selection moves on.
  const held = useSignal<{ step: number; place: unknown; of: Tree } | null>(null);
  const place = isRunning ? run.position : selected?.name;
  const followed = isRunning
    ? run.progress - (run.stack.length ? 0 : 1)
    : (selected?.step ?? memory.peak_step);
  const cursor = held.value?.of === tree && held.value.place === place ? held.value.step : followed;

  useEffect(() => {
    const members = memory.buffers.filter((buffer) => buffer.cluster === cluster);
    store.lit.value = { side, names: members.map((buffer) => schedule[buffer.start]?.name ?? "") };
  }, [store, side, memory, schedule, cluster]);

  const curve = useCallback(
    (context: CanvasRenderingContext2D, size: Size) => paintCurve(context, size, memory, isDark),
    [memory, isDark],
  );
  const groups = useMemo(() => {
    const scopes = new Map<string, number>();
    return byHue(bars, (buffer) => {
      // The scope up to its first index, such as `encoder.layer.3`.
      const scope = schedule[buffer.start]?.scope?.match(/^\D*\d*/)?.[0] ?? "";
      if (!scopes.has(scope)) scopes.set(scope, scopes.size);
      return colour === "scope" ? (scopes.get(scope) ?? 0) : buffer.cluster;
    });
  }, [bars, schedule, colour]);
  const blocks = useCallback(
    (context: CanvasRenderingContext2D, size: Size) => paintBars(context, size, groups, cluster),
    [groups, cluster],
  );

  function moveTo(step: number) {
    const name = schedule[step]?.name;
    held.value = null;
    if (name && isRunning)
      store.ask("move", { graph: store.graphOn(side), how: "goto", node: name });
    else if (name) store.select({ side, name });
  }

  function choose(buffer: BufferDoc | undefined) {
    picked.value = buffer ? { of: tree, cluster: buffer.cluster } : null;
    const name = buffer && schedule[buffer.start]?.name;
    if (name) store.select({ side, name });
  }

  const stepAt = ({ x }: Point) => Math.floor(x * schedule.length);
  return (
    <>
      <figure class="gd-wide">
        <figcaption>
          <i class="gd-key area" /> predicted
          {memory.measured.reuse_off && (
            <>
              <i class="gd-key line" /> measured
            </>
          )}
          {cluster !== null &&
            ` · cluster ${cluster}: ${counted(store.lit.value?.names.length ?? 0, "buffer")}`}
          {memory.unknown.length > 0 &&
            ` · lower bound: ${counted(memory.unknown.length, "size")} unknown`}
        </figcaption>
        <div class="gd-timeline">
          <div class="gd-plot short">
            <Canvas
              label="Live bytes over time"
              paint={curve}
              onPick={(at) => moveTo(stepAt(at))}
              describe={(at) =>
                `step ${stepAt(at) + 1}: ${bytes(memory.live_bytes[stepAt(at)] ?? 0)}`
              }
            />
          </div>
          <div class="gd-plot">
            <Canvas
              label={view === "arena" ? "Arena offsets over time" : "Buffers over time"}
              paint={blocks}
              onPick={(at) => choose(barAt(bars, at)?.buffer)}
              describe={(at) => {
                const buffer = barAt(bars, at)?.buffer;
                return buffer
                  ? `${buffer.name}: ${bytes(buffer.nbytes)} = ${buffer.formula}\ncluster ${buffer.cluster}, offset ${count(buffer.offset)}`
                  : "";
              }}
            />
          </div>
          <div class="gd-cursor" style={{ left: `${((cursor + 0.5) / schedule.length) * 100}%` }} />
        </div>
      </figure>
      <LiveBuffers
        memory={memory}
        tree={tree}
        schedule={schedule}
        step={cursor}
        onPeak={() => {
          held.value = { step: memory.peak_step, place, of: tree };
        }}
        onChoose={(buffer) => {
          choose(buffer);
          const name = schedule[buffer.start]?.name;
          held.value = { step: cursor, place: isRunning ? place : name, of: tree };
        }}
      />
    </>
  );
}

export function MemoryPanel({ store }: Props) {
  const looks = useSignal<Looks>({ view: "buffers", colour: "cluster" });
  const showsIteration = useSignal(false);
  const [side, plan] = [store.side.value, store.docs.recompute.value];
  const plans = store.bySide(store.docs.memory.value);
  const [memory, tree, status] = [plans[side], store.trees[side].value, store.docs.status.value];
  const isMissing =
    !!status &&
    !status.busy &&
    !status.closed &&
    store.needs.value !== "kernel" &&
    !(plans.left && (plans.right || status.error));
  useEffect(() => {
    if (isMissing) store.ask("analyze", { name: "memory" });
  }, [store, isMissing]);
  const set = (change: Partial<Looks>) => {
    looks.value = { ...looks.value, ...change };
  };
  const span = plan && (
    <Choice
      label="Span"
      options={["one step", "whole iteration"]}
      value={showsIteration.value ? "whole iteration" : "one step"}
      onChoose={(chosen) => {
        showsIteration.value = chosen === "whole iteration";
      }}
    />
  );
  if (plan && showsIteration.value)
    return (
      <div class="gd-memory">
        <div class="gd-row">{span}</div>
        <Iteration store={store} plan={plan} />
        <Footprint store={store} plan={plan} />
      </div>
    );
  return (
    <div class="gd-memory">
      <div class="gd-row">
        {span}
        <SideChoice store={store} label="Graph" />
        <Choice
          label="View"
          options={["buffers", "arena"]}
          value={looks.value.view}
          onChoose={(view) => set({ view })}
        />
        <Choice
          label="Colour"
          options={["cluster", "scope"]}
          value={looks.value.colour}
          text={(by) => `by ${by}`}
          onChoose={(colour) => set({ colour })}
        />
      </div>
      <div class="gd-columns">
        {memory && tree ? (
          <Timeline store={store} memory={memory} tree={tree} {...looks.value} />
        ) : (
          <p class="gd-wide gd-muted">
            {store.isBusy.value ? (
              "Working out what is alive …"
            ) : (
              <Live store={store} withoutModel>
                <button type="button" onClick={() => store.ask("analyze", { name: "memory" })}>
                  Plan memory
                </button>
              </Live>
            )}
          </p>
        )}
        <Plans store={store} />
      </div>
    </div>
  );
}
