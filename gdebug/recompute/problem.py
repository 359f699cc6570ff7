"""A training step reduced to numbers: steps, and the buffers that its forward pass makes."""

from dataclasses import dataclass, replace

from gdebug.graph.model import Graph, Node
from gdebug.memory.liveness import liveness

NEVER = 1 << 40


@dataclass(frozen=True)
class Problem:
    """Lists by step, then lists by buffer. Views of forward values take no step."""

    nodes: list[Node]
    allocates: list[int]
    frees: list[int]
    """Bytes of backward buffers that are read for the last time."""
    made: list[list[int]]
    reads: list[list[int]]
    """Of the forward steps that make a buffer."""
    names: list[str]
    size: list[int]
    maker: list[int]
    readers: list[list[int]]
    """The forward steps that read it and could be repeated."""
    forward_end: list[int]
    first_use: list[int]
    """In the backward pass; NEVER if there is none."""
    last_use: list[int]
    droppable: list[bool]


def adding_gradients(graph: Graph) -> Graph:
    """The step in which each gradient is added to an earlier one, and then freed."""
    added = {graph.bases.get(name, name) for name in graph.outputs[1:]}

    def changed(node: Node) -> Node:
        if node.op == "gradient":  # to be added, it need not be copied into the parameter's layout
            node = replace(node, scratch_bytes=0)
        if added.isdisjoint(node.holds):
            return node
        return replace(node, holds=tuple(name for name in node.holds if name not in added))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)), outputs=graph.outputs[:1])


def problem_of(graph: Graph) -> Problem:
    assert graph.training is not None
    sizes = {name: value.nbytes for name, value in graph.values.items()}
    lives = {b.name: b for b in liveness(graph, sizes).buffers if b.name in graph.producers}
    is_forward = {name: graph.producers[name].phase == "forward" for name in lives}
    names = [name for name in lives if is_forward[name]]
    number = {name: at for at, name in enumerate(names)}
    outputs = {graph.bases.get(name, name) for name in graph.outputs}
    found = Problem(
        [], [], [], [], [],
        names,
        [lives[name].nbytes for name in names],
        [], [[] for _ in names], [0] * len(names), [NEVER] * len(names), [-1] * len(names), [],
    )  # fmt: skip
    ends: dict[str, int] = {}
    for node in graph.nodes:
        own = [name for name in node.writes if name in lives]
        touched = dict.fromkeys(graph.bases.get(name, name) for name in node.reads + node.writes)
        step, reads = len(found.nodes), [number[n] for n in touched if n in number and n not in own]
        if not own and not node.scratch_bytes and _only_passes_on(graph, node, reads, found):
            continue
        holds = [graph.bases.get(name, name) for name in node.holds]
        touched |= dict.fromkeys(holds)
        found.nodes.append(node)
        found.allocates.append(sum(lives[name].nbytes for name in own))
        found.made.append([number[name] for name in own if name in number])
        found.reads.append(reads if found.made[step] else [])
        ends.update({name: step for name in touched if name in lives and name not in number})
        is_pure = all(graph.bases[name] == name for name in node.writes)
        for buffer in found.made[step]:
            found.maker.append(step)
            is_pinned = names[buffer] in graph.training.pinned or names[buffer] in outputs
            found.droppable.append(is_pure and not is_pinned)
        for buffer in found.reads[step]:
            found.readers[buffer].append(step)
        for buffer in reads + found.made[step] + [number[n] for n in holds if n in number]:
            if node.phase == "forward":
                found.forward_end[buffer] = step
            else:
                found.first_use[buffer] = min(found.first_use[buffer], step)
                found.last_use[buffer] = step
    found.frees.extend([0] * len(found.nodes))
    for name, step in ends.items():
        found.frees[step] += 0 if name in outputs else lives[name].nbytes
    for buffer in (number[name] for name in outputs if name in number):
        found.last_use[buffer] = len(found.nodes) - 1
        found.first_use[buffer] = min(found.first_use[buffer], len(found.nodes) - 1)
    return found


def _only_passes_on(graph: Graph, node: Node, reads: list[int], found: Problem) -> bool:
    """A view whose result is read later moves no buffer's end, unless it sets off a repeat."""
    is_view = all(graph.bases[name] != name for name in node.writes) and len(node.reads) == 1
    is_read = any(name in graph.consumers for name in node.writes)
    is_first = node.phase != "forward" and any(found.first_use[at] == NEVER for at in reads)
    return is_view and is_read and not is_first and not node.holds
