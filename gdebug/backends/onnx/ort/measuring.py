"""Whole runs of a graph: their timings, their memory and the order in which nodes really ran."""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto

from gdebug.backend.capabilities import Inputs
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.onnx.graph.aliasing import with_aliases
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.graph.model import Graph
from gdebug.progress import report
from gdebug.workers.process import Worker

_PROFILED = {"enable_profiling": True}


def _profile(
    worker: Worker, graph: Graph, inputs: Inputs, runs: int, tuning: Mapping[str, bool]
) -> Any:
    program: OnnxProgram = graph.program
    arguments = program.file.path, program.settings, program.feeds(inputs.values), runs, tuning
    return worker.call("running the model", "profile", *arguments)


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
    worker: Worker, graph: Graph, inputs: Inputs, warmup: int, repeats: int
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
    report("Timing each node")
    profiled = _profile(worker, graph, inputs, runs, _PROFILED)["runs"][skipped:]
    return Measurement(
        plain["setup"],
        plain["seconds"][0],
        tuple(plain["seconds"][skipped:]),
        tuple(samples_of(graph, events) for events in profiled),
        allocation,
    )


def watch_allocator(worker: Worker, graph: Graph, inputs: Inputs, reuse: bool) -> Sequence[Sample]:
    report("Measuring the allocator")
    tuning = _PROFILED | {"enable_mem_pattern": False, "enable_mem_reuse": reuse}
    return samples_of(graph, _profile(worker, graph, inputs, 1, tuning)["runs"][0])


def in_run_order(worker: Worker, graph: Graph, inputs: Inputs) -> Graph:
    """The saved model lists nodes in the default order, whichever order the session runs."""
    samples = samples_of(graph, _profile(worker, graph, inputs, 1, _PROFILED)["runs"][0])
    position = {sample.node: at for at, sample in enumerate(samples)}
    known = {name for name, value in graph.values.items() if name not in graph.producers}
    nodes = sorted(graph.nodes, key=lambda node: position.get(node.name, -1))
    for node in nodes:
        if not known.issuperset(node.reads):
            return graph
        known.update(node.writes)
    return with_aliases(replace(graph, nodes=tuple(nodes)))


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
    for name, op, *figures in events:
        if name not in graph.by_name or name in unnamed:
            name = waiting[op].popleft() if waiting[op] else None
        samples.append(Sample(name, op, *figures))
    return tuple(samples)
