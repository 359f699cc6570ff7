/** What the kernel sends. `gdebug/ui/` writes the same shapes; blank fields are left out. */

export type Side = "exported" | "optimized";
export const SIDES: readonly Side[] = ["exported", "optimized"];
export const otherSide = (side: Side): Side => (side === "exported" ? "optimized" : "exported");
export type BySide<T> = Partial<Record<Side, T>>;
export type NodeState = "added" | "changed" | "removed";
/** NaN and Inf travel as text. */
export type Figure = number | string | null;

export interface ValueDoc {
  name: string;
  kind: "input" | "weight" | "constant" | "activation" | "output";
  shape: (number | string)[] | null;
  dtype?: string;
  bytes?: number;
  literal?: string;
  aliasOf?: string;
  layout?: string;
  strides?: number[];
  shapeFrom?: string;
  /** The backward pass's view of a forward value. No edge leads to it. */
  saved?: boolean;
}

export interface NodeDoc {
  name: string;
  op: string;
  inputs: number[];
  outputs: number[];
  domain?: string;
  box?: number;
  /** Its place in the schedule; a node inside a body has none. */
  step?: number;
  scope?: string;
  source?: number;
  attributes?: Record<string, string>;
  origins?: string[];
  constant?: boolean;
}

export interface BoxDoc {
  id: string;
  label: string;
  kind: "scope" | "block" | "repeat" | "body";
  repeats?: number;
  parent?: number;
  /** Of a body: its node, and its own inputs and outputs. */
  owner?: number;
  inputs?: number[];
  outputs?: number[];
}

export interface Frame {
  file: string;
  short: string;
  line: number;
  code: string;
}

/** By node name. */
export interface TrainingDoc {
  /** The bytes of its results that wait for the backward pass. */
  kept: Record<string, number>;
  /** Why no gradient flows back through it. */
  stops: Record<string, string>;
  /** The parameters that it reads and that get no gradient. */
  frozen: Record<string, string>;
  /** The forward node that it differentiates. */
  differentiates: Record<string, string>;
  /** The forward node that it repeats. */
  repeats: Record<string, string>;
}

export interface GraphDoc {
  count: number;
  nodes: NodeDoc[];
  values: ValueDoc[];
  boxes: BoxDoc[];
  sources: Frame[][];
  inputs: number[];
  outputs: number[];
  exportedStates?: Record<string, NodeState>;
  optimizedStates?: Record<string, NodeState>;
  offDevice?: Record<string, string>;
  training?: TrainingDoc;
}

export interface PassDoc {
  name: string;
  stage: string;
  description: string;
  inside: string | null;
  required: boolean;
  enabled: boolean;
  /** On a saved page: the setting that its switch leads to is not stored. */
  needsKernel?: boolean;
}

export type Setting = "target" | "device" | "precision" | "level" | "order";

/** Set only for onnxruntime-training. */
export interface BuilderSettings {
  cast_strategy?: string;
  cast_level?: number;
  layer_norm_fp32?: boolean;
  shapes?: string;
  allow?: string[];
}

export interface StateDoc {
  title: string;
  isPair: boolean;
  settings: Record<Setting, string | null> & {
    dims: Record<string, number>;
    train: boolean;
  } & BuilderSettings;
  choices: Partial<Record<Setting | keyof BuilderSettings, string[]>>;
  notices: string[];
  passes: PassDoc[];
  busy: boolean;
  error?: string;
  stopped?: boolean;
  closed?: boolean;
  /** What a saved page, or a session from a file, lacks. */
  needs?: "kernel" | "model" | null;
}

export interface AttributionDoc {
  /** By fired pass; null while its effect is being worked out. */
  effects: Record<string, { nodes: number; text: string } | null>;
  makers: Record<string, string>;
  removers: Record<string, string>;
  done: boolean;
  error?: string;
}

export interface Selection {
  side: Side;
  name: string;
}

export interface RunDoc {
  /** Null if the run belongs to an earlier setting. */
  side: Side | null;
  position: number;
  progress: number;
  nodes: number;
  done: boolean;
  node: string | null;
  next_node: string | null;
  stack: { node: string; body: string; iteration: number | null }[];
  breakpoints: string[];
  reason: string | null;
  error: string | null;
  edits: number;
}

