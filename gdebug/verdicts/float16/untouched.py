"""The outputs of a 16-bit pair in which no narrow type has a part. Its limit is not for them."""

from collections.abc import Callable

from gdebug.graph.model import Graph
from gdebug.verdicts.scoring import Deviations
from gdebug.verdicts.tolerances import wide_outputs

_ROUNDING = 1e-3
"""No sum that cancels in float32 is taken to move an output further."""


def wrong_in_float32(found: Deviations, first: Graph, second: Callable[[], Graph]) -> Deviations:
    off = {name: it for name, it in found.items() if it.wrong and (it.relative or 0) > _ROUNDING}
    if not (own := [name for name in wide_outputs(first) if name in off]):
        return {}
    theirs = {second().values[name].origin for name in wide_outputs(second())}
    return {name: off[name] for name in own if name in theirs}
