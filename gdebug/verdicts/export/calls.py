"""The results of eager mode's calls, matched with the exported graph's values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gdebug.backend.reference import CallResult
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.graph.model import Graph, Node
from gdebug.tensors.sketch import sketch
from gdebug.verdicts.eager import ExportCheck


def _is_from(node: Node, call: CallResult) -> bool:
    return node.source is None or (node.source.file, node.source.line) in call.lines


def _at(check: ExportCheck, node: Node, call: CallResult | None) -> ExportCheck:
    found = replace(check, module=".".join(node.scope), node=node.name)
    if call is None:
        return found
    line = None if str(call.source) == str(node.source) else call.source
    return replace(found, call=call.name, line=line)


class MatchedCalls:
    """Each eager result against the graph's values of the same dtype and shape."""

    def __init__(
        self, subject: Subject, calls: Sequence[CallResult], bounds: Mapping[str, float]
    ) -> None:
        self._graph: Graph = subject.exported.graph
        self._calls = calls
        self._equals: dict[str, list[int]] = {}
        """For each value that may be some call's result: the calls whose result it equals."""
        self._distances: list[dict[str, float]] = [{} for _ in calls]
        """For each call: the values of its module that may be its result, but equal that of no
        call on their own line."""
        alike: dict[object, list[int]] = {}
        in_scope: dict[object, list[int]] = {}
        for at, call in enumerate(calls):
            if not call.only_decides:
                same = alike.setdefault(call.kind, [])
                in_scope.setdefault((call.kind, call.scope), []).append(len(same))
                same.append(at)
        sketches = {kind: np.stack([calls[at].sketch for at in alike[kind]]) for kind in alike}
        needed = {node.name for node in ancestors(self._graph, self._graph.outputs)}
        names = [n for n, by in self._graph.producers.items() if by.name in needed and n in bounds]
        evaluation = Evaluation(self._graph, subject.executor(self._graph), names)
        for name in names:
            handle, node = evaluation.take(name), self._graph.producers[name]
            scope = ".".join(node.scope)
            if places := alike.get(kind := (handle.dtype, handle.shape)):
                eager, own = sketches[kind], sketch(evaluation.executor.fetch(handle))
                gaps, sizes = (np.linalg.norm(each, axis=1) for each in (eager - own, eager))
                near = np.flatnonzero(gaps <= bounds[name] * sizes)
                self._equals[name] = [places[at] for at in near]
                is_its_own = any(_is_from(node, calls[at]) for at in self._equals[name])
                for at in () if is_its_own else in_scope.get((kind, scope), ()):
                    self._distances[places[at]][name] = gaps[at]
        self._matched = {at for equal in self._equals.values() for at in equal}
        self._stand_ins = {name for distances in self._distances for name in distances}

    def first_fault(self, check: ExportCheck) -> ExportCheck | None:
        """A difference that a later call undoes, as a shift before a softmax, comes last."""
        producers = self._graph.producers
        returned = [at for at, call in enumerate(self._calls) if call.is_returned]
        lasting = self._unmatched_behind(returned)
        for at in lasting or range(len(self._calls)):
            call = self._calls[at]
            own = {n: gap for n, gap in self._distances[at].items() if _is_from(producers[n], call)}
            if own and at not in self._matched:
                value = min(own, key=own.__getitem__)
                earlier = self._earlier(check, value, call.reads, self._feeding(value))
                return earlier or _at(check, producers[value], call)
        return self._earlier(check, check.output, returned, [])

    def _earlier(
        self, check: ExportCheck, value: str, reads: Sequence[int], fed: Collection[str]
    ) -> ExportCheck | None:
        """With the place at which the sides parted, if eager mode's `reads` are not what the graph
        was `fed` on the way to `value`, or if the graph took a line of its own."""
        strays = [node for node in self._unmatched_before(value) if self._is_stray(node)]
        if own := [node for node in strays if not any(_is_from(node, c) for c in self._calls)]:
            return _at(check, own[0], None)
        unfed = set(reads).difference(at for name in fed for at in self._equals.get(name, ()))
        if not unfed:
            return None
        behind = {node.name for name in fed for node in self._unmatched_before(name)}
        if earlier := [node for node in strays if node.name in behind]:
            return _at(check, earlier[0], None)
        lost = (at for at in sorted(unfed) if fed and self._calls[at].writes)
        lacking = (self._calls[at] for at in (*self._unmatched_behind(reads), *lost))
        if call := next((call for call in lacking if call.alters and call.source), None):
            return replace(check, module=call.scope, call=call.name, lacking=call.source)
        return None

    def _is_stray(self, node: Node) -> bool:
        """Its result equals none of eager mode's, and has the form of one that its module gave, or
        of its own input."""
        values = self._graph.values
        read = (values[name] for name in node.reads if name not in self._graph.constants)
        forms = {(value.dtype, value.sizes) for value in read}
        return any(
            name in self._stand_ins or (values[name].dtype, values[name].sizes) in forms
            for name in node.writes
            if self._equals.get(name) == [] and name not in self._graph.constants
        )

    def _unmatched_behind(self, ends: Iterable[int]) -> list[int]:
        """These calls and those that lead to them, as far as the graph has no equal. In order."""
        reached = set(ends) - self._matched
        for at in reversed(range(max(reached, default=-1) + 1)):
            if at in reached:
                reached.update(set(self._calls[at].reads) - self._matched)
        return sorted(reached)

    def _unmatched_before(self, value: str) -> list[Node]:
        """The same for a value of the graph."""
        return self._nodes_before(value, lambda _node: True)

    def _feeding(self, value: str) -> set[str]:
        """What the nodes read that stand for one call together."""
        last = self._graph.producers[value]
        own = self._nodes_before(value, lambda n: (n.source, n.scope) == (last.source, last.scope))
        made = {name for node in own for name in node.writes if not self._equals.get(name)}
        return {name for node in own for name in node.reads} - made

    def _nodes_before(self, value: str, passes: Callable[[Node], bool]) -> list[Node]:
        reached, queue = set[str](), [value]
        for name in queue:
            node = self._graph.producers.get(name)
            if node and node.name not in reached and not self._equals.get(name) and passes(node):
                reached.add(node.name)
                queue += node.reads
        return [node for node in self._graph.nodes if node.name in reached]
