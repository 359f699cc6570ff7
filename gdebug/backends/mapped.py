"""The files that arrays and tensors are mapped from, which no write may replace."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gdebug.files import note_read

_MAPPING = re.compile(r"^(\w+)-(\w+) [^/\n]*(/.*)$", re.MULTILINE)


def leaves(inputs: Any) -> Iterator[Any]:
    """What dicts, tuples and lists hold. A list of numbers is one leaf, and so is an open file."""
    is_file = isinstance(inputs, np.lib.npyio.NpzFile)
    if isinstance(inputs, Mapping) and not is_file:
        inputs = tuple(inputs.values())
    if isinstance(inputs, tuple) or (isinstance(inputs, list) and _holds_arrays(inputs)):
        for item in inputs:
            yield from leaves(item)
    else:
        yield inputs


def _holds_arrays(items: list[Any]) -> bool:
    return bool(items) and not isinstance(items[0], int | float | str | np.generic)


def note_files_behind(inputs: Any) -> None:
    """What `numpy.load` gives for an .npz file or with `mmap_mode` stays in the user's file, as do
    the tensors of `torch.load(mmap=True)` and of safetensors."""
    addresses = []
    for item in leaves(inputs):
        while isinstance(item, np.ndarray) and not getattr(item, "filename", None):
            item = item.base
        if isinstance(item, np.lib.npyio.NpzFile) and item.zip and item.zip.filename:
            note_read(item.zip.filename)
        elif isinstance(item, np.memmap) and item.filename:
            note_read(item.filename)
        elif hasattr(type(item), "untyped_storage"):
            with suppress(RuntimeError, ValueError):  # it has no storage of its own
                if item.is_cpu and not (storage := item.untyped_storage()).resizable():
                    addresses.append(storage.data_ptr())
    for start, end, path in _mappings() if addresses else ():
        if any(start <= address < end for address in addresses):
            note_read(path)


def _mappings() -> list[tuple[int, int, str]]:
    """Only Linux lists them. Windows itself refuses to replace a mapped file."""
    try:
        listed = Path("/proc/self/maps").read_text(errors="surrogateescape")
    except OSError:
        return []
    return [(int(start, 16), int(end, 16), path) for start, end, path in _MAPPING.findall(listed)]
