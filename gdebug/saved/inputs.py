"""The user's inputs as a tree of plain data, whose arrays are members of the archive."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gdebug.backends.arrays import read_file, to_array
from gdebug.tensors.arrays import numpy_dtype

MOST_BYTES = 64 << 20


def flatten(inputs: Any) -> tuple[Any, dict[str, bytes], str | None]:
    """The tree, its members and a digest of both. Nothing, for inputs that are no plain data."""
    members: dict[str, bytes] = {}

    def visit(item: Any) -> Any:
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

    if isinstance(inputs, str | os.PathLike):
        inputs = read_file(inputs) if os.path.isfile(os.path.expanduser(inputs)) else None
    try:
        tree = None if inputs is None else visit(inputs)
    except (TypeError, RuntimeError):  # an object of the user's own, or a tensor without data
        tree = None
    if tree is None:
        return None, {}, None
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
