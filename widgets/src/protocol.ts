// Generated from gdebug/ui/protocol/ and gdebug/ui/commands/ by `make protocol`.

export const DOCUMENT_NAMES = [
  "left",
  "right",
  "diff",
  "state",
  "status",
  "generation",
  "attribution",
  "activity",
  "variables",
  "selection",
  "run",
  "breakpoints",
  "recompute",
  "partitions",
  "compare",
  "blame",
  "check",
  "faster",
  "tune",
  "memory",
  "profile",
  "frontier",
] as const;

export interface AdoptArguments {
  plan: number;
}

export interface AnalyzeArguments {
  name: string;
}

export interface ArchiveArguments {
  inputs: boolean;
}

export interface AttributionDoc {
  done: boolean;
  effects: {
    [k: string]: EffectDoc | null;
  };
  error?: string;
  makers: {
    [k: string]: string;
  };
  nearMisses: {
    [k: string]: NearMissDoc[];
  };
  removers: {
    [k: string]: string;
  };
  rewrites: RewriteDoc[];
}

export interface BlameDoc {
  basis: string;
  detail: string;
  enablers: string[];
  finding: string;
  headline: string;
  node: string | null;
  node_graph: string;
  passes: string[];
  reproducible: boolean;
  skipped: string[];
  source: SourceDoc | null;
  symptom: string;
  value: string | null;
  warnings: string[];
  workaround: string;
}

export interface BlockArguments {
  entries: string[];
  on: boolean;
}

export interface BoxDoc {
  id: string;
  inputs?: number[];
  kind: "block" | "body" | "fallback" | "partition" | "repeat" | "scope";
  label: string;
  outputs?: number[];
  owner?: number;
  parent?: number;
  repeats?: number;
}

export interface BreakDoc {
  hints: string[];
  node: string | null;
  reason: string;
  skipsFrame: boolean;
  source: FrameDoc | null;
}

export interface BreakpointArguments {
  graph: string;
  remove?: string | null;
  node?: string | null;
  op?: string | null;
  scope?: string | null;
  nonfinite?: boolean;
}

export interface BreakpointDoc {
  isAbsent: boolean;
  text: string;
}

export interface BufferDoc {
  cluster: number;
  end: number;
  formula: string;
  name: string;
  nbytes: number;
  offset: number;
  start: number;
}

export interface CancelArguments {}

export interface CheckArguments {
  samples: string;
  sweep: string;
  steps: string;
  metric: string;
  limit: string;
}

export interface CheckDoc {
  count: number;
  headline: string;
  isSure: boolean;
  limit: number | string | null;
  median: number | string | null;
  metric: string;
  notes: string[];
  ok: boolean;
  rows: CheckRowDoc[];
  skipped: string[];
  spread: SpreadBarDoc[];
}

export interface CheckRowDoc {
  cause: string;
  checked: boolean;
  error: number | string | null;
  hasInputs: boolean;
  index: number;
  name: string;
  notes: string[];
  ok: boolean;
}

export interface CodeArguments {}

export interface CompareDoc {
  basis: string;
  finding: string;
  first_bad: string | null;
  headline: string;
  layers: LayerDoc[];
  ok: boolean;
  rows: ComparedDoc[];
  skipped: string[];
  warnings: string[];
}

export interface ComparedDoc {
  absolute: number | string | null;
  actual: string;
  added: number | string | null;
  cosine: number | string | null;
  expected: string;
  name: string;
  node: string | null;
  relative: number | string | null;
  status: "agrees" | "aligned" | "no effect" | "not comparable" | "wrong";
  verdict: string;
}

export interface ConfigureArguments {
  settings: {
    [k: string]:
      | string
      | boolean
      | {
          [k: string]: number;
        };
  };
}

export interface ControlDoc {
  choices: string[];
  group: string;
  help: string;
  kind: "choice" | "flag" | "names" | "samples";
  label: string;
  name: string;
  placeholder: string;
  value: string | boolean;
}

export interface CurveDoc {
  backward_from: number;
  held: number[];
  nodes: string[];
}

export interface DiffDoc {
  left: {
    [k: string]: "added" | "changed" | "removed";
  };
  right: {
    [k: string]: "added" | "changed" | "removed";
  };
}

