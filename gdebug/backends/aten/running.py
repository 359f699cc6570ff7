"""Whole runs of an ATen graph: plain, timed, and watched by torch's allocator."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gdebug.backend.capabilities import Inputs
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.aten.program import AtenProgram, OpCall, bound
from gdebug.backends.aten.tensors import device_name
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.private import bytes_held
from gdebug.backends.pytorch.randomness import own_randomness
from gdebug.backends.pytorch.sharing import cloned
from gdebug.errors import RunError
from gdebug.graph.model import Graph, Node
from gdebug.progress import check_cancelled

NodeRunner = Callable[[Node, OpCall, Mapping[str, Any]], list[Any]]


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def invoke(step: OpCall, values: Mapping[str, Any], is_checked: bool = True) -> list[Any]:
    """The step's results. The graph states every cast, so the caller's autocast must add none."""
    args, kwargs = bound(step, values)
    try:
        with contextlib.ExitStack() as stack:
            for kind in ("cpu", "cuda"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            if is_checked:
                asserts.check(step.target, args, kwargs)
            result = step.target(*args, **kwargs)
    except Exception as error:
        raise RunError(f"{type(error).__name__}: {str(error)[:800]}") from None
    return list(result[: len(step.results)]) if step.is_tuple else [result] * len(step.results)


def run_whole(
    graph: Graph,
    inputs: Mapping[str, Any],
    runner: NodeRunner | None = None,
    writes: dict[str, Any] | None = None,
    in_place: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The outputs. Each value is dropped after its last use, and writes are made in place.

    They go to copies of the inputs and weights, which are put into `writes`, or else to the
    tensors of `in_place`.
    """
    program: AtenProgram = graph.program
    values = program.given(inputs)
    values |= in_place or _to_write_to(program, values)
    if writes is not None:
        writes.update({name: values[name] for name in program.mutated})
    last = {name: node for node in graph.nodes for name in node.writes + node.reads + node.holds}
    outputs = set(graph.outputs)
    with torch.no_grad(), own_randomness(program.device):
        for node in graph.nodes:
            check_cancelled()
            step = program.steps[node.name]
            try:
                values.update(
                    zip(
                        step.results,
                        runner(node, step, values) if runner else invoke(step, values),
                        strict=True,
                    )
                )
            except RunError as error:
                raise RunError(f'The {node.op} node "{node.name}" failed: {error}') from None
            values.update({after: values[before] for before, after in step.renewed})
            for name in node.writes + node.reads + node.holds:
                if last[name] is node and name not in outputs:
                    values.pop(name, None)
    synchronize(program.device)
    return {name: values[name] for name in graph.outputs}


def _to_write_to(program: AtenProgram, values: Mapping[str, Any]) -> dict[str, Any]:
    """Buffers share storage as the model's do, also with the content that an earlier call left."""
    copies = cloned({name: program.stored.get(name, values[name]) for name in program.mutated})
    for name in program.mutated.intersection(program.stored):
        if values[name] is not program.stored[name]:
            copies[name].copy_(values[name])
    return copies


def time_runs(graph: Graph, inputs: Inputs, warmup: int, repeats: int) -> Measurement:
    device, samples = graph.program.device, []
    where = device_name(device)

    def timed(node: Node, step: OpCall, values: Mapping[str, Any]) -> list[Any]:
        started = time.perf_counter()
        results = invoke(step, values, is_checked=False)
        synchronize(device)
        samples.append(Sample(node.name, node.op, started, time.perf_counter() - started, where))
        return results

    def unchecked(node: Node, step: OpCall, values: Mapping[str, Any]) -> list[Any]:
        return invoke(step, values, is_checked=False)

    seconds, runs = [], []
    for at in range(1 + warmup + repeats):
        started = time.perf_counter()
        run_whole(graph, inputs.values, unchecked if at else None)
        seconds.append(time.perf_counter() - started)
    for _ in range(repeats):
        run_whole(graph, inputs.values, timed)
        runs.append(tuple(samples))
        samples.clear()
    return Measurement(0.0, seconds[0], tuple(seconds[1 + warmup :]), tuple(runs), has_waited=True)


def watch_allocator(graph: Graph, inputs: Inputs) -> Sequence[Sample]:
    """The running sum of the profiler's memory events, at its highest during each node."""

    def marked(node: Node, step: OpCall, values: Mapping[str, Any]) -> list[Any]:
        with torch.profiler.record_function(f"node {node.name}"):
            return invoke(step, values, is_checked=False)

    kind = graph.program.device.type
    if kind != "cpu":  # a first run makes cuBLAS's workspace, and may try all of cuDNN's plans
        run_whole(graph, inputs.values)
    held = bytes_held(lambda: run_whole(graph, inputs.values, marked), kind)
    return [Sample(node.name, node.op, 0.0, 0.0, kind, held[node.name][1]) for node in graph.nodes]
