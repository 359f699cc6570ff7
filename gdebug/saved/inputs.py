"""The user's inputs as a tree of plain data, whose arrays are members of the archive."""

import hashlib
import json
import os
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gdebug.backend.request import OpenRequest
from gdebug.backends.arrays import MarkedArray, Marks, marks_of, read_file, to_array
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import InputError
from gdebug.saved.codec import decode
from gdebug.tensors.arrays import numpy_dtype

MOST_BYTES = 64 << 20
UNKNOWN = "unknown"
"""The digest of inputs that are no plain data. It matches nothing."""


@dataclass(frozen=True)
class Withheld:
    """Inputs that a file left out. Their digest goes on into the next file."""

    digest: str


def inputs_used(request: OpenRequest, now: Snapshot) -> Any:
    """What the results came from, in a form that `debug` takes again."""
    given = now.base.inputs.data
    return dict(now.exported.inputs.values) if request.is_onnx and given is not None else given


def flatten(inputs: Any) -> tuple[Any, dict[str, bytes], str | None]:
    """The tree, its members and a digest of both."""
    members: dict[str, bytes] = {}
    later: list[tuple[dict[str, Any], dict[str, Any]]] = []
    """Parts of the tree, with what they get after the digest: those of older files lack it."""
    seen: dict[int, tuple[str, Any]] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, os.PathLike) or (
            isinstance(item, str) and (item is inputs or os.path.isfile(item))
        ):
            item = read_file(item)
        if type(item) is float:
            return {"float": repr(item)}
        if item is None or type(item) in (bool, int, str):
            return {"value": item}
        if isinstance(item, Mapping) and not all(isinstance(key, str) for key in item):
            return {"pairs": [[visit(key), visit(item[key])] for key in item]}
        if isinstance(item, Mapping):
            return {"named": {str(key): visit(item[key]) for key in item}}
        if isinstance(item, list | tuple):
            branch = {"tuple" if isinstance(item, tuple) else "list": list(map(visit, item))}
            if hasattr(item, "_fields"):
                later.append((branch, {"fields": list(item._fields)}))
            return branch
        if not hasattr(item, "dtype"):
            raise TypeError(type(item).__name__)
        array = to_array(item)
        if array.dtype.kind in "OUS":
            return {"texts": np.asarray(np.frompyfunc(_text, 1, 1)(array), object).tolist()}
        name = f"inputs/{len(members)}.bin"
        members[name] = array.tobytes()
        leaf = {"member": name, "dtype": array.dtype.name, "shape": [*array.shape], **_order(item)}
        if (first := seen.setdefault(id(item), (name, item))[0]) != name:
            later.append((leaf, {"same_as": first}))
        if (marks := marks_of(item)) != Marks():
            later.append((leaf, {"marks": json.loads(json.dumps(asdict(marks)))}))
        return leaf

    if isinstance(inputs, Withheld):
        return None, {}, inputs.digest
    if inputs is None:
        return None, {}, None
    try:
        tree = visit(inputs)
    except (TypeError, RuntimeError, InputError):  # a class of the user's own, or no data
        return None, {}, UNKNOWN
    digest = hashlib.sha256(b"".join([json.dumps(tree).encode(), *members.values()]))
    for part, more in later:
        part.update(more)
    return tree, members, digest.hexdigest()


def _text(item: Any) -> str:
    return item.decode() if isinstance(item, bytes) else str(item)


def _order(item: Any) -> dict[str, list[int]]:
    """A tensor's axes from the outermost in memory, such as channels last. It chooses kernels."""
    if isinstance(item, MarkedArray) and not item.flags.c_contiguous:
        return {"order": sorted(range(item.ndim), key=lambda axis: -item.strides[axis])}
    if not hasattr(item, "is_contiguous") or item.is_contiguous():
        return {}
    return {"order": sorted(range(item.ndim), key=lambda axis: -item.stride(axis))}


def restore(tree: Any, read: Callable[[str], bytes], made: dict[str, Any] | None = None) -> Any:
    """`made` has the arrays so far, by member: one that was given twice comes back as one."""
    made = {} if made is None else made
    if "named" in tree:
        return {key: restore(item, read, made) for key, item in tree["named"].items()}
    if "pairs" in tree:
        return {restore(key, read, made): restore(item, read, made) for key, item in tree["pairs"]}
    if "fields" in tree:  # no class is imported for a file
        kind: Any = namedtuple("Inputs", tree["fields"], rename=True)  # type: ignore[misc]
        return kind(*(restore(item, read, made) for item in tree["tuple"]))
    for key, collect in (("tuple", tuple), ("list", list)):
        if key in tree:
            return collect(restore(item, read, made) for item in tree[key])
    if "texts" in tree:
        return np.array(tree["texts"], object)
    if "same_as" in tree:
        return made[tree["same_as"]]
    if "member" in tree:
        array = np.frombuffer(read(tree["member"]), numpy_dtype(tree["dtype"]))
        order = tree.get("order", range(len(tree["shape"])))
        array = array.reshape(tree["shape"]).transpose(order).copy().transpose(np.argsort(order))
        if "marks" in tree or "order" in tree:
            array = tensor = array.view(MarkedArray)
            tensor.marks = decode(Marks, tree.get("marks", {}))
        return made.setdefault(tree["member"], array)
    return float(tree["float"]) if "float" in tree else tree["value"]
