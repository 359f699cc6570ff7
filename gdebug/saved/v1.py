"""Format version 1, frozen: these records are what users' files hold. Never change one.

`upgrade.py` turns them into the present format.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct

Float = float | str
"""NaN and Inf are text."""
Names = list[str]
Verdict = Literal["none", "values", "nonfinite", "shape", "dtype"]
Trait = Literal[
    "CONSTANT", "RANDOM", "MOVES", "CASTS", "QUANTIZES", "DEQUANTIZES", "SUMS", "MASKS", "SOFTMAX",
    "TESTS_NAN", "FILLS", "COPIES", "MULTIPLIES", "CONVOLVES",
]  # fmt: skip


class SourceV1(Struct):
    file: str
    line: int
    code: str
    callers: list["SourceV1"] = []


class ValueV1(Struct):
    name: str
    dtype: str | None
    shape: list[int | str] | None
    kind: Literal["input", "weight", "constant", "activation", "output"]
    sizes: list[int] | None = None
    shape_from: Literal["model", "inference", "lineage", "measured"] | None = None
    alias_of: str | None = None
    origin: str | None = None
    layout: str | None = None
    literal: str | None = None
    strides: list[int] | None = None
    storage_bytes: int | None = None


class NodeV1(Struct):
    name: str
    op: str
    inputs: Names
    outputs: Names
    domain: str = ""
    attributes: dict[str, Any] = {}
    scope: Names = []
    source: SourceV1 | None = None
    subgraphs: dict[str, "GraphV1"] = {}
    captures: Names = []
    origins: Names = []
    traits: list[Trait] = []
    signature: str = ""
    scratch_bytes: int = 0
    phase: Literal["forward", "backward", "recompute"] = "forward"
    forward: str | None = None
    flops: int = 0


class TrainingV1(Struct):
    loss: str
    gradients: dict[str, str]
    without_gradient: dict[str, str] = {}
    stops: dict[str, str] = {}
    pinned: Names = []
    weight_bytes: int = 0


class GraphV1(Struct):
    nodes: list[NodeV1]
    values: dict[str, ValueV1]
    inputs: Names
    outputs: Names
    name: str = ""
    dims: dict[str, int] = {}
    training: TrainingV1 | None = None


class EffectV1(Struct):
    removed: dict[str, int]
    added: dict[str, int]
    note: str = ""


class OptimizedV1(Struct):
    graph: GraphV1
    fingerprint: str
    fired: Names = []
    effects: dict[str, EffectV1] = {}
    makers: dict[str, str] = {}
    removers: dict[str, str] = {}
    rewritten: Names = []
    pairs: dict[str, str] | None = None
    rules: Names | None = None


class DeviationV1(Struct):
    verdict: Verdict
    expected: str
    actual: str
    absolute: Float | None = None
    relative: Float | None = None
    cosine: Float | None = None
    wrong: int = 0
    nan: tuple[int, int] = (0, 0)
    inf: tuple[int, int] = (0, 0)


class ComparedValueV1(DeviationV1, kw_only=True):
    name: str
    node: str | None
    scope: str
    status: Literal["agrees", "wrong", "no effect", "aligned", "not comparable"]
    added: Float = 0.0


class ExportCheckV1(Struct):
    output: str
    deviation: DeviationV1
    module: str | None = None
    is_gradient: bool = False


class ToleranceV1(Struct):
    atol: Float = 0.0
    rtol: Float = 0.0
    of_typical: Float = 0.0
    of_range: Float = 0.0
    outliers: Float = 0.0
    any_float: bool = False


class ComparisonV1(Struct):
    rows: list[ComparedValueV1]
    first_bad: str | None
    export: ExportCheckV1 | None
    tolerances: dict[str, ToleranceV1] = {}


class BlameV1(Struct):
    symptom: Literal["none", "values", "shape", "dtype", "nonfinite", "load", "run", "crash"]
    headline: str
    detail: str = ""
    passes: Names = []
    enablers: Names = []
    value: str | None = None
    node: NodeV1 | None = None
    workaround: str = ""
    unoptimized: bool = False
    trials: int = 0


class TimingV1(Struct):
    name: str
    seconds: Float
    spread: Float
    share: Float
    count: int


class SampleV1(Struct):
    node: str | None
    op: str
    start: Float
    seconds: Float
    device: str
    bytes_in_use: int | None = None
    shapes: list[list[int]] = []


class ProfileV1(Struct):
    nodes: list[TimingV1]
    ops: list[TimingV1]
    scopes: list[TimingV1]
    total: TimingV1
    setup_seconds: Float
    first_run_seconds: Float
    allocation_seconds: Float | None
    samples: list[SampleV1]


class MeasuredV1(Struct):
    peak_bytes: int
    curve: list[int | None]


class MemoryV1(Struct):
    sizes: dict[str, int]
    reuse_off: MeasuredV1 | None = None
    reuse_on: MeasuredV1 | None = None


class FindingsV1(Struct):
    compare: ComparisonV1 | None = None
    blame: BlameV1 | None = None
    profile: ProfileV1 | None = None
    memory: MemoryV1 | None = None


class SettingV1(Struct):
    disabled: Names
    recompute: Names
    member: str | None
    error: str | None = None
    findings: FindingsV1 = msgspec.field(default_factory=FindingsV1)


class ClusterV1(Struct):
    id: str
    strategy: int
    count: int
    stated_bytes: int | None
    formula: str
    saved_bytes: int = 0
    flops: int = 0


class RecomputeV1(Struct):
    formulas: dict[str, str] = {}
    caveats: Names = []
    clusters: list[ClusterV1] | None = None
    clusters_within_layers: list[ClusterV1] | None = None


class SpecV1(Struct):
    disabled: Names = []
    target: Literal["onnx", "torch"] = "onnx"
    device: str = "cpu"
    train: bool = False
    precision: str | None = None
    dims: list[tuple[str, int]] = []
    level: str = "all"
    order: str = "default"
    allow: Names = []
    block: Names = []
    recompute: Names = []
    cast_strategy: str = "FLOOD_FILL"
    cast_level: int = 1
    layer_norm_fp32: bool = True
    shapes: str = "static"
    trainable: Names | None = None


class PassV1(Struct):
    name: str
    stage: str
    description: str
    default: bool = True
    inside: str | None = None
    required: bool = False
    tidies: bool = False


class BreakpointV1(Struct):
    node: str | None = None
    op: str | None = None
    scope: str | None = None
    nonfinite: bool = False


class ContentsV1(Struct):
    title: str
    model_digest: str
    versions: dict[str, str]
    notices: Names
    is_pair: bool
    spec: SpecV1
    passes: list[PassV1]
    choices: dict[str, bool]
    selection: tuple[str, str] | None
    breakpoints: list[BreakpointV1]
    settings: list[SettingV1]
    exported_findings: FindingsV1
    recompute: RecomputeV1 | None
    inputs_digest: str | None
    inputs: Any