export interface Documents {
  activity?: string | null;
  attribution?: AttributionDoc | null;
  blame?: {
    [k: string]: BlameDoc;
  } | null;
  breakpoints?: {
    [k: string]: BreakpointDoc[];
  } | null;
  check?: {
    [k: string]: CheckDoc;
  } | null;
  compare?: {
    [k: string]: CompareDoc;
  } | null;
  diff?: DiffDoc | null;
  faster?: {
    [k: string]: FasterDoc;
  } | null;
  frontier?: {
    [k: string]: FrontierDoc;
  } | null;
  generation?: number | null;
  left?: GraphDoc | null;
  memory?: {
    [k: string]: MemoryDoc;
  } | null;
  partitions?: PartitionsDoc | null;
  profile?: {
    [k: string]: ProfileDoc;
  } | null;
  recompute?: RecomputeDoc | null;
  right?: GraphDoc | null;
  run?: RunDoc | null;
  selection?: SelectionDoc | null;
  state?: StateDoc | null;
  status?: StatusDoc | null;
  tune?: {
    [k: string]: TuneDoc;
  } | null;
  variables?: VariablesDoc | null;
}

export interface Download {
  data: string;
  omissions: string[];
}

export interface EffectDoc {
  isBorrowed?: boolean;
  nodes: number;
  text: string;
}

export interface FasterArguments {
  samples: string;
  metric: string;
  limit: string;
}

export interface FasterDoc {
  code: string;
  headline: string;
  method: string;
  noise: number;
  notes: string[];
  trials: SwitchTrialDoc[];
}

export interface FollowArguments {
  row: number;
}

export interface FootprintDoc {
  accumulate: number;
  at_peak: {
    [k: string]: number;
  };
  context_bytes: number;
  margin_bytes: number;
  notes: string[];
  optimizer: string;
  peak_at: string;
  reserve_bytes: number;
  total_bytes: number;
}

export interface FrameDoc {
  code: string;
  file: string;
  line: number;
  short: string;
}

export interface FrontierDoc {
  checkpointing: PriceDoc | null;
  formulas: {
    [k: string]: string;
  };
  points: PriceDoc[];
}

export interface GraphDoc {
  boxes: BoxDoc[];
  codes?: string[];
  count: number;
  inputs: number[];
  name: string;
  nodes: NodeDoc[];
  offDevice?: {
    [k: string]: string;
  };
  outputs: number[];
  sources: FrameDoc[][];
  training?: TrainingDoc;
  types: TypeDoc[];
  values: ValueDoc[];
}

export interface GuardDoc {
  count: number;
  details: string[];
  kind: string;
  source: FrameDoc | null;
  text: string;
}

export interface InspectArguments {
  graph: string;
  value: string;
  window: WindowRequest;
  node?: string | null;
}

export interface InspectedDoc {
  is_misstated: boolean;
  standing: StandingDoc;
  summary: SummaryDoc;
  window: WindowDoc;
}

export interface IterationDoc {
  backward_from: number;
  nodes: string[];
  parts: {
    [k: string]: number[];
  };
}

export interface LargestArguments {
  axis: string;
  total: string;
}

export interface LayerDoc {
  added: number | string | null;
  effect: number | string | null;
  name: string;
}

export interface LayerEffectDoc {
  effect: number | string | null;
  name: string;
  nodes: string[];
  op: string;
}

export interface LoopArguments {
  optimizer?: string | null;
  accumulate?: number | null;
}

export interface LoweringDoc {
  blocked: string[];
  plan: number | null;
}

export interface MeasuredDoc {
  curve: (number | null)[];
  peak_bytes: number;
}

export interface MeasurementsDoc {
  reuse_off?: MeasuredDoc;
  reuse_on?: MeasuredDoc;
}

export interface MemoryDoc {
  arena_bytes: number;
  buffers: BufferDoc[];
  cluster_bytes: number;
  live_bytes: number[];
  measured: MeasurementsDoc;
  notes: string[];
  peak_bytes: number;
  peak_step: number;
  total_bytes: number;
  unknown: string[];
  unmeasured: {
    [k: string]: string;
  };
  weight_bytes: number;
}

export interface MoveArguments {
  graph: string;
  how: "back" | "goto" | "restart" | "resume" | "step" | "step_into" | "step_out" | "step_over";
  node?: string | null;
}

export interface NearMissDoc {
  isClose: boolean;
  matched: number;
  nodes: string[];
  reason: string;
}

export interface NodeDoc {
  attributes?: {
    [k: string]: string;
  };
  box?: number;
  code?: number;
  constant?: boolean;
  domain?: string;
  inputs: number[];
  name: string;
  op: string;
  origins?: string[];
  outputs: number[];
  scope?: string;
  source?: number;
  step?: number;
}

export interface OccurrenceDoc {
  enabled: boolean;
  flops: number;
  name: string;
  node: string | null;
  saved_bytes: number;
  scope: string;
}

export interface OptionDoc {
  chosen: number;
  count: number;
  flops: number;
  formula?: string;
  id: string;
  occurrences: OccurrenceDoc[];
  peak_change: number | null;
  saved_bytes: number;
  stated_bytes: number | null;
  strategy: number;
}

export interface OverflowDoc {
  largest: number;
  node: string | null;
  value: string;
}

