"""What every verdict says of the stages, whatever the inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from gdebug.backend.optimized import PRECISION, TRANSFORMERS, StageInfo
from gdebug.errors import OptimizerError
from gdebug.graph.model import Graph, Trait
from gdebug.tables import quoted_few

_LOWERS = Trait.QUANTIZES | Trait.DEQUANTIZES | Trait.CASTS
_IDLE = "The precision stage changed no node."
_LOST = (
    'The stage "{}" removed the input {}. Its model gives the same outputs whatever that holds, '
    "and a plain session refuses a feed that has it."
)


def caveats_of(
    stages: Sequence[StageInfo], exported: Graph, graph_after: Callable[[str], Graph] | None
) -> Iterator[str]:
    """A second model's own caveat is left out: it is a skipped check."""
    yield from (stage.caveat for stage in stages if not stage.replaces_model)
    for at, stage in enumerate(stages):
        if graph_after and stage.name in _CHECKS:
            with suppress(OptimizerError):  # the verdict has that
                before = graph_after(stages[at - 1].name) if at else exported
                yield _CHECKS[stage.name](before, graph_after(stage.name))


def skipped_by(stages: Sequence[StageInfo], caveats: Sequence[str]) -> Iterator[str]:
    yield from (stage.caveat for stage in stages if stage.replaces_model and stage.caveat)
    if _IDLE in caveats:
        yield "The lower precision was not checked, since no node runs in it."


def _unlowered(before: Graph, after: Graph) -> str:
    new = (node for node in after.walk() if node.name not in before.by_name)
    is_idle = not any(node.traits & _LOWERS or node.domain for node in new)
    return _IDLE * is_idle


def _lost_inputs(before: Graph, after: Graph) -> str:
    lost = [name for name in before.inputs if name not in after.inputs]
    return _LOST.format(TRANSFORMERS, quoted_few(lost)) if lost else ""


_CHECKS = {PRECISION: _unlowered, TRANSFORMERS: _lost_inputs}
