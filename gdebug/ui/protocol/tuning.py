"""The document of the Tune panel. It holds no sample."""

from typing import TypedDict

from gdebug.ui.protocol.names import Figure, Name


class PrecisionPlanDoc(TypedDict):
    error: Figure
    seconds: float | None
    bytes: int
    kept: int
    """The number of nodes in float32."""
    settings: str
    isChecked: bool
    """Its error is that of the real quantizer's model."""
    isChosen: bool


class LayerEffectDoc(TypedDict):
    name: Name
    op: Name
    effect: Figure
    nodes: list[Name]


class OverflowDoc(TypedDict):
    value: Name
    node: Name | None
    largest: float


class TuneDoc(TypedDict):
    ok: bool
    finding: str
    warnings: list[str]
    precision: Name
    metric: str
    limit: Figure
    floatSeconds: float | None
    floatBytes: int
    plans: list[PrecisionPlanDoc]
    layerMetric: str
    layers: list[LayerEffectDoc]
    overflows: list[OverflowDoc]
    code: str
    """Of the chosen plan."""
