"""How far a value may move through rounding alone, from what lies upstream of it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import is_float
from gdebug.tables import quoted_few
from gdebug.tensors.arrays import as_real, dtype_name
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.verdicts.criterion import Criterion, Outputs

# Some hundred units in the last place for the wide types, in which long sums are reordered,
# and a few for the narrow ones, which accumulate in float32.
_NOISE = {"float64": 1e-10, "complex128": 1e-10, "float16": 8e-3, "bfloat16": 4e-2}
FLOAT32_NOISE, _TINY_FLOAT_NOISE = 5e-5, 0.15
_TF32_NOISE = 4e-3  # half of float16's, since only the factors are rounded
CANCELLATION = 0.02
"""Of a sum's usual noise, measured against its terms."""
_FAR = 4
_DEPTH_TO_DOUBLE = 64
_MOST_STEPS = 32
_SATURATED = 0.01  # x86 integer kernels without VNNI saturate now and then, by design


@dataclass(frozen=True)
class ErrorModel:
    noise: float = 0.0
    """The relative rounding error of the coarsest float type on the way here."""
    depth: int = 0
    quantizers: int = 0
    """On the path that has the most."""
    step: float | None = None
    """The spacing of a quantized value, where a node states it."""

    def coarser(self, other: "ErrorModel") -> "ErrorModel":
        return ErrorModel(
            max(self.noise, other.noise),
            max(self.depth, other.depth),
            max(self.quantizers, other.quantizers),
            self.step or other.step,
        )


def _noise_of(dtype: str | None) -> float:
    if not is_float(dtype):
        return 0.0
    return _NOISE.get(str(dtype), _TINY_FLOAT_NOISE if "_" in str(dtype) else FLOAT32_NOISE)


def error_models(
    graph: Graph, tf32: Trait, resynchronized: Container[str] = ()
) -> dict[str, ErrorModel]:
    """`tf32` has the ops that round their float32 factors. `resynchronized` values are made equal
    in both graphs, so no quantization error passes them."""
    found = {name: ErrorModel(_noise_of(value.dtype)) for name, value in graph.values.items()}
    for node in graph.nodes:
        model = ErrorModel()
        for name in node.reads:
            fed = found.get(name, model)
            model = model.coarser(
                replace(fed, quantizers=0)
                if name in resynchronized and name not in graph.constants
                else fed
            )
        for body in node.subgraphs.values():
            for inner in error_models(body, tf32).values():
                model = model.coarser(inner)
        quantizers = model.quantizers + (Trait.QUANTIZES in node.traits)
        quantizers = max(quantizers, Trait.DEQUANTIZES in node.traits)
        step = _step(graph, node, found)
        for name in node.writes:
            own = found[name].noise if graph.values[name].dtype else FLOAT32_NOISE
            if own == FLOAT32_NOISE and node.traits & tf32:
                own = _TF32_NOISE
            found[name] = ErrorModel(max(model.noise, own), model.depth + 1, quantizers, step)
    return found


def _step(graph: Graph, node: Node, found: Mapping[str, ErrorModel]) -> float | None:
    if Trait.QUANTIZES in node.traits and not is_float(graph.values[node.writes[0]].dtype):
        return 1.0
    if Trait.DEQUANTIZES in node.traits:
        try:
            return max(
                map(float, (graph.values[node.inputs[1]].literal or "").strip("[]").split(","))
            )
        except (KeyError, ValueError):
            return None
    passes_on = node.traits & (Trait.MOVES | Trait.CASTS) and node.inputs[0] in found
    return found[node.inputs[0]].step if passes_on else None


