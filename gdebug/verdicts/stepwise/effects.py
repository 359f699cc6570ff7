"""Whose error matters to the outputs, behind a stage that loses precision.

A value's own error says little: a mask of -3000 hides the loss of all that is added to it. So the
exported graph is run with a few values computed the lossy graph's way, and its outputs measured.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gdebug.backend.executor import Handle
from gdebug.execution.evaluation import Evaluation, converted
from gdebug.graph.dependence import descendants
from gdebug.graph.sizes import is_float
from gdebug.progress import report
from gdebug.verdicts.criterion import Outputs
from gdebug.verdicts.stepwise.walk import Walk

_Key = tuple[bool, str]
"""Whether the value is the right graph's, and its name."""
_GROUPS, _FOLLOWED, _ONE_BY_ONE = 12, 3, 40
_KEPT_BYTES = 256 << 20


class _CycleError(Exception):
    """The matching of the two graphs contradicts their order."""


def effects(local: Walk, measure: Callable[[Outputs, Outputs], float]) -> dict[str, float]:
    """Exported value → the outputs' error if it alone is lossy. Of many values, only those in the
    groups with the largest effect. `local` is a finished walk that resynchronized."""
    hybrid = _Hybrid(local)
    rows = (local.rows[name] for name in hybrid.makers.values())
    suspects = [row.name for row in rows if row.verdict == "nonfinite" or row.absolute]
    expected, runs = hybrid.outputs(()), 0

    def effect(names: Sequence[str]) -> float:
        nonlocal runs
        report(f"Measuring whose error reaches the outputs: run {(runs := runs + 1)}")
        try:
            return measure(expected, hybrid.outputs(frozenset(names)))
        except _CycleError:
            return 0.0

    while len(suspects) > _ONE_BY_ONE:
        size = math.ceil(len(suspects) / _GROUPS)
        groups = [suspects[at : at + size] for at in range(0, len(suspects), size)]
        chosen = sorted(groups, key=effect, reverse=True)[:_FOLLOWED]
        suspects = [name for group in groups if group in chosen for name in group]
    return {name: effect([name]) for name in suspects}


class _Hybrid:
    def __init__(self, walk: Walk) -> None:
        self._sides: dict[bool, Evaluation] = {False: walk.left, True: walk.right}
        self._left, right = walk.left.graph, walk.right.graph
        self.makers = {
            row.name: name
            for name, row in walk.rows.items()
            if row.verdict not in ("shape", "dtype")
            and row.status != "not comparable"
            and name in right.producers
            and row.name in self._left.producers
            and (name not in right.constants or name in right.outputs)
            and not right.values[name].layout
        }
        """exported value → the right graph's"""
        self._origins = {name: origin for origin, name in self.makers.items()}
        self._kept: dict[_Key, Handle] = {}
        self._kept_bytes = 0

    def outputs(self, lossy: Collection[str]) -> dict[str, Any]:
        touched = descendants(self._left, lossy)

        def is_fixed(key: _Key) -> bool:
            return key[1] in self._sides[True].graph.constants if key[0] else key[1] not in touched

        ends = [(False, name) for name in self._left.outputs]
        plan = _in_order(
            ends, lambda key: [] if is_fixed(key) and key in self._kept else self._needs(key, lossy)
        )
        uses = Counter([*ends, *(need for needs in plan.values() for need in needs)])
        held: dict[_Key, Handle] = {}
        for key, needs in plan.items():
            if is_fixed(key) and key in self._kept:
                held[key] = self._kept[key]
                continue
            held[key] = self._compute(key, {need: held[need] for need in needs})
            size = held[key].nbytes if needs else 0  # a weight is only mapped
            if is_fixed(key) and self._kept_bytes + size <= _KEPT_BYTES:
                self._kept[key], self._kept_bytes = held[key], self._kept_bytes + size
            for need in needs:
                uses[need] -= 1
                if not uses[need]:
                    del held[need]
        return {key[1]: self._sides[False].executor.fetch(held[key]) for key in ends}

    def _needs(self, key: _Key, lossy: Collection[str]) -> list[_Key]:
        is_right, name = key
        if not is_right and name in lossy:
            return [(True, self.makers[name])]
        if is_right and name in self._origins and self._origins[name] not in lossy:
            return [(False, self._origins[name])]
        node = self._sides[is_right].graph.producers.get(name)
        return [(is_right, read) for read in node.reads] if node else []

    def _compute(self, key: _Key, given: Mapping[_Key, Handle]) -> Handle:
        is_right, name = key
        graph, executor = self._sides[is_right].graph, self._sides[is_right].executor
        for (is_of_right, _), handle in given.items():
            if is_of_right != is_right:
                dtype = graph.values[name].dtype
                if dtype is None or dtype == handle.dtype or not is_float(dtype):
                    return handle
                return converted(executor, handle, dtype)
        node = graph.producers.get(name)
        if node is None:
            return executor.given(graph, name)
        results = executor.run_node(node, {read: handle for (_, read), handle in given.items()})
        return results[node.writes.index(name)]


def _in_order(ends: list[_Key], needs_of: Callable[[_Key], list[_Key]]) -> dict[_Key, list[_Key]]:
    """Each value after those that it needs; depth first, so that few wait."""
    done: dict[_Key, list[_Key]] = {}
    begun: dict[_Key, list[_Key]] = {}
    stack = list(ends)
    while stack:
        key = stack[-1]
        if key in done or key in begun:
            done.setdefault(stack.pop(), begun.pop(key, []))
            continue
        begun[key] = needs_of(key)
        if any(need in begun for need in begun[key]):
            raise _CycleError
        stack += reversed(begun[key])
    return done
