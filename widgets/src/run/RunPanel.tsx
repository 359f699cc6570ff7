import { useSignal } from "@preact/signals";
import { IconButton } from "../controls/IconButton";
import { Live } from "../controls/Live";
import { SideChoice } from "../controls/SideChoice";
import { entry, otherSide, type Side } from "../documents";
import { count } from "../format";
import type { MoveArguments } from "../protocol";
import type { Props, Store } from "../store";
import { runOn } from "./runs";

/** On a closed list, an arrow or a letter would choose an entry unseen. It opens the list instead. */
function openOnKey(event: KeyboardEvent & { currentTarget: HTMLSelectElement }) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (!/^(Arrow.+|Page.+|Home|End|\S)$/.test(event.key)) return;
  event.preventDefault();
  try {
    event.currentTarget.showPicker();
  } catch {
    // A frame of another origin may not. Space still opens the list there.
  }
}

function AddBreakpoint({ store }: Props) {
  const side = store.side.value;
  const node =
    store.selection.value?.side === side ? store.nodeOf(store.selection.value) : undefined;
  const offers: [string, object][] = [["the first NaN or Inf", { nonfinite: true }]];
  if (node) offers.push([`node ${node.name}`, { node: node.name }]);
  if (node?.scope) offers.push([`scope ${node.scope}`, { scope: node.scope }]);
  const ops = [...new Set(store.docs[side].value?.nodes.map(({ op }) => op))].sort();
  offers.push(...ops.map((op): [string, object] => [`every ${op}`, { op }]));
  return (
    <select
      aria-label="Add a breakpoint"
      class="gd-break"
      onKeyDown={openOnKey}
      onChange={({ currentTarget }) => {
        store.ask("breakpoint", {
          graph: store.graphOn(side),
          ...offers[currentTarget.selectedIndex - 1]?.[1],
        });
        currentTarget.selectedIndex = 0;
      }}
    >
      <option>Break on …</option>
      {offers.map(([text]) => (
        <option key={text}>{text}</option>
      ))}
    </select>
  );
}

const breakpointsOn = (store: Store, side: Side) =>
  entry(store.docs.breakpoints.value, store.graphOn(side)) ?? [];

function Breakpoints({ store }: Props) {
  const side = store.side.value;
  return (
    <div class="gd-chips">
      {breakpointsOn(store, side).map(({ text, isAbsent }) => (
        <button
          key={text}
          type="button"
          class="gd-chip"
          aria-label={`Remove the breakpoint on ${text}`}
          onClick={() => store.ask("breakpoint", { graph: store.graphOn(side), remove: text })}
        >
          {text} {isAbsent && "(not in this graph) "}✕
        </button>
      ))}
    </div>
  );
}

export function RunPanel({ store }: Props) {
  const side = store.side.value;
  const latest = store.run.value;
  const run = runOn(store, side);
  const other = runOn(store, otherSide(side));
  const here = breakpointsOn(store, side).map(({ text }) => text);
  const elsewhere = other?.breakpoints.filter((text) => !here.includes(text)) ?? [];
  const graph = store.docs[side].value;
  const dragged = useSignal<number | null>(null);
  const move = (how: MoveArguments["how"], node?: string) =>
    store.ask("move", { graph: store.graphOn(side), how, node });
  const progress = dragged.value ?? run?.progress ?? 0;
  const [atStart, atEnd] = [!run?.position, !graph || !!run?.done];

  async function seek(to: number) {
    await move("goto", graph?.nodes.find((node) => node.step === to - 1)?.name);
    dragged.value = null;
  }

  const where = run?.stack.map(
    ({ node, body, iteration }) =>
      `${node} › ${iteration === null ? body : `iteration ${iteration}`}`,
  );
  return (
    <div class="gd-run">
      <div class="gd-row">
        <SideChoice store={store} label="Graph to run" />
        <Live store={store} capability="step">
          <div class="gd-transport">
            <IconButton
              icon="start"
              label="Restart"
              hint={run?.replaced.length ? "forgets the replaced values" : undefined}
              disabled={!run}
              onClick={() => move("restart")}
            />
            <IconButton
              icon="back"
              label="Step back"
              hint=","
              disabled={atStart}
              onClick={() => move("back")}
            />
            <IconButton
              icon="step"
              label="Step"
              hint="."
              disabled={atEnd}
              onClick={() => move("step")}
            />
            <IconButton
              icon="over"
              label="Step over the scope"
              disabled={atEnd}
              onClick={() => move("step_over")}
            />
            <IconButton
              icon="into"
              label="Step into a body"
              disabled={atEnd}
              onClick={() => move("step_into")}
            />
            <IconButton
              icon="out"
              label="Step out"
              disabled={atStart || atEnd}
              onClick={() => move("step_out")}
            />
            <IconButton
              icon="resume"
              label="Resume"
              disabled={atEnd}
              onClick={() => move("resume")}
            />
          </div>
          <input
            type="range"
            aria-label="Position"
            min={0}
            max={graph?.count ?? 0}
            value={progress}
            onInput={(event) => {
              dragged.value = Number(event.currentTarget.value);
            }}
            onChange={(event) => seek(Number(event.currentTarget.value))}
          />
          <output class="gd-position">
            step {count(progress)} of {count(graph?.count ?? 0)}
          </output>
          <AddBreakpoint store={store} />
        </Live>
      </div>
      <Breakpoints store={store} />
      {where && where.length > 0 && <p>Inside {where.join(" › ")}</p>}
      {run?.reason && `${run.reason}.` !== run.finding && (
        <p class="gd-banner warning">
          Stopped at {run.node}: {run.reason}.
        </p>
      )}
      {run?.finding && (
        <p class={run.finding.startsWith("No ") ? "gd-muted" : "gd-banner warning"}>
          {run.finding}
        </p>
      )}
      {run?.warnings.map((text) => (
        <p key={text} class="gd-banner warning">
          {text}
        </p>
      ))}
      {elsewhere.length > 0 && (
        <p class="gd-muted">
          The {store.sideName(otherSide(side)).toLowerCase()} graph breaks on {elsewhere.join(", ")}
          .
        </p>
      )}
      {run?.error && (
        <p class="gd-banner" role="alert">
          {run.error}
        </p>
      )}
      {latest && !latest.graph && (latest.position > 0 || latest.replaced.length > 0) && (
        <p class={latest.replaced.length ? "gd-banner warning" : "gd-muted"}>
          The last run belongs to an earlier setting. A step starts a new one
          {latest.replaced.length > 0 && `, without the replaced ${latest.replaced.join(", ")}`}.
        </p>
      )}
    </div>
  );
}
