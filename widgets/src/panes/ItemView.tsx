import type { NodeState } from "../documents";
import { clip, count, counted } from "../format";
import { familyOf } from "../graph/ops";
import { LONGEST_LABEL, LONGEST_NOTE, type Placed } from "../layout/scene";
import type { Pin } from "../tune/blocking";
import type { Mark, Tally } from "./marks";

export const SIGNS: Record<NodeState, string> = { added: "+", changed: "~", removed: "−" };
const STATES = Object.keys(SIGNS) as NodeState[];

interface ItemProps {
  placed: Placed;
  state?: NodeState;
  tally?: Tally;
  mark?: Mark;
  pin?: Pin;
  /** `selected`, `related`, `cursor`, `failed`, `ahead`, `focused` */
  roles: string;
}

const Chevron = ({ x, y, open }: { x: number; y: number; open: boolean }) => (
  <path
    class="gd-chevron"
    d={open ? `M${x - 4},${y - 2}l4,4l4,-4` : `M${x - 2},${y - 4}l4,4l-4,4`}
  />
);

/** The backdrop of an open box. It lies under the edges, and its heading over them. */
export const Backdrop = ({ placed }: { placed: Placed }) => (
  <rect
    class={`gd-backdrop ${placed.item.box?.kind ?? "owner"}`}
    x={placed.x}
    y={placed.y}
    width={placed.width}
    height={placed.height}
    rx={12}
  />
);

function Heading({ placed: { item, width } }: ItemProps) {
  const label =
    clip(item.label, LONGEST_LABEL) + (item.box?.repeats ? `  ×${item.box.repeats}` : "");
  return (
    <>
      <rect class="gd-handle" width={width} height={30} rx={12} />
      <g data-toggle="">
        <rect class="gd-tab" x={5} y={5} width={7 * label.length + 32} height={21} rx={7} />
        <Chevron x={17} y={15.5} open />
      </g>
      <text class="gd-heading" x={28} y={20}>
        {label}
      </text>
    </>
  );
}

function ClosedBox({ placed: { item, width, height }, tally }: ItemProps) {
  const repeats = item.box?.repeats;
  return (
    <>
      {repeats
        ? [8, 4].map((by) => (
            <rect key={-by} class="gd-pile" x={by} y={-by} width={width} height={height} rx={10} />
          ))
        : null}
      <rect class="gd-card" width={width} height={height} rx={10} />
      <Chevron x={16} y={17} open={false} />
      <text class="gd-label" x={28} y={21.5}>
        {clip(item.label, LONGEST_LABEL)}
      </text>
      {repeats ? (
        <text class="gd-repeats" x={width - 12} y={21.5}>
          ×{repeats}
        </text>
      ) : null}
      <text class="gd-detail" x={28} y={38}>
        {counted(item.size, "node")}
        {STATES.filter((state) => tally?.[state]).map((state) => (
          <tspan key={state} class={`gd-${state}`} dx={7}>
            {SIGNS[state] + count(tally?.[state] ?? 0)}
          </tspan>
        ))}
      </text>
    </>
  );
}

function NodeCard({ placed: { item, width, height }, state }: ItemProps) {
  return (
    <>
      <rect class="gd-card" width={width} height={height} rx={7} />
      <text class="gd-label" x={13} y={19.5}>
        {clip(item.label, LONGEST_LABEL)}
        {item.note && (
          <tspan class="gd-note" dx={7}>
            {clip(item.note, LONGEST_NOTE)}
          </tspan>
        )}
      </text>
      <text class="gd-held" x={13} y={35}>
        {item.detail}
      </text>
      {item.children.length > 0 && (
        <g data-toggle="">
          <rect class="gd-handle" x={width - 28} width={28} height={30} rx={7} />
          <Chevron x={width - 15} y={15} open={false} />
        </g>
      )}
      {state && (
        <g class={`gd-sign gd-${state}`} transform={`translate(${width - 2},2)`}>
          <circle r={7} />
          <text y={4}>{SIGNS[state]}</text>
        </g>
      )}
    </>
  );
}

const Pill = ({ placed: { item, width, height } }: ItemProps) => (
  <>
    <rect class="gd-card" width={width} height={height} rx={13} />
    <text class="gd-end" x={width / 2} y={17}>
      {clip(item.label, LONGEST_LABEL)}
    </text>
  </>
);

const Tag = ({ x, y, text, tone }: { x: number; y: number; text: string; tone: string }) => (
  <g class={`gd-tag ${tone}`} transform={`translate(${x},${y})`}>
    <rect y={-8} width={6.3 * text.length + 10} height={15} rx={5} />
    <text x={5} y={3}>
      {text}
    </text>
  </g>
);

const PIN_TEXTS = { on: "float32", some: "part float32", off: "keep float32" };

/** It ends at `x`. A click on it keeps the item in float32, or no longer. */
const PinTag = ({ pin, x, y }: { pin: Pin; x: number; y: number }) => (
  <g class={`gd-pin ${pin}`} data-pin="">
    <Tag x={x - 6.1 * PIN_TEXTS[pin].length} y={y} text={PIN_TEXTS[pin]} tone="" />
  </g>
);

export function ItemView(props: ItemProps) {
  const { placed, state, tally, mark, pin, roles } = props;
  const { item, open, width, height } = placed;
  const Shape = open ? Heading : item.box ? ClosedBox : item.node ? NodeCard : Pill;
  const isPart = item.box?.kind === "partition" || item.box?.kind === "fallback";
  const family = item.node ? familyOf(item.node.op) : isPart ? item.box?.kind : "";
  const marked = mark && !open && mark.tone !== "plain" ? `marked ${mark.tone}` : "";
  return (
    <g
      class={`gd-item ${item.kind} ${item.box?.kind === "block" ? "automatic" : ""} ${family} ${state ?? ""} ${marked} ${roles}`}
      style={mark && { "--gd-strength": `${Math.round(mark.strength * 62)}%` }}
      transform={`translate(${placed.x},${placed.y})`}
      data-key={item.key}
      data-node={item.node?.name}
      data-scope={item.box?.id}
      role="button"
      tabIndex={-1}
      aria-expanded={item.children.length ? open : undefined}
    >
      <title>
        {item.node
          ? `${item.node.op} ${item.node.name}${state ? ` (${state})` : ""}`
          : item.box?.kind === "block"
            ? `${item.label}: grouped to fit, and no scope of the model`
            : (item.box?.id ?? item.label)}
      </title>
      {/selected|related|cursor|failed|focused/.test(roles) && (
        <rect
          class="gd-ring"
          x={-4}
          y={-4}
          width={width + 8}
          height={height + 8}
          rx={item.box || open ? 14 : 11}
        />
      )}
      <Shape {...props} />
      {roles.includes("cursor") && <path class="gd-pointer" d="M-19,8l10,7l-10,7z" />}
      {mark && (!open || mark.tone === "plain") && (
        <Tag x={6} y={-5} text={mark.text} tone={mark.tone} />
      )}
      {pin && <PinTag pin={pin} x={width - 14} y={open ? 15.5 : height - 1} />}
      {tally?.offDevice && !open ? (
        <Tag
          x={6}
          y={height + 4}
          text={item.node ? "on CPU" : `${tally.offDevice} on CPU`}
          tone="host"
        />
      ) : null}
    </g>
  );
}
