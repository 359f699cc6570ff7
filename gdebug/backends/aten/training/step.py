"""A recorded step as a `Graph`: phases, costs, and randomness that flows along edges.

Each random node of the model reads a generator's state and writes the next one. So the graph is a
pure function: a repeat of a dropout draws the same mask, and a run draws what eager mode would.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.program import AtenProgram, Ref, to_graph
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.costs import Costs, storage_bytes
from gdebug.backends.aten.training.exposure import EXPOSED
from gdebug.backends.aten.training.keys import keys_of
from gdebug.backends.aten.training.lifetimes import KEPT, with_holds
from gdebug.backends.aten.training.recorder import COPIED, FORWARD, STOP
from gdebug.backends.aten.training.sums import SUM, summed_in_place
from gdebug.backends.pytorch.randomness import random_state, set_random_state
from gdebug.errors import OptimizerError
from gdebug.graph.model import Graph, Node, Training, Trait, Value
from gdebug.graph.recompute import recomputed


@dataclass(frozen=True)
class Seeded:
    """A random op that draws from the state that it is given, and returns the next state too."""

    target: Any
    device: torch.device
    count: int | None
    """Of its results, if they come as a tuple."""

    def __call__(self, state: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        users = random_state(self.device)
        try:
            set_random_state(self.device, state)
            result = self.target(*args, **kwargs)
            results = [result] if self.count is None else result[: self.count]
            return (*results, random_state(self.device))
        finally:
            set_random_state(self.device, users)


@dataclass(frozen=True)
class Zeroed:
    """An op that leaves its result unwritten. With zeros there, two runs can be compared."""

    target: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs).zero_()


def position_of(graph: Graph, marker: Any) -> int:
    steps = graph.program.steps
    found = [at for at, node in enumerate(graph.nodes) if steps[node.name].target is marker]
    if not found:
        raise OptimizerError(f'A pass removed the "{marker.__name__}" node, which a step needs.')
    return found[-1]


def step_graph(
    program: AtenProgram, title: str, facts: Training, costs: Costs, try_kernels: bool = True
) -> Graph:
    """`facts` has the parameters, with gradients in the order of the outputs after the loss."""
    graph = to_graph(program, title)
    ended = position_of(graph, markers.loss)
    keys = keys_of(graph)
    cost, values, nodes = costs.of(graph, try_kernels), dict(graph.values), []
    states: dict[torch.device, str] = {}
    for at, node in enumerate(graph.nodes):
        step = program.steps[node.name]
        if step.target in (markers.model_outputs, markers.expect):
            program.steps[node.name] = replace(step, results=())
            values.pop(node.outputs[0])
            node = replace(node, outputs=())
        is_ours = at < ended and step.kwargs.get("generator") is None
        if Trait.RANDOM in node.traits and (is_ours or node.op.endswith("_backward")):
            node = replace(node, traits=node.traits & ~Trait.RANDOM)
            node = _seeded(program, node, values, states) if is_ours else node
        if "empty" in node.op and node.domain == "aten":
            program.steps[node.name] = replace(step, target=Zeroed(step.target))
            node = replace(node, traits=node.traits | Trait.FILLS)
        if held := storage_bytes(program, node):
            values[node.outputs[0]] = replace(values[node.outputs[0]], storage_bytes=held)
        flops, scratch = cost.get(node.name, (0, 0))
        nodes.append(
            replace(
                node,
                phase="forward" if at <= ended else "backward",
                forward=step.meta.get(FORWARD),
                flops=flops,
                scratch_bytes=step.meta.get(COPIED, scratch),
            )
        )
    graph = replace(
        graph, nodes=tuple(nodes), values=values, inputs=(*graph.inputs, *program.generators)
    )
    training = replace(
        facts,
        loss=graph.outputs[0],
        gradients=dict(zip(facts.gradients, graph.outputs[1:], strict=True)),
        stops=_stops(graph, ended),
        pinned=_pinned(graph, keys),
        keys=keys,
    )
    graph = replace(graph, nodes=with_holds(graph), training=training)
    return summed_in_place(
        graph, {name for name, step in program.steps.items() if SUM in step.meta}
    )


def _seeded(
    program: AtenProgram, node: Node, values: dict[str, Value], states: dict[torch.device, str]
) -> Node:
    step = program.steps[node.name]
    form = program.forms.get(step.results[0])
    device = form.device if form else program.device
    shape = tuple(random_state(device).shape)
    if device not in states:
        states[device] = name = f"random_state.{device.type}"
        program.generators[name] = device
        values[name] = Value(name, "uint8", shape, "input", shape, origin=name)
    before, after = states[device], f"{node.name}.state"
    states[device] = after
    values[after] = Value(after, "uint8", shape, "activation", shape, origin=after)
    program.steps[node.name] = replace(
        step,
        target=Seeded(step.target, device, len(step.results) if step.is_tuple else None),
        args=(Ref(before), *step.args),
        results=(*step.results, after),
        is_tuple=True,
    )
    outputs = (*step.results, after, *node.outputs[len(step.results) :])
    return replace(node, outputs=outputs, captures=(*node.captures, before))


def _stops(graph: Graph, ended: int) -> dict[str, str]:
    """Only what the loss depends on: a metric or a running mean is not meant to have a gradient."""
    needed, found = {graph.outputs[0]}, {}
    for node in reversed(graph.nodes[: ended + 1]):
        if not needed.isdisjoint(node.writes):
            needed.update(node.inputs)
            if reason := graph.program.steps[node.name].meta.get(STOP):
                found[node.name] = reason
    return found


def _pinned(graph: Graph, keys: Collection[str]) -> frozenset[str]:
    steps, bases = graph.program.steps, graph.bases
    exposed = [node for node in graph.program.module.graph.nodes if EXPOSED in node.meta]
    labels = {node.meta.get("gdebug_path") or node.name for node in exposed}
    targets = labels.union(*(step.written for step in steps.values()))
    written = {bases.get(name, name) for name in targets}
    pinned = set(written)
    for node in (node for node in graph.nodes if node.phase == "forward"):
        step = steps[node.name]
        reads = {bases.get(name, name) for name in node.inputs}
        # In training, a batch norm's result does not depend on its running statistics.
        is_steady = written.isdisjoint(reads) or node.op == "_native_batch_norm_legit_functional"
        is_pure = node.domain == "aten" and Trait.RANDOM not in node.traits
        pinned.update(n for n in node.writes if not (is_pure and is_steady and n in keys))
        for (index,) in step.meta.get(KEPT, ()):
            pinned.update(bases[name] for name in step.results[index : index + 1])
    return frozenset(pinned)


def with_plan(graph: Graph, plan: frozenset[str]) -> Graph:
    planned, renames = recomputed(graph, plan)
    source: AtenProgram = graph.program
    program = replace(source, steps=dict(source.steps), forms=dict(source.forms))
    for name, names in renames.items():
        node = planned.by_name[name]
        step = source.steps[node.forward if node.phase == "recompute" and node.forward else name]
        program.steps[name] = replace(
            step,
            args=_renamed(step.args, names),
            kwargs=_renamed(step.kwargs, names),
            results=tuple(names.get(result, result) for result in step.results),
        )
        program.forms |= {
            new: source.forms[old] for old, new in names.items() if old in source.forms
        }
    return replace(planned, program=program)


def _renamed(arguments: Any, names: Mapping[str, str]) -> Any:
    def rename(item: Any) -> Any:
        return Ref(names.get(item.name, item.name)) if isinstance(item, Ref) else item

    return fx.node.map_aggregate(arguments, rename)