export interface PageArguments {
  source: boolean;
}

export interface PageData {
  common: Documents;
  settings: StoredSetting[];
}

export interface PaneChoices {
  diffs: {
    [k: string]: {
      [k: string]: DiffDoc;
    };
  };
  graphs: GraphDoc[];
}

export interface PartitionDoc {
  isFallback: boolean;
  name: string;
  nodes: string[];
  provider: string;
  reason: string | null;
  seconds: number | null;
  steps: string[];
}

export interface PartitionsDoc {
  caveat: string;
  headline: string;
  note: string;
  parts: PartitionDoc[];
}

export interface PassDoc {
  description: string;
  enabled: boolean;
  inside: string | null;
  name: string;
  needsKernel?: boolean;
  noReason: string;
  required: boolean;
  stage: string;
}

export interface PlanArguments {
  how: "configure" | "disable" | "enable" | "fit" | "reset" | "take";
  id?: string;
  level?: number;
  budget?: string | null;
  total?: string | null;
  peak?: number;
}

export interface PrecisionPlanDoc {
  bytes: number;
  error: number | string | null;
  isChecked: boolean;
  isChosen: boolean;
  kept: number;
  seconds: number | null;
  settings: string;
}

export interface PriceDoc {
  extra_flops: number;
  peak_bytes: number;
}

export interface ProfileDoc {
  allocation_seconds: number | null;
  first_run_seconds: number;
  is_rough: boolean;
  nodes: TimingDoc[];
  notes: string[];
  ops: TimingDoc[];
  repeats: number | null;
  scopes: TimingDoc[];
  setup_seconds: number;
  total: TimingDoc;
  warmup: number | null;
}

export interface RecomputeDoc {
  baseline: CurveDoc;
  canPick: boolean;
  code: {
    [k: string]: string;
  };
  config: string;
  curve: CurveDoc;
  extra_flops: number;
  footprint: FootprintDoc;
  isPlanned: boolean;
  iteration: IterationDoc;
  level: number;
  levels: number[];
  optimizers: string[];
  options: OptionDoc[];
  peak_bytes: number;
  sizes: {
    [k: string]: number;
  };
  step_flops: number;
  unplanned_peak_bytes: number;
}

export interface ReplaceArguments {
  graph: string;
  value: string;
  text: string;
}

export interface ReplacementDoc {
  after: string[];
  before: string[];
}

export interface Reply {
  cancelled?: boolean;
  error?: string;
  id: string;
  result?: unknown;
  revision: number;
}

export interface ReproArguments {
  folder: string;
  passes?: string[] | null;
  overwrite?: boolean;
}

export interface Requests {
  adopt: {
    arguments: AdoptArguments;
    result: null;
  };
  analyze: {
    arguments: AnalyzeArguments;
    result: null;
  };
  archive: {
    arguments: ArchiveArguments;
    result: Download;
  };
  block: {
    arguments: BlockArguments;
    result: null;
  };
  breakpoint: {
    arguments: BreakpointArguments;
    result: null;
  };
  cancel: {
    arguments: CancelArguments;
    result: null;
  };
  check: {
    arguments: CheckArguments;
    result: null;
  };
  code: {
    arguments: CodeArguments;
    result: string;
  };
  configure: {
    arguments: ConfigureArguments;
    result: null;
  };
  faster: {
    arguments: FasterArguments;
    result: null;
  };
  follow: {
    arguments: FollowArguments;
    result: null;
  };
  inspect: {
    arguments: InspectArguments;
    result: InspectedDoc | null;
  };
  largest: {
    arguments: LargestArguments;
    result: string;
  };
  loop: {
    arguments: LoopArguments;
    result: null;
  };
  move: {
    arguments: MoveArguments;
    result: null;
  };
  page: {
    arguments: PageArguments;
    result: Download;
  };
  plan: {
    arguments: PlanArguments;
    result: null;
  };
  replace: {
    arguments: ReplaceArguments;
    result: null;
  };
  repro: {
    arguments: ReproArguments;
    result: Written;
  };
  resend: {
    arguments: ResendArguments;
    result: null;
  };
  retry: {
    arguments: RetryArguments;
    result: null;
  };
  save_model: {
    arguments: SaveModelArguments;
    result: Written;
  };
  select: {
    arguments: SelectArguments;
    result: null;
  };
  show: {
    arguments: ShowArguments;
    result: null;
  };
  switch: {
    arguments: SwitchArguments;
    result: null;
  };
  trace: {
    arguments: TraceArguments;
    result: {};
  };
  train: {
    arguments: TrainArguments;
    result: null;
  };
  tune: {
    arguments: TuneArguments;
    result: null;
  };
}

export interface ResendArguments {
  is_lost: boolean;
}

