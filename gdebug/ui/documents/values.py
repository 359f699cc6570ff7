"""One value of a run, on its way to the inspector and back."""

from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from gdebug.errors import UsageError
from gdebug.execution.stepper import Run
from gdebug.graph.model import Graph, Value
from gdebug.tables import plain
from gdebug.ui.protocol.values import InspectedDoc, WindowRequest

_SAFE = 2**53 - 1
"""JavaScript rounds integers beyond this."""


def inspected_document(
    run: Run, name: str, node: str | None, request: WindowRequest
) -> InspectedDoc | None:
    """`node` tells which is meant, where two bodies each have a value of that name."""
    try:
        standing = run.standing(name)
    except UsageError:
        return None
    path = _bodies_around(run.graph, node or "")
    if path is not None and path[: len(standing.bodies)] != standing.bodies:
        return None
    graph = run.graph
    for owner, key in standing.bodies:
        graph = graph.by_name[owner].subgraphs[key]
    stated = graph.values.get(name)
    if stated and stated.layout and stated.origin:
        name = stated.origin  # read in the exported graph's order, not the runtime's
    summary = run.summary(name)
    found = {
        "summary": summary.to_dict(),
        "is_misstated": _is_misstated(stated, summary.dtype, summary.shape),
        "window": asdict(run.window(name, **request)),
        "standing": asdict(standing),
    }
    return msgspec.convert(_exact(plain(found)), InspectedDoc)


def _is_misstated(value: Value | None, dtype: str, sizes: Sequence[int] | None) -> bool:
    if value is None or value.layout or value.nbytes is None or sizes is None:
        return False
    return (value.dtype, value.sizes) != (dtype, tuple(sizes))


def _bodies_around(graph: Graph, name: str) -> tuple[tuple[str, str], ...] | None:
    for node in graph.nodes:
        for key, body in node.subgraphs.items():
            if (inner := _bodies_around(body, name)) is not None:
                return (node.name, key), *inner
    return () if name in graph.by_name else None


def _exact(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _exact(item) for key, item in data.items()}
    if isinstance(data, list):
        return list(map(_exact, data))
    return str(data) if isinstance(data, int) and abs(data) > _SAFE else data


def parse_number(text: str) -> bool | int | float:
    """What the user typed, with no digit of an integer lost."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    try:
        exact = Decimal(word)
        rounded = float(exact)
    except (InvalidOperation, ValueError):
        raise UsageError(
            f'"{text}" is not a number. From Python: run.replace(name, array).'
        ) from None
    if not exact.is_finite() or exact == rounded:
        return rounded
    if rounded == 0 or not Decimal(rounded).is_finite():
        raise UsageError(f"{text} is beyond the range of every type.")
    is_integer = exact == exact.to_integral_value() and abs(rounded) <= 2**64
    return int(exact) if is_integer else rounded