def tolerance_for(dtype: str | None, model: ErrorModel, criterion: Criterion) -> Tolerance:
    if criterion.is_elementwise:
        return Tolerance(criterion.atol or 0.0, criterion.rtol or 0.0)
    # One step for the rounding of a quantized op; each op before it may pass a flip on.
    steps = 1.01 * min(max(model.quantizers - 1, 1), _MOST_STEPS) if model.quantizers else 0.0
    saturated = _SATURATED if steps else 0.0
    if dtype is not None and "float" not in dtype and "complex" not in dtype and dtype != "map":
        if model.step and dtype != "bool":
            return Tolerance(atol=steps, outliers=saturated)
        if steps and dtype == "int32":  # the accumulator of an integer op
            return Tolerance(of_range=steps / 127)
        return Tolerance(outliers=0.02 if steps or model.noise > FLOAT32_NOISE else 0.0)
    noise = (model.noise or FLOAT32_NOISE) * (1 + model.depth / _DEPTH_TO_DOUBLE)
    floats = Tolerance(rtol=noise, of_typical=noise, of_range=noise, outliers=saturated)
    if model.step:
        return replace(floats, atol=steps * model.step)
    return replace(floats, of_range=floats.of_range + steps / 127)


def largest_finite(arrays: Iterable[Any]) -> float:
    sizes = (np.abs(as_real(array)) for array in arrays)
    return max((float(s.max(initial=0, where=np.isfinite(s))) for s in sizes), default=0.0)


def for_gradients(
    graph: Graph, tolerances: Mapping[str, Tolerance], values: Mapping[str, Any]
) -> dict[str, Tolerance]:
    """Wider ones for the gradients of a step. One that should be zero, as that of a bias before
    a batch norm, holds only the noise of terms that cancel. The largest one tells their size."""
    gradients = graph.training.gradients.values() if graph.training else ()
    names = [name for name in gradients if name in tolerances and name in values]
    scale = largest_finite(values[name] for name in names)
    return {
        name: replace(own, atol=own.atol + CANCELLATION * own.of_range * scale)
        for name in names
        for own in [tolerances[name]]
    }


def faint_gradients(
    graph: Graph, found: Mapping[str, Deviation], allowed: Mapping[str, Tolerance]
) -> dict[str, str]:
    """output → parameter, for those that are far off and pass only by `for_gradients`."""
    gradients = graph.training.gradients.items() if graph.training else ()
    return {
        name: parameter
        for parameter, name in gradients
        if name in found and is_faint(found[name], allowed[name].rtol)
    }


def is_faint(found: Deviation, rtol: float) -> bool:
    return found.verdict == "none" and (found.relative or 0) > _FAR * rtol


def describe_faint(parameters: Sequence[str]) -> str:
    return (
        f"The gradient of {quoted_few(parameters)} differs, but is so small beside the largest "
        "that it may be the rounding of a sum that cancels. It was not judged."
    )


class OutputTolerances:
    """For the results of whole runs of one graph."""

    def __init__(self, graph: Graph, criterion: Criterion, tf32: Trait) -> None:
        self._graph, self._criterion, self._tf32 = graph, criterion, tf32
        self._models: dict[Trait, dict[str, ErrorModel]] = {}

    def of(
        self, values: Outputs, any_float: bool, counts_steps: bool = True, tf32: Trait = Trait.NONE
    ) -> dict[str, Tolerance]:
        """`tf32` has more ops that ran in it. `counts_steps` allows for quantization."""
        if tf32 not in self._models:
            self._models[tf32] = error_models(self._graph, self._tf32 | tf32)
        models, found = self._models[tf32], {}
        for name, data in values.items():
            if name in models:
                dtype, model = self._graph.values[name].dtype, models[name]
            else:  # a buffer or an input that the call wrote, from anywhere in the graph
                dtype = dtype_name(data) if isinstance(data, np.ndarray) else None
                model = reduce(ErrorModel.coarser, models.values(), ErrorModel(_noise_of(dtype)))
            model = model if counts_steps else ErrorModel(model.noise, model.depth)
            found[name] = replace(tolerance_for(dtype, model, self._criterion), any_float=any_float)
        return found | for_gradients(self._graph, found, values)
