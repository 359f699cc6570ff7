"""Taking the user's content for a value: only where it has an effect, and only if it fits."""

from typing import Any

import numpy as np

from gdebug.backend.executor import Handle
from gdebug.errors import UsageError
from gdebug.execution.playhead import Playhead
from gdebug.graph.model import Graph, Node
from gdebug.graph.partitions import hiding_hint
from gdebug.tensors.arrays import Array, dtype_name, is_integral, numpy_dtype


def why_fixed(head: Playhead, name: str) -> str | None:
    """Why replacing this value here would do nothing, or not what it seems to."""
    frames = head.state.frames
    for frame in frames:
        if (maker := frame.graph.producers.get(name)) in frame.graph.nodes[frame.index :]:
            return f'"{name}" is not computed yet: goto("{maker.name}") runs its node.'
    if not any(head.history.machine.readers(frames, name)):
        graph = frames[-1].graph
        hint = hiding_hint(graph) * (name not in graph.consumers and name in graph.constants)
        return f'No later node reads "{name}".{hint or " Go back to before its last use."}'
    if writer := _write_through_alias(frames[-1].graph, frames[-1].index, name):
        return (
            f'"{name}" shares its storage with another value, and "{writer.name}" is yet to write '
            "to it. A new content would part them: replace it after that node."
        )
    return None


def _write_through_alias(graph: Graph, start: int, name: str) -> Node | None:
    """A later node that writes to this value and to an alias of it that exists already."""
    base, views = graph.bases.get(name, name), {name}
    same = {base, *(value for value, owner in graph.bases.items() if owner == base)}
    makers = {graph.producers.get(value) for value in same}
    for node in filter(makers.__contains__, graph.nodes[start:]):
        aliases = {n: of for n in node.writes if (of := graph.values[n].alias_of) in same}
        if len({of in views for of in aliases.values()}) > 1:
            return node
        views.update(n for n, of in aliases.items() if of in views)
    return None


def fitted(name: str, data: Any, old: Handle) -> Any:
    """`data` in the old value's type. A scalar fills its shape."""
    if old.shape is None:
        return data
    try:
        given = _as_array(data)
        with np.errstate(all="ignore"):
            stored = _stored(given, numpy_dtype(old.dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f'"{name}" is {old.dtype} and cannot take that: {error}') from None
    return np.array(np.broadcast_to(stored, old.shape) if stored.ndim == 0 else stored, order="C")


def _as_array(data: Any) -> Array:
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() and data.element_size() < 4 else data
    array = np.asarray(data)
    # numpy rounds a list of mixed integers and floats, or of signed and very large ones.
    is_rounded = isinstance(data, list | tuple) and array.dtype.kind == "f"
    return np.asarray(data, object) if is_rounded else array


def _stored(given: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return given.astype(dtype)
    if given.dtype.kind == "c" and dtype.kind != "c":
        _refuse(given, given.imag != 0, "is not real")
        given = given.real
    if given.dtype.kind == "O":
        _refuse(given, np.equal(given, None), "is not a number")  # type: ignore[call-overload]
    wide: Array = given.astype(np.complex128 if dtype.kind == "c" else np.float64)
    if is_integral(np.empty(0, dtype)):
        low, high = (0, 1) if dtype.kind == "b" else _integer_range(dtype)
        _refuse(given, ~np.isfinite(wide) | (wide != np.round(wide)), "is not a whole number")
        exact = given if given.dtype.kind in "iuO" else wide
        ends = [int(end) for end in (exact.min(), exact.max())] if exact.size else []
        if outside := [end for end in ends if not low <= end <= high]:
            raise ValueError(f"{outside[0]} is not from {low} to {high}.")
        return exact.astype(dtype if dtype.kind in "iub" else np.int64).astype(dtype)
    stored = wide.astype(dtype)
    back = stored.astype(wide.dtype)
    lost = (np.isnan(back) != np.isnan(wide)) | (np.isinf(back) != np.isinf(wide))
    _refuse(given, lost, "is beyond its range")
    # No rounding is coarser than this. In an array, numbers near 0 may vanish beside the others.
    error = np.abs(back - wide)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    _refuse(given, error > scale / 3, "is beyond its range")
    return stored


def _integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    kind, _, bits = dtype_name(np.empty(0, dtype)).partition("int")
    count = 1 << int(bits)
    return (0, count - 1) if kind == "u" else (-count // 2, count // 2 - 1)


def _refuse(given: Array, wrong: Any, why: str) -> None:
    if np.any(wrong):
        raise ValueError(f"{given[wrong].flat[0]} {why}.")
