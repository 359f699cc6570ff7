"""Whole runs of a graph: their timings, their memory and the order in which nodes really ran."""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto

from gdebug.backend.capabilities import Inputs
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.ort.counting import counting_model
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.model import Graph
from gdebug.limits import Limits, how_to_raise
from gdebug.progress import report
from gdebug.tables import counted
from gdebug.workers.process import Worker

_PROFILED = {"enable_profiling": True}
_PART = " [expanded] "
"""After the name of a node, in that of one which the runtime runs in its place."""
_USUAL_EVENTS = 100_000
"""Runs are repeated under the profiler only up to this many of its records, about 300 MB."""


def _profile(
    worker: Worker, graph: Graph, inputs: Inputs, runs: int, tuning: Mapping[str, bool]
) -> Any:
    program: OnnxProgram = graph.program
    arguments = program.file.path, program.settings, program.feeds(inputs.values), runs, tuning
    return worker.call("running the model", "profile", *arguments)


def _loop_events(worker: Worker, graph: Graph, inputs: Inputs) -> int:
    """How many records the bodies of loops would add to the profile of one run."""
    if not any(node.op in ("Loop", "Scan") for node in graph.walk()):
        return sum(1 for _ in graph.walk()) - len(graph.nodes)
    report("Counting the iterations of loops")
    program: OnnxProgram = graph.program
    file = replace(program.file, model=counting_model(program.file.model))
    arguments = file.path, file.path, program.settings, program.feeds(inputs.values)
    try:
        (count,) = worker.call("running the model", "run_model", *arguments).values()
    except (OptimizerError, RunError):
        return 0  # the model itself fails, and says so in its own terms when it is run
    finally:
        worker.release(file.path)
    return int(count)


def _too_long(events: int, limits: Limits) -> str:
    return (
        f"Its loops run {events:,} nodes and bodies, over the limit of {limits.loop_steps:,} "
        f"that the profiler may record. {how_to_raise('loop_steps')}"
    )


def _watched_run(
    worker: Worker, graph: Graph, inputs: Inputs, tuning: Mapping[str, bool], limits: Limits
) -> Sequence[Sample]:
    if (events := _loop_events(worker, graph, inputs)) > limits.loop_steps:
        raise RunError(f"The run cannot be watched. {_too_long(events, limits)}")
    return samples_of(graph, _profile(worker, graph, inputs, 1, {**_PROFILED, **tuning})["runs"][0])


def in_listed_order(graph: Graph, loaded: ModelFile) -> Graph:
    """An unoptimized graph, set up so that a session runs its nodes in the order listed.

    The priority order follows the file, but for Shape and Size, which it runs early, and for ops
    that ONNX Runtime expands, which it appends. `loaded` has those expanded; they are moved back.
    """
    position = {node.name: at for at, node in enumerate(graph.nodes)}
    nodes = list(loaded.model.graph.node)
    needed_at: dict[str, int] = {}
    places = []
    for node in reversed(nodes):
        owner = next((graph.producers[n] for n in node.output if n in graph.producers), None)
        if owner is not None:
            node.name = owner.name
        later = (needed_at.get(name, len(position)) for name in node.output)
        places.append(position[owner.name] if owner else min(later))
        if owner is None and places[-1] < len(position):
            node.name = f"{graph.nodes[places[-1]].name}{_PART}{len(places)}"
        for name in (*node.input, *protos.captures(node)):
            needed_at[name] = min(needed_at.get(name, places[-1]), places[-1])
    ordered = sorted(zip(reversed(places), nodes, strict=True), key=lambda pair: pair[0])
    listed = GraphProto(node=[node for _, node in ordered])
    del loaded.model.graph.node[:]
    loaded.model.graph.node.extend(listed.node)
    name_nodes(loaded.model)
    settings = replace(graph.program.settings, order="priority")
    return replace(graph, program=replace(graph.program, file=loaded, settings=settings))


def time_runs(
    worker: Worker, graph: Graph, inputs: Inputs, warmup: int, repeats: int, limits: Limits
) -> Measurement:
    """Three sessions: a plain one, one with no arena to show its worth, and a profiled one."""
    runs, skipped = 1 + warmup + repeats, 1 + warmup
    report("Timing whole runs")
    plain = _profile(worker, graph, inputs, runs, {})
    allocation = None
    if graph.program.settings.device == "cpu":
        report("Timing allocation")
        bare = _profile(
            worker,
            graph,
            inputs,
            runs,
            {"enable_cpu_mem_arena": False, "enable_mem_pattern": False},
        )
        medians = [statistics.median(found["seconds"][skipped:]) for found in (bare, plain)]
        allocation = max(0.0, medians[0] - medians[1])
    seconds = plain["seconds"]
    whole = Measurement(plain["setup"], seconds[0], tuple(seconds[skipped:]), (), allocation)
    if (events := _loop_events(worker, graph, inputs)) > limits.loop_steps:
        note = "Nodes were timed one step at a time, and bodies not at all. "
        return replace(whole, notes=(note + _too_long(events, limits),))
    report("Timing each node")
    runs = max(1, min(runs, _USUAL_EVENTS // (events + len(graph.nodes) + 2)))
    timed = max(1, min(repeats, runs - 1))
    profiled = _profile(worker, graph, inputs, runs, _PROFILED)["runs"][-timed:]
    fewer = f"Nodes were timed in {counted(timed, 'run')}, to bound the profiler's memory."
    return replace(
        whole,
        runs=tuple(samples_of(graph, events) for events in profiled),
        notes=(fewer,) if timed < repeats else (),
    )


def watch_allocator(
    worker: Worker, graph: Graph, inputs: Inputs, reuse: bool, limits: Limits
) -> Sequence[Sample]:
    report("Measuring the allocator")
    tuning = {"enable_mem_pattern": False, "enable_mem_reuse": reuse}
    return _watched_run(worker, graph, inputs, tuning, limits)


def in_run_order(worker: Worker, graph: Graph, inputs: Inputs, limits: Limits) -> Graph:
    """The saved model lists nodes in the default order, whichever order the session runs."""
    samples = _watched_run(worker, graph, inputs, {}, limits)
    position = {sample.node: at for at, sample in enumerate(samples)}
    known = {name for name, value in graph.values.items() if name not in graph.producers}
    nodes = sorted(graph.nodes, key=lambda node: position.get(node.name, -1))
    for node in nodes:
        if not known.issuperset(node.reads):
            return graph
        known.update(node.writes)
    return replace(graph, nodes=tuple(nodes))


def samples_of(graph: Graph, events: Sequence[tuple[Any, ...]]) -> tuple[Sample, ...]:
    """The profiler calls a node with no name by its op and index. Those are told apart by order."""
    unnamed = graph.program.unnamed
    position = {event[0]: at for at, event in enumerate(events)}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    if graph.program.settings.order == "default":
        nodes = list(graph.nodes)
    else:
        nodes = sorted(
            graph.nodes,
            key=lambda node: min(
                (
                    position.get(u.name, len(events))
                    for v in node.writes
                    for u in graph.consumers.get(v, [])
                ),
                default=len(events),
            ),
        )
    for node in nodes:
        if node.name in unnamed:
            waiting[node.op].append(node.name)
    samples = []
    for label, op, *figures in events:
        name = label if label in graph.by_name else label.rpartition(_PART)[0] or label
        if graph.program.delegation and figures[2] != "cpu" and name not in graph.by_name:
            name = graph.program.delegation.step_of(name)
        if name not in graph.by_name or name in unnamed:
            name = waiting[op].popleft() if waiting[op] else None
        samples.append(Sample(name, op, *figures))
    return tuple(samples)
