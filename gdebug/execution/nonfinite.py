"""Where a NaN or Inf begins, and telling a fault from those that a model holds on purpose."""

import math
from collections.abc import Callable, Mapping, Sequence

from gdebug.backend.executor import Handle
from gdebug.execution.isolation import isolated
from gdebug.execution.machine import NodeError
from gdebug.execution.playhead import Playhead
from gdebug.graph.model import Graph, Node, Trait
from gdebug.tensors.summary import Nonfinite

Counts = dict[str, int]
"""Of "NaN", "+Inf" and "-Inf", those that a value has."""
Given = tuple[str, str] | None
"""The role and the name of a value that the model was given."""
Hop = tuple[Node, Mapping[str, Handle], str, str]
"""A node on the way to an output: what it touched, the input followed, and the result."""
_MOST_RERUNS = 256


def _kinds(found: Nonfinite) -> Counts:
    return {kind: n for kind, n in zip(("NaN", "+Inf", "-Inf"), found, strict=True) if n}


def _count(head: Playhead, handle: Handle) -> Counts:
    return _kinds(head.history.machine.executor.nonfinite(handle))


def _given(head: Playhead, handle: Handle) -> Given:
    if found := head.history.machine.given_as(handle):
        graph, name = found
        return "input" if name in graph.inputs else "weight", name
    return None


def fresh_nonfinite(
    graph: Graph,
    node: Node,
    count: Callable[[str], Nonfinite],
    given: Callable[[str], Given] = lambda _: None,
) -> dict[str, str]:
    """The node's results in which a NaN or Inf begins, each with a description.

    Each kind counts apart, so a mask's -inf among the inputs does not excuse a NaN.
    """
    found: dict[str, str] = {}
    states_inf = Trait.FILLS in node.traits
    for name in () if states_inf and Trait.MASKS not in node.traits else node.writes:
        made = _kinds(count(name))
        if not made or (made.keys() == {"-Inf"} and _is_mask(graph, name)):
            continue
        fed = {read: _kinds(count(read)) for read in node.reads}
        for kind, n in made.items():
            if (kind == "NaN" or not states_inf) and (cause := _cause(kind, fed, given)):
                found.setdefault(name, f'"{name}" has {n:,} {kind}, {cause}')
    return found


def _cause(kind: str, fed: Mapping[str, Counts], given: Callable[[str], Given]) -> str | None:
    """None if the node only passes on what an earlier node, or a constant, has."""
    holders = [(read, kind) for read, counts in fed.items() if kind in counts]
    others = [(read, other) for read, counts in fed.items() for other in counts if other != "NaN"]
    if not holders and not others:
        return "and no input has any" if any(fed.values()) else "and its inputs are finite"
    sources = [(given(read), read, has) for read, has in holders or others]
    if holders or kind == "-Inf":
        roles = ("input", "weight") if kind == "NaN" else ("input",)
        if not all(source and source[0] in roles for source, _, _ in sources):
            return None
    source, read, has = sources[0]
    where = f'the {source[0]} "{source[1]}"' if source else f'"{read}"'
    return f"from {where}" if has == kind else f"from the {has} in {where}"


def fresh_in_last_node(head: Playhead) -> dict[str, str]:
    state, executor = head.state, head.history.machine.executor
    assert state.node is not None
    return fresh_nonfinite(
        state.frames[-1].graph,
        state.node,
        lambda name: executor.nonfinite(state.touched[name]),
        lambda name: _given(head, state.touched[name]),
    )


def is_harmless(head: Playhead, name: str) -> bool:
    """Whether the model masks or replaces this value's NaN and Inf before they can do harm.

    It runs ahead to see. They do harm in an output, in a product, and in any other node that turns
    them into ordinary numbers.
    """
    state, position = head.state, head.position
    graph, carried = state.frames[-1].graph, {name: set(_count(head, state.touched[name]))}
    depth, is_replaced, alone = len(state.frames), False, {name: state.touched[name]}
    while carried := {n: kinds for n, kinds in carried.items() if n in state.frames[-1].values}:
        if not carried.keys().isdisjoint(graph.outputs):
            return False
        try:
            state, position = head.history.after(position, state, enter=False), position + 1
        except NodeError:
            return False
        node = state.node
        assert node is not None and len(state.frames) == depth
        reads = node.reads[:1] if Trait.CASTS in node.traits else node.reads
        kinds = {kind for read in reads for kind in carried.get(read, ())}
        if not kinds or Trait.TESTS_NAN in node.traits:
            continue
        if kinds == {"-Inf"} and Trait.SOFTMAX in node.traits:
            is_replaced = True
            continue
        alone = {name: alone[name] for name in carried}
        alone |= isolated(head.history.machine.executor, node, state.touched, alone)
        made = {write: set(_count(head, alone[write])) for write in node.writes}
        if Trait.SELECTS in node.traits:
            made, is_replaced = {write: found & kinds for write, found in made.items()}, True
        elif node.traits & (Trait.MULTIPLIES | Trait.CONVOLVES) or not any(made.values()):
            return False
        carried |= {write: found for write, found in made.items() if found}
    return is_replaced


