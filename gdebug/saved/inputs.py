"""The user's inputs as a tree of plain data, whose arrays are members of the archive."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gdebug.backends.arrays import read_file, to_array
from gdebug.errors import InputError
from gdebug.tensors.arrays import numpy_dtype

MOST_BYTES = 64 << 20
UNKNOWN = "unknown"
"""The digest of inputs that are no plain data. It matches nothing."""


def flatten(inputs: Any) -> tuple[Any, dict[str, bytes], str | None]:
    """The tree, its members and a digest of both."""
    members: dict[str, bytes] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, os.PathLike) or (
            isinstance(item, str) and (item is inputs or os.path.isfile(item))
        ):
            item = read_file(item)
        if type(item) is float:
            return {"float": repr(item)}
        if item is None or type(item) in (bool, int, str):
            return {"value": item}
        if isinstance(item, Mapping):
            return {"named": {str(key): visit(item[key]) for key in item}}
        if isinstance(item, list | tuple):
            return {"tuple" if isinstance(item, tuple) else "list": list(map(visit, item))}
        if not hasattr(item, "dtype"):
            raise TypeError(type(item).__name__)
        array = to_array(item)
        if array.dtype.kind in "OUS":
            return {"texts": array.astype(str).tolist()}
        name = f"inputs/{len(members)}.bin"
        members[name] = array.tobytes()
        return {"member": name, "dtype": array.dtype.name, "shape": list(array.shape)}

    if inputs is None:
        return None, {}, None
    try:
        tree = visit(inputs)
    except (TypeError, RuntimeError, InputError):  # a class of the user's own, or no data
        return None, {}, UNKNOWN
    digest = hashlib.sha256(b"".join([json.dumps(tree).encode(), *members.values()]))
    return tree, members, digest.hexdigest()


def restore(tree: Any, read: Callable[[str], bytes]) -> Any:
    if "named" in tree:
        return {key: restore(item, read) for key, item in tree["named"].items()}
    for key, collect in (("tuple", tuple), ("list", list)):
        if key in tree:
            return collect(restore(item, read) for item in tree[key])
    if "texts" in tree:
        return np.array(tree["texts"], object)
    if "member" in tree:
        array = np.frombuffer(read(tree["member"]), numpy_dtype(tree["dtype"]))
        return array.reshape(tree["shape"]).copy()
    return float(tree["float"]) if "float" in tree else tree["value"]