export interface SummaryDoc {
  dtype: string;
  shape: number[] | null;
  device: string;
  size: number;
  min: Figure;
  max: Figure;
  mean: Figure;
  std: Figure;
  nan: number;
  inf: number;
  zeros: number;
  histogram: number[];
  first: string[];
  items: SummaryDoc[];
}

export interface WindowDoc {
  shape: number[];
  axes: number[];
  start: number[];
  cells: Figure[][];
}

export interface ComparedDoc {
  name: string;
  node: string | null;
  status: "agrees" | "wrong" | "no effect" | "aligned" | "not comparable";
  verdict: string;
  expected: string;
  actual: string;
  absolute: Figure;
  relative: Figure;
  cosine: Figure;
  added: number;
}

export interface CompareDoc {
  ok: boolean;
  first_bad: string | null;
  headline: string;
  export: { ok: boolean; text: string } | null;
  rows: ComparedDoc[];
  layers: { name: string; added: number }[];
}

export interface BlameDoc {
  symptom: string;
  headline: string;
  detail: string;
  passes: string[];
  enablers: string[];
  value: string | null;
  node: string | null;
  source: { file: string; line: number; code: string } | null;
  workaround: string;
  reproducible: boolean;
}

export interface BufferDoc {
  name: string;
  start: number;
  end: number;
  nbytes: number;
  cluster: number;
  offset: number;
  formula: string;
}

export interface MemoryDoc {
  peak_bytes: number;
  peak_step: number;
  total_bytes: number;
  cluster_bytes: number;
  arena_bytes: number;
  weight_bytes: number;
  live_bytes: number[];
  buffers: BufferDoc[];
  unknown: string[];
  measured: Partial<
    Record<"reuse_on" | "reuse_off", { peak_bytes: number; curve: (number | null)[] }>
  >;
}

export interface TimingDoc {
  name: string;
  seconds: number;
  spread: number;
  share: number;
  count: number;
}

export interface ProfileDoc {
  nodes: TimingDoc[];
  ops: TimingDoc[];
  scopes: TimingDoc[];
  total: TimingDoc;
  setup_seconds: number;
  first_run_seconds: number;
  allocation_seconds: number | null;
}

export interface OptionDoc {
  id: string;
  strategy: number;
  count: number;
  chosen: number;
  saved_bytes: number;
  /** What the runtime's own memory optimizer says that it saves. */
  stated_bytes: number | null;
  /** Here if it is the runtime's own. Ours takes another look at the model, and comes later. */
  formula?: string;
  flops: number;
  /** Null until a runtime's options have been run. */
  peak_change: number | null;
  occurrences: {
    name: string;
    node: string | null;
    scope: string;
    saved_bytes: number;
    flops: number;
    enabled: boolean;
  }[];
}

export interface CurveDoc {
  held: number[];
  nodes: string[];
  backward_from: number;
}

export interface RecomputeDoc {
  options: OptionDoc[];
  level: number;
  levels: number[];
  canPick: boolean;
  config: string;
  isPlanned: boolean;
  peak_bytes: number;
  unplanned_peak_bytes: number;
  extra_flops: number;
  step_flops: number;
  footprint: { weight_bytes: number; input_bytes: number; gradient_bytes: number };
  /** The gradients that exist by the time of the peak. */
  gradientsAtPeak: number;
  /** By optimizer: the tensors that it keeps for each trained parameter. */
  states: Record<string, number>;
  curve: CurveDoc;
  ghost: CurveDoc;
  /** What takes the plan out of the notebook, by title. */
  code: Record<string, string>;
}

export interface PriceDoc {
  peak_bytes: number;
  extra_flops: number;
}

export interface FrontierDoc {
  points: PriceDoc[];
  checkpointing: PriceDoc | null;
  /** By option id. */
  formulas: Record<string, string>;
}

export interface Documents {
  exported: GraphDoc;
  optimized: GraphDoc;
  state: StateDoc;
  attribution: AttributionDoc;
  activity: string;
  selection: Selection;
  run: RunDoc;
  compare: BySide<CompareDoc>;
  blame: BySide<BlameDoc>;
  memory: BySide<MemoryDoc>;
  profile: BySide<ProfileDoc>;
  recompute: RecomputeDoc;
  frontier: BySide<FrontierDoc>;
}

/** An entry of a record whose keys come from a model, where "constructor" is a name like any other. */
export function entry<T>(record: Record<string, T> | undefined, key: string): T | undefined {
  return record && Object.hasOwn(record, key) ? record[key] : undefined;
}