def _is_mask(graph: Graph, name: str) -> bool:
    """Whether every path from this value ends in a softmax, which turns -inf into 0."""
    stack, seen = [name], {name}
    while stack:
        value = stack.pop()
        if value in graph.outputs or value not in graph.consumers:
            return False
        for user in graph.consumers[value]:
            if not user.traits & (Trait.SOFTMAX | Trait.MASKS):
                return False
            fresh = (
                [] if Trait.SOFTMAX in user.traits else [v for v in user.writes if v not in seen]
            )
            seen.update(fresh)
            stack += fresh
    return True


def nonfinite_output(head: Playhead) -> str | None:
    """At the end of a run: the first output that has a NaN or Inf, and where that came from."""
    frame, machine = head.state.frames[0], head.history.machine
    handles = {name: machine.read(frame, name) for name in frame.graph.outputs}
    counts = {name: _count(head, handle) for name, handle in handles.items()}
    bad = sorted((name for name in counts if counts[name]), key=lambda n: "NaN" not in counts[n])
    if not bad:
        return None
    kind, count = next(iter(counts[bad[0]].items()))
    origin = _origin(head, bad[0], handles[bad[0]], kind)
    more = f" ({len(bad):,} outputs have NaN or Inf)" if len(bad) > 1 else ""
    others = " and ".join(f"{n:,} {other}" for other, n in counts[bad[0]].items() if other != kind)
    more += f". It has {others} too" if others else ""
    return f'The output "{bad[0]}" has {count:,} {kind}, from {origin}{more}'


def _origin(head: Playhead, name: str, handle: Handle, kind: str) -> str:
    """Follow one kind back through the nodes that only passed it on."""
    history, story, first, passers = head.history, "", kind, list[Node]()
    put = [new for by_name in history.machine.replacements.values() for new in by_name.values()]
    way = _WayBack(head)
    for position in range(head.position, 0, -1):
        node, moment, *_ = history.steps[position - 1]
        if name not in node.outputs or len(moment) > 1:
            continue
        if handle in put:
            break
        touched = history.at(position).touched
        fed = {read: _count(head, touched[read]) for read in node.reads}
        same = [(read, kind) for read in fed if kind in fed[read]]
        others = [(read, has) for read in fed for has in fed[read] if has != "NaN"]
        if not same and (not others or Trait.FILLS in node.traits):
            source = ("the body of " if node.subgraphs else "") + _described(node)
            return _told(story, passers, first, kind) + source
        name, has = way.choose(node, touched, name, same or others)
        if same or not (story or kind == "NaN"):  # a change of sign alone is no cause
            passers.append(node)
        else:
            story = f"{_told(story, passers, first, kind)}{_described(node)}, which read {has} "
            passers = []
        handle, kind = touched[name], has
    role, name = _given(head, handle) or ("replaced value", name)
    is_far = role == "weight" and len(passers) > (not story)
    reader = f", which {_described(passers[-1])} reads" if is_far else ""
    return f'{_told(story, passers, first, kind)}the {role} "{name}"{reader}'


def _described(node: Node) -> str:
    return f'the {node.op} node "{node.name}"' + (f" at {node.source}" if node.source else "")


def _told(story: str, passers: Sequence[Node], first: str, kind: str) -> str:
    """What goes before the next cause. `passers` lie between it and the last that was named."""
    if story:
        return story + ("that came from " if passers else "from ")
    return "" if kind == first else f"the {kind} of "


class _WayBack:
    """Where several inputs have NaN or Inf, a later node may have masked those of some."""

    def __init__(self, head: Playhead) -> None:
        self._head, self._reruns = head, _MOST_RERUNS
        self._hops: list[Hop] = []
        """From the last node that masked any, backwards."""

    def choose(
        self,
        node: Node,
        touched: Mapping[str, Handle],
        result: str,
        inputs: Sequence[tuple[str, str]],
    ) -> tuple[str, str]:
        """Of these inputs and their kinds, the first whose own get through to the output."""
        share = self._share(touched[result])
        masks = Trait.SELECTS in node.traits or any(
            self._share(touched[read]) > share for read, _ in inputs
        )
        if not (masks or self._hops) or len(self._hops) >= self._reruns:
            self._hops.clear()
            return inputs[0]
        reaching = (it for it in inputs if self._gets_through((node, touched, it[0], result)))
        chosen = next(reaching, inputs[0]) if len(inputs) > 1 else inputs[0]
        self._hops.append((node, touched, chosen[0], result))
        return chosen

    def _share(self, handle: Handle) -> float:
        return sum(_count(self._head, handle).values()) / max(math.prod(handle.shape or ()), 1)

    def _gets_through(self, first: Hop) -> bool:
        executor, value = self._head.history.machine.executor, first[1][first[2]]
        for node, touched, read, result in (first, *reversed(self._hops)):
            self._reruns -= 1
            value = isolated(executor, node, touched, {read: value})[result]
        return bool(_count(self._head, value))
