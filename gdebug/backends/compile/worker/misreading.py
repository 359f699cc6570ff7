"""The line at which Dynamo's graph parts from what Python does."""

import dis
import linecache
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from gdebug.backends.arrays import to_array
from gdebug.backends.compile.messages import Asked
from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.worker.calling import Driver, Slot
from gdebug.backends.compile.worker.eager import run_eagerly
from gdebug.backends.compile.worker.graphs.routines import plain_tensors
from gdebug.backends.compile.worker.model import LOSS, Results
from gdebug.backends.compile.worker.trace import Trace
from gdebug.backends.frames import is_framework
from gdebug.graph.model import Source
from gdebug.tensors.sketch import sketch

Finding = tuple[Source, str]
_Place = tuple[str, int, str]


def misread(trace: Trace, asked: Asked) -> Finding | None:
    """Without gradients, the verdict finds a wrong tensor by stepping the exported graph."""
    return _number(trace, asked) or (_tensor(trace, asked) if trace.level == "autograd" else None)


def _number(trace: Trace, asked: Asked) -> Finding | None:
    """The first assignment whose number Dynamo takes for another than Python's."""
    assumed = trace.heard.numbers
    run_eagerly(trace.program.model, asked.inputs, asked.train, seen := _Assignments(assumed))
    for (file, line, name), number in seen.numbers.items():
        other = assumed[file, line, name]
        is_number = isinstance(number, int | float) and not math.isnan(number)
        if is_number and not math.isclose(number, other) and not is_framework(file):
            source = Source(file, line, linecache.getline(file, line).strip())
            return source, f"Dynamo takes {name} to be {other!r}, where Python has {number!r}."
    return None


def _tensor(trace: Trace, asked: Asked) -> Finding | None:
    eager = run_eagerly(trace.program.model, asked.inputs, asked.train, calls := _EagerCalls())
    trace.program.call(asked, "dynamo", nodes := _DynamoNodes())
    alike = [(own, [it for it in calls.seen if it.holds(own)]) for own in nodes.seen]
    for own, twins in alike:
        is_lost = twins and not own.requires_grad and all(it.gradient.any() for it in twins)
        if is_lost and own.source:
            return own.source, "In Dynamo's graph, no gradient flows back through this line."
    if not _is_near(sketch(eager.results[LOSS]), nodes.loss):
        first = next((own.source for own, twins in alike if own.source and not twins), None)
        return (first, "This is the first value that eager mode does not have.") if first else None
    for own, twins in reversed(alike):
        if twins and own.readers and not any(_is_near(it.gradient, own.gradient) for it in twins):
            return own.readers[0], "The backward pass first differs in what this line reads."
    return None


def _is_near(expected: Any, actual: Any) -> bool:
    return bool(np.linalg.norm(expected - actual) <= 1e-4 * np.linalg.norm(expected))


@dataclass(eq=False)
class _Sighting:
    """A tensor and, after the backward pass, its gradient, as sketches."""

    shape: torch.Size
    value: Any
    gradient: Any
    requires_grad: bool
    source: Source | None
    readers: list[Source] = field(default_factory=list)

    @staticmethod
    def watching(tensor: torch.Tensor, source: Source | None = None) -> "_Sighting":
        value = sketch(to_array(tensor))
        seen = _Sighting(tensor.shape, value, np.zeros_like(value), tensor.requires_grad, source)

        def note(gradient: torch.Tensor | None) -> None:
            for data in plain_tensors(gradient):
                seen.gradient = sketch(to_array(data))

        # Inside a custom function, a view requires a gradient and has no node yet.
        if tensor.requires_grad and torch.is_grad_enabled():  # a hook would stay on a weight
            edge = torch.autograd.graph.get_gradient_edge(tensor)
            edge.node.register_prehook(lambda gradients: note(gradients[edge.output_nr]))
        return seen

    def holds(self, other: "_Sighting") -> bool:
        return self.shape == other.shape and _is_near(self.value, other.value)


class _EagerCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Sighting] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen += map(_Sighting.watching, plain_tensors(result))
        return result


class _DynamoNodes(Driver):
    def __init__(self) -> None:
        self.seen: list[_Sighting] = []

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        assert isinstance(callee, Slot)
        places, seen, made = callee.places, self.seen, dict[fx.Node, list[_Sighting]]()

        class Watcher(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                result, source = super().run_node(node), places[node.name][1]
                if node.op.startswith("call") and source:
                    for read in (it for n in node.all_input_nodes for it in made.get(n, ())):
                        read.readers.append(source)
                    made[node] = [_Sighting.watching(it, source) for it in plain_tensors(result)]
                    seen.extend(made[node])
                return result

        outputs: Sequence[Any] = Watcher(callee.module).run(*args)
        return outputs

    def forward(self, results: Results) -> None:
        self.loss = sketch(to_array(results[LOSS]))


class _Assignments:
    """Notes the first number that Python assigns at each of some places."""

    def __init__(self, places: Mapping[_Place, Any]) -> None:
        self._places, self._files = places, {file for file, _, _ in places}
        self.numbers: dict[_Place, Any] = {}

    def __enter__(self) -> None:
        sys.settrace(self._enter)

    def __exit__(self, *_: object) -> None:
        sys.settrace(None)

    def _enter(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code, pending = frame.f_code, list[_Place]()
        if code.co_filename not in self._files:
            return None
        stores = {
            it.offset: (code.co_filename, it.positions.lineno or 0, it.argval)
            for it in dis.get_instructions(code)
            if it.opname == "STORE_FAST" and it.positions
        }

        def follow(frame: FrameType, event: str, _argument: Any) -> Any:
            while pending:
                place = pending.pop()
                self.numbers.setdefault(place, frame.f_locals.get(place[2]))
            if event == "opcode" and stores.get(frame.f_lasti) in self._places:
                pending.append(stores[frame.f_lasti])
            return follow

        frame.f_trace_opcodes = True
        return follow
