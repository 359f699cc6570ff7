"""The outputs of a lossy pair in which no narrow type has a part. Its limit is not for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gdebug.graph.dependence import descendants
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import bits_of
from gdebug.tables import quoted_few
from gdebug.tensors.deviation import Deviation
from gdebug.verdicts.scoring import Deviations
from gdebug.verdicts.tolerances import FLOAT32_NOISE, error_models

_ROUNDING = 1e-3
"""No sum that cancels in float32 is taken to move an output further."""


def wrong_in_float32(found: Deviations, first: Graph, second: Callable[[], Graph]) -> Deviations:
    off = {name: it for name, it in found.items() if it.wrong and not _may_be_rounding(it)}
    if not off or not (own := [name for name in _wide_outputs(first) if name in off]):
        return {}
    theirs = {second().values[name].origin for name in _wide_outputs(second())}
    return {name: off[name] for name in own if name in theirs}


def _may_be_rounding(found: Deviation) -> bool:
    return "float" in found.expected and (found.relative or 0) <= _ROUNDING


def describe_untouched(names: Sequence[str]) -> str:
    return f"float32's rounding for {quoted_few(names)}, which no narrow type feeds"


def _wide_outputs(graph: Graph) -> list[str]:
    """Those with nothing narrower than float32 upstream."""
    graph = replace(graph, nodes=tuple(n for n in graph.nodes if not _reads_a_size(n, graph)))
    models, coarse = error_models(graph, Trait.NONE), descendants(graph, _short_integers(graph))
    return [
        name
        for name in graph.outputs
        if name in models
        and name not in coarse
        and models[name].noise <= FLOAT32_NOISE
        and not models[name].quantizers
    ]


def _reads_a_size(node: Node, graph: Graph) -> bool:
    """One that is known before the run, so that no rounding can change it."""
    if Trait.TESTS_NAN not in node.traits:
        return False
    is_measure = all(graph.values[name].dtype == "int64" for name in node.writes)
    return is_measure and all(graph.values[name].sizes is not None for name in node.reads)


def _short_integers(graph: Graph) -> list[str]:
    """They may be quantized, whichever op reads them. A body's stand for its node's results. An
    input, such as a picture, is the same for both models, and moving it loses nothing."""
    moved = (name for node in graph.nodes if Trait.MOVES in node.traits for name in node.writes)
    given = {*graph.inputs, *moved}
    values = (value for value in graph.values.values() if value.name not in given)
    found = [v.name for v in values if "int" in (v.dtype or "") and (bits_of(v.dtype) or 0) <= 16]
    owners = (node for node in graph.nodes if any(map(_short_integers, node.subgraphs.values())))
    return found + [name for node in owners for name in node.writes]
