"""Filling in by one run the shapes that neither inference nor lineage gave."""

from contextlib import suppress
from dataclasses import replace

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.subject import Subject
from gdebug.errors import CrashError, OptimizerError, RunError, SetupError
from gdebug.execution.evaluation import Evaluation
from gdebug.graph.model import SCRATCH, Graph
from gdebug.graph.sizes import UNKNOWN
from gdebug.progress import report


def measure_sizes(subject: Subject, graph: Graph) -> tuple[Graph, dict[str, int | None]]:
    """The graph with measured shapes, and every value's bytes, with any scratch space that was
    measured. What cannot run stays unknown."""
    values = dict(graph.values)
    sizes = {name: value.nbytes for name, value in values.items()}
    if not isinstance(subject.can.scratch, Unavailable):
        sizes |= {name + SCRATCH: nbytes for name, nbytes in subject.can.scratch(graph).items()}
    missing = [n for n in (*graph.inputs, *graph.producers) if sizes[n] is None]
    if not missing or isinstance(subject.can.step, Unavailable):
        return graph, sizes
    report("Measuring the sizes that depend on the data")

    def measure() -> None:
        evaluation = Evaluation(graph, subject.executor(graph), missing)
        for name in missing:
            handle, value = evaluation.take(name), values[name]
            sizes[name] = handle.nbytes
            if handle.shape is not None:
                values[name] = replace(
                    value,
                    dtype=handle.dtype,
                    shape=value.shape or (UNKNOWN,) * len(handle.shape),
                    sizes=handle.shape,
                    shape_from="measured",
                )

    with suppress(OptimizerError, RunError, CrashError, SetupError):
        try:
            measure()
        except CrashError:  # the result is kept, so a crash counts only if it repeats
            measure()
    return replace(graph, values=values), sizes
