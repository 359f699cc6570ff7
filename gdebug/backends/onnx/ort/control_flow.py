"""If, Loop and Scan, one run of a body at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gdebug.backend.executor import BodyCall, Executor, Handle
from gdebug.errors import RunError
from gdebug.graph.model import Node

Next = BodyCall | Sequence[Handle] | None
"""A body to run, the node's results, or None if the node has to run as a whole."""


def next_body(
    executor: Executor,
    node: Node,
    values: Mapping[str, Handle],
    last: BodyCall | None,
    results: Sequence[Handle],
    opset: int,
) -> Next:
    inputs = [values.get(name) for name in node.inputs]
    if node.domain == "" and node.op == "If":
        holds = _single(executor, values[node.inputs[0]], "bool", "condition")
        return results if last else BodyCall("then_branch" if holds else "else_branch", ())
    if node.domain == "" and node.op == "Loop":
        return _loop(executor, node, inputs, last, results)
    if node.domain == "" and node.op == "Scan" and opset > 8:
        return _scan(executor, node, inputs, last, results)
    return None


def _loop(
    executor: Executor, node: Node, inputs: list[Any], last: BodyCall | None, results: Sequence[Any]
) -> Next:
    limit, condition, *state = inputs + [None] * (2 - len(inputs))
    iteration, collected = 0, None
    if last is not None:
        iteration = (last.iteration or 0) + 1
        condition, *rest = results
        state, row = rest[: len(state)], rest[len(state) :]
        collected = (last.carry, row) if row else None
    more = limit is None or iteration < _single(executor, limit, "int64", "trip count")
    if more and (condition is None or _single(executor, condition, "bool", "condition")):
        body = node.subgraphs["body"]
        shapes = [(1,) * bool(body.values[name].shape) for name in body.inputs[:2]]
        counter = executor.put(np.full(shapes[0], iteration, np.int64))
        going = executor.put(np.full(shapes[1], True))
        return BodyCall("body", (counter, going, *state), iteration, collected)
    if last is None:
        return None
    return [*state, *(executor.put(_stacked(rows, 0)) for rows in _columns(executor, collected))]


def _scan(
    executor: Executor, node: Node, inputs: list[Any], last: BodyCall | None, results: Sequence[Any]
) -> Next:
    def settings(name: str, count: int) -> list[int]:
        return list(node.attributes.get(name) or [0] * count)

    count = node.attributes["num_scan_inputs"]
    state, scanned = inputs[:-count], inputs[-count:]
    axes = settings("scan_input_axes", count)
    iteration, collected = 0, None
    if last is not None:
        iteration = (last.iteration or 0) + 1
        state, collected = list(results[: len(state)]), (last.carry, results[len(state) :])
    if iteration < _scan_length(scanned, axes):
        backwards = settings("scan_input_directions", count)
        rows = [
            executor.put(
                np.asarray(executor.fetch(whole).take(~iteration if back else iteration, axis))
            )
            for whole, axis, back in zip(scanned, axes, backwards, strict=True)
        ]
        cuts = tuple(zip(rows, scanned, strict=True))
        return BodyCall("body", (*state, *rows), iteration, collected, cuts)
    if last is None:
        return None
    columns = _columns(executor, collected)
    ways = (settings(f"scan_output_{what}", len(columns)) for what in ("axes", "directions"))
    return state + [
        executor.put(_stacked(rows[::-1] if back else rows, axis))
        for rows, axis, back in zip(columns, *ways, strict=True)
    ]


def _single(executor: Executor, handle: Handle, dtype: str, what: str) -> int:
    if handle.dtype != dtype or handle.shape is None or math.prod(handle.shape) != 1:
        raise RunError(f"Its {what} must be a single {dtype}.")
    return int(executor.fetch(handle).item())


def _scan_length(scanned: Sequence[Handle], axes: Sequence[int]) -> int:
    shapes = [handle.shape or () for handle in scanned]
    pairs = zip(shapes, axes, strict=True)
    lengths = {shape[axis] if -len(shape) <= axis < len(shape) else -1 for shape, axis in pairs}
    if len(lengths) > 1 or -1 in lengths:
        raise RunError(f"Its scan inputs must have the axes {list(axes)}, all of one length.")
    return lengths.pop()


def _stacked(rows: Sequence[Any], axis: int) -> Any:
    shapes = {getattr(row, "shape", None) for row in rows}
    if len(shapes) > 1 or None in shapes:
        raise RunError("A scan output must be a tensor of the same shape in every iteration.")
    if not -rows[0].ndim - 1 <= axis <= rows[0].ndim:
        raise RunError(f"A scan output of rank {rows[0].ndim + 1} has no axis {axis}.")
    return np.stack(rows, axis)


def _columns(executor: Executor, collected: Any) -> list[Sequence[Any]]:
    """Each scan output's arrays, from the linked list that the iterations built."""
    rows = []
    while collected is not None:
        collected, row = collected
        rows.append([executor.fetch(handle) for handle in row])
    return list(zip(*reversed(rows), strict=True))
