"""The graph that a session runs, from the one that its provider was handed and what that took."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from gdebug.backends.onnx.ort.worker.settings import Assignment
from gdebug.backends.onnx.providers.matching import ON_CPU
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.partitions import Partitions, as_one, is_folded, runs_of, with_steps


@dataclass(frozen=True)
class Folded:
    graph: Graph
    compiled: Mapping[int, str]
    """ONNX Runtime's number for a group → its step"""


def fold(
    handed: Graph, groups: Mapping[str, int], provider: str, device: str, given: Sequence[str]
) -> Folded | None:
    """None if the groups cannot run one after another. `given` are the file's own nodes."""
    taken = {name for name, number in groups.items() if number != ON_CPU}
    first = {name: at for at, name in enumerate(dict.fromkeys((*given, *handed.by_name)))}
    held: dict[int, list[Node]] = {}
    for node in (node for node in handed.nodes if node.name in taken):
        held.setdefault(groups[node.name], []).append(node)
    compiled = {number: _step(handed, nodes, provider, number) for number, nodes in held.items()}
    rank = {step.name: len(first) + number for number, step in compiled.items()}
    steps = list(compiled.values())
    for node in (node for node in handed.nodes if node.name not in taken):
        inner = (n.name for body in node.subgraphs.values() for n in body.walk())
        rank[node.name] = first[node.name]
        steps.append(node if taken.isdisjoint(inner) else _delegated(node))
    try:
        ordered = _in_run_order(sorted(steps, key=lambda step: rank[step.name]))
    except CycleError:
        return None
    named = _numbered(handed, ordered, device)
    return Folded(
        with_steps(handed, list(named.values())),
        {number: named[step.name].name for number, step in compiled.items()},
    )


def fold_whole(handed: Graph, provider: str, device: str) -> Folded:
    """For a build that does not tell what its provider takes."""
    steps = [_step(handed, handed.nodes, provider, 0)] if handed.nodes else []
    return Folded(with_steps(handed, list(_numbered(handed, steps, device).values())), {})


def with_caveat(listed: Partitions, found: Assignment) -> Partitions:
    if found.groups is None:
        caveat = (
            f"This build does not tell which nodes {listed.device} takes, so all are shown there, "
            "though some or all may run on the CPU. ONNX Runtime tells from 1.24 on."
        )
    elif listed and all(part.is_fallback for part in listed):
        caveat = (
            f"Nothing was checked on {listed.device}: it takes no node of this model, and all run "
            "on the CPU."
        )
    else:
        return listed
    return replace(listed, caveat=caveat)


def _delegated(node: Node) -> Node:
    return replace(node, traits=node.traits | Trait.DELEGATED)


def _step(handed: Graph, nodes: Sequence[Node], provider: str, number: int) -> Node:
    """A node that is taken alone stays itself, as it does for a provider that compiles nothing."""
    return as_one(handed, nodes, f"\0{number}", provider) if nodes[1:] else _delegated(nodes[0])


def _in_run_order(steps: Sequence[Node]) -> list[Node]:
    """ONNX Runtime's default: depth first from the ends, and the highest index first."""
    makers = {name: at for at, step in enumerate(steps) for name in step.writes}
    needs = [sorted({makers[name] for name in step.reads if name in makers}) for step in steps]
    TopologicalSorter(dict(enumerate(needs))).prepare()
    needed = {at for need in needs for at in need}
    stack = [(at, False) for at in range(len(steps)) if at not in needed]
    seen, order = set(), []
    while stack:
        at, is_ready = stack.pop()
        if is_ready:
            order.append(steps[at])
        elif at not in seen:
            seen.add(at)
            stack += [(at, True), *((need, False) for need in needs[at] if need not in seen)]
    return order


def _numbered(handed: Graph, steps: Sequence[Node], device: str) -> dict[str, Node]:
    """By their names so far."""
    named = {step.name: step for step in steps}
    runs = runs_of(steps, lambda step: Trait.DELEGATED not in step.traits)
    for count, (step, *_) in enumerate((r for r in runs if Trait.DELEGATED in r[0].traits), 1):
        name = f"{device} {count}"
        while name in handed.by_name:
            name += "'"
        named[step.name] = replace(step, name=name) if is_folded(step) else step
    return named