export interface RetryArguments {}

export interface RewriteDoc {
  nodes: number;
  occurrences: ReplacementDoc[];
  passes: string[];
  pattern: string;
}

export interface RunDoc {
  breakpoints: string[];
  done: boolean;
  edits: number;
  error: string | null;
  finding: string | null;
  graph: string | null;
  next_node: string | null;
  node: string | null;
  nodes: number;
  others: RunDoc[];
  position: number;
  progress: number;
  reason: string | null;
  replaced: string[];
  stack: StackEntryDoc[];
  warnings: string[];
}

export interface SaveModelArguments {
  path: string;
  graph: string;
  overwrite?: boolean;
}

export interface SelectArguments {
  graph?: string;
  name?: string | null;
}

export interface SelectionDoc {
  graph: string;
  name: string;
  origin: string | null;
}

export interface ShowArguments {
  side: "left" | "right";
  graph: string;
}

export interface SourceDoc {
  code: string;
  file: string;
  line: number;
}

export interface SpreadBarDoc {
  high: number | string | null;
  low: number | string | null;
  right: number;
  wrong: number;
}

export interface StackEntryDoc {
  body: string;
  iteration: number | null;
  node: string;
}

export interface StandingDoc {
  depends_on: string[];
  is_replaced: boolean;
  iterations: never[][];
  why_fixed: string | null;
}

export interface StateDoc {
  canChooseLoss: boolean;
  canTrain: boolean;
  controls: ControlDoc[];
  dims: {
    [k: string]: number;
  };
  fixedAxes: {
    [k: string]: number;
  };
  graphs: string[];
  isPair: boolean;
  lowering?: LoweringDoc | null;
  needs: ("kernel" | "model") | null;
  notices: string[];
  passes: PassDoc[];
  title: string;
  tracing: TracingDoc | null;
  train: boolean;
  unavailable: {
    [k: string]: string;
  };
}

export interface StatusDoc {
  busy: boolean;
  closed?: boolean;
  error?: string;
  stopped?: boolean;
}

export interface StoredSetting {
  disabled: string[];
  documents?: Documents;
  graphs: string[];
  packed?: string;
  packedChoices?: string;
}

export interface SummaryDoc {
  device: string;
  dtype: string;
  first: string[];
  histogram: number[];
  inf: number;
  items: SummaryDoc[];
  max: number | string | null;
  mean: number | string | null;
  min: number | string | null;
  nan: number;
  shape: number[] | null;
  size: number;
  std: number | string | null;
  zeros: number;
}

export interface SwitchArguments {
  names: string[];
  on: boolean | null;
}

export interface SwitchTrialDoc {
  detail: string;
  name: string;
  on: boolean;
  ratio: TimeRatioDoc | null;
  verdict: string;
}

export interface TimeRatioDoc {
  high: number;
  low: number;
  median: number;
}

export interface TimingDoc {
  count: number;
  name: string;
  seconds: number;
  share: number;
  spread: number;
}

export interface TraceArguments {
  graph: string;
}

export interface TracingDoc {
  breaks: BreakDoc[];
  guards: GuardDoc[];
}

export interface TrainArguments {
  loss?: string;
  stand_in?: boolean;
}

export interface TrainingDoc {
  differentiates: {
    [k: string]: string;
  };
  frozen: {
    [k: string]: string;
  };
  kept: {
    [k: string]: number;
  };
  repeats: {
    [k: string]: string;
  };
  stops: {
    [k: string]: string;
  };
}

export interface TuneArguments {
  samples: string;
  metric: string;
  limit: string;
}

export interface TuneDoc {
  code: string;
  finding: string;
  floatBytes: number;
  floatSeconds: number | null;
  layerMetric: string;
  layers: LayerEffectDoc[];
  limit: number | string | null;
  metric: string;
  ok: boolean;
  overflows: OverflowDoc[];
  plans: PrecisionPlanDoc[];
  precision: string;
  warnings: string[];
}

export interface TypeDoc {
  bytes?: number;
  dtype?: string;
  kind: "activation" | "constant" | "input" | "output" | "weight";
  layout?: string;
  shape: (number | string)[] | null;
  shapeFrom?: string;
  strides?: number[];
}

export interface ValueDoc {
  aliasOf?: string;
  literal?: string;
  name: string;
  origin?: string;
  saved?: boolean;
  type: number;
}

export interface VariablesDoc {
  losses: string[];
  metrics: string[];
  samples: string[];
}

export interface WindowDoc {
  axes: number[];
  cells: (number | boolean | string | null)[][];
  shape: number[];
  start: number[];
}

export interface WindowRequest {
  axes?: number[];
  item?: number;
  start?: number[];
}

export interface Written {
  is_saved: boolean;
  text: string;
}
