import { useSignal } from "@preact/signals";
import { bytes, count, counted } from "../format";
import type { Tree } from "../graph/tree";
import type { BufferDoc, MemoryDoc, NodeDoc } from "../protocol";
import { hueOf } from "./charts";

const PAGE = 200;

interface LiveBuffersProps {
  memory: MemoryDoc;
  tree: Tree;
  schedule: NodeDoc[];
  step: number;
  onChoose(buffer: BufferDoc): void;
  onPeak(): void;
}

/** What is alive at one step, largest first. */
export function LiveBuffers({ memory, tree, schedule, step, onChoose, onPeak }: LiveBuffersProps) {
  const most = useSignal(PAGE);
  const live = memory.buffers
    .filter(({ start, end }) => start <= step && step < end)
    .sort((a, b) => b.nbytes - a.nbytes);
  const rest = live.slice(most.value);
  const isPeak = step === memory.peak_step;
  return (
    <figure class="gd-alive">
      <figcaption>
        <span>
          Live at step {count(step + 1)}
          {isPeak && " (the peak)"}: {bytes(memory.live_bytes[step] ?? 0)} in{" "}
          {counted(live.length, "buffer")}
        </span>{" "}
        {!isPeak && (
          <button type="button" class="gd-link" onClick={onPeak}>
            Back to the peak
          </button>
        )}
      </figcaption>
      <div class="gd-list">
        {live.slice(0, most.value).map((buffer) => {
          const maker = schedule[buffer.start];
          const frame = tree.doc.sources[maker?.source ?? -1]?.[0];
          const isNamed = (part = "") => buffer.name.replaceAll("/", ".").includes(part);
          const about = [maker?.op, maker?.scope].filter((part) => !isNamed(part));
          if (frame) about.push(`${frame.short}:${frame.line}`);
          return (
            <button
              key={buffer.name}
              type="button"
              title={`${buffer.formula}\n${frame?.code ?? ""}`}
              onClick={() => onChoose(buffer)}
            >
              <i class="gd-key" style={{ background: `hsl(${hueOf(buffer.cluster)} 58% 56%)` }} />
              <span>{buffer.name}</span>
              <code>{bytes(buffer.nbytes)}</code>
              <small>{about.join(" · ")}</small>
            </button>
          );
        })}
        {rest.length > 0 && (
          <button
            type="button"
            onClick={() => {
              most.value += PAGE;
            }}
          >
            <span>Show more: {count(rest.length)} are not listed</span>
            <code>{bytes(rest.reduce((sum, { nbytes }) => sum + nbytes, 0))}</code>
          </button>
        )}
      </div>
    </figure>
  );
}
