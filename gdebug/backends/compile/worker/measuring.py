"""Timing whole calls and watching their allocator, with a mark around each node."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.compile.messages import Asked, Level
from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.worker.calling import Driver, Program, Slot, kernels_of, routine_of
from gdebug.backends.compile.worker.graphs.fx_routines import run_routine
from gdebug.backends.compile.worker.model import InputCopy, Results
from gdebug.backends.compile.worker.tape import OTHER_PATH
from gdebug.backends.compile.worker.trace import Trace
from gdebug.backends.pytorch.private import bytes_held
from gdebug.errors import RunError

Mark = Callable[[str, bool], None]
"""It is told of a node, and whether that begins or ends."""


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


class _Clock(Driver):
    def __init__(self, device: torch.device) -> None:
        self._device, self.seconds = device, 0.0

    def begin(self, example: InputCopy) -> None:
        _wait(self._device)
        self._start = time.perf_counter()

    def end(self, results: Results) -> None:
        _wait(self._device)
        self.seconds = time.perf_counter() - self._start


class _Marker(Driver):
    """Kernels run in the real wrapper, with its own allocations and frees."""

    def __init__(self, trace: Trace, asked: Asked, level: Level, reuse: bool = True) -> None:
        self._trace, self._asked, self._level, self._reuse = trace, asked, level, reuse
        self._program, self._tape = trace.assembled(asked, level), trace.tape_of(asked, level)
        self._wrappers: dict[int, Callable[[list[Any]], Any]] = {}
        self.mark: Mark = lambda _node, _begins: None
        self.on_begin: Callable[[], None] = lambda: None

    def _python(self, begins: bool) -> None:
        if node := self._program.between.get(self._count):
            self.mark(node, begins)

    def begin(self, example: InputCopy) -> None:
        self._count = 0
        self.on_begin()
        self._python(begins=True)

    def end(self, results: Results) -> None:
        self._python(begins=False)

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        if self._count == len(self._tape.visits):
            raise RunError(OTHER_PATH)
        self._python(begins=False)
        if self._count not in self._wrappers:
            self._wrappers[self._count] = self._marked(self._count)
        with torch.no_grad():
            outputs: Sequence[Any] = self._wrappers[self._count](args)
        self._count += 1
        self._python(begins=True)
        return outputs

    def _marked(self, at: int) -> Callable[[list[Any]], Any]:
        names, visit = self._program.names[at], self._tape.visits[at]

        def around(number: int, run: Callable[[], None]) -> None:
            self.mark(names[number], True)
            run()
            self.mark(names[number], False)

        routine = visit.routine
        if isinstance(unit := visit.callee, Unit):
            routine = routine_of(unit, self._asked, self._level)
            if self._level == "kernels" and (kernels := kernels_of(unit, self._asked)):
                unit.build(self._asked.disabled).load()
                return kernels.wrapper.marked(
                    kernels.marks, self._reuse, lambda n, begins: self.mark(names[n], begins)
                )
        assert routine is not None
        return lambda args: run_routine(routine, args, around)


def quickest_call(program: Program, asked: Asked, runs: int) -> float:
    clock, seconds = _Clock(program.model.device), []
    for _ in range(runs):
        program.call(asked, "kernels", clock)
        seconds.append(clock.seconds)
    return min(seconds)


def time_calls(trace: Trace, asked: Asked, level: Level, warmup: int, repeats: int) -> Measurement:
    device, start = trace.program.model.device, time.perf_counter()
    marker, clock = _Marker(trace, asked, level), _Clock(device)
    trace.load(asked, level)
    setup, nodes = time.perf_counter() - start, trace.assembled(asked, level).graph.by_name

    def whole() -> float:
        trace.program.call(asked, level, clock)
        return clock.seconds

    def by_node() -> tuple[Sample, ...]:
        spans: dict[str, list[float]] = {}

        def mark(node: str, _begins: bool) -> None:
            _wait(device)
            spans.setdefault(node, []).append(time.perf_counter())

        marker.mark = mark
        trace.program.call(asked, level, marker)
        return tuple(
            Sample(name, nodes[name].op, times[0], times[-1] - times[0], device.type)
            for name, times in spans.items()
        )

    first = whole()
    for _ in range(warmup):
        whole()
    seconds, runs = zip(*((whole(), by_node()) for _ in range(repeats)), strict=True)
    return Measurement(setup, first, seconds, runs, has_waited=True)


def watch_allocator(trace: Trace, asked: Asked, level: Level, reuse: bool) -> list[Sample]:
    if reuse and level != "kernels":  # only Inductor plans any reuse
        return []
    marker, kind = _Marker(trace, asked, level, reuse), trace.program.model.device.type
    trace.program.call(asked, level, marker)  # which compiles all that is left to compile
    ranges, marked = contextlib.ExitStack(), list[str]()

    def mark(node: str, begins: bool) -> None:
        ranges.close()
        if begins:
            ranges.enter_context(torch.profiler.record_function(f"node {len(marked)}"))
            marked.append(node)

    marker.mark, nodes = mark, trace.assembled(asked, level).graph.by_name
    marker.on_begin = lambda: mark("", True)  # the count begins here, before any allocation
    with ranges:
        held = bytes_held(lambda: trace.program.call(asked, level, marker), kind)
    found = ((nodes[name], held[str(at)][1]) for at, name in enumerate(marked) if name)
    return [Sample(node.name, node.op, 0.0, 0.0, kind, size) for node, size in found]
