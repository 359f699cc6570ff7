"""Samples from a list, a generator, a DataLoader, a folder or a glob, one at a time."""

import copy
import glob
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gdebug.backend.samples import BoundSample
from gdebug.errors import InputError

SUFFIXES = (".npz", ".npy", ".pb")
_TEST_DATA = re.compile(r"(in|out)put_\d+\.pb")
_LABELS = re.compile(r"(labels?|targets?|y|idx|index|id|length|offset_mapping|special_tokens_mask)")
_MOST_FAILED_READS = 20


@dataclass(frozen=True)
class Given:
    name: str
    data: Any
    problem: str = ""
    """Why it is no input at all."""


class Samples:
    """`example` is the session's own input, and `names` are those of the model's inputs."""

    def __init__(self, source: Any, example: Any, names: Collection[str]) -> None:
        self._example, self._names = example, names
        self._is_loader = any(kind.__name__ == "DataLoader" for kind in type(source).__mro__)
        self.notes: dict[str, None] = {}
        """What was left out, of a folder or of the samples."""
        if isinstance(source, str | os.PathLike):
            source, others = find_files(source)
            if others:
                listed = ", ".join(others[:3]) + ", …" * (len(others) > 3)
                self.notes[
                    f"These are no .npz, .npy or .pb files, and were left out: {listed}."
                ] = None
        elif isinstance(source, Mapping) or _is_one_array(source, example):
            source = [source]
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise InputError(
                "samples takes a list, a generator or a DataLoader of inputs, or a folder or glob "
                f"of input files, not {type(source).__name__}."
            )
        self._source, self.count = source, None
        with suppress(TypeError, NotImplementedError):  # a loader's source may have no length
            self.count = len(source) if isinstance(source, Sized) else None
        self.are_held = isinstance(source, list | tuple)
        """The caller holds them all anyway."""
        paths = [p for p in source if isinstance(p, str | os.PathLike)] if self.are_held else []
        self._root = _common_folder(paths)

    def __iter__(self) -> Iterator[Given]:
        items, failures = iter(self._source), 0
        for at in itertools.count():
            name = f"{'batch' if self._is_loader else 'sample'} {at}"
            try:
                item = next(items)
            except StopIteration:
                return
            except Exception as error:  # a DataLoader goes on after it, and a generator ends
                failures += 1
                is_over = failures == _MOST_FAILED_READS or hasattr(items, "gi_frame")
                rest = " No sample after it was read." * is_over
                yield Given(name, None, f"Reading it raised {type(error).__name__}: {error}{rest}")
                if is_over:
                    return
            else:
                failures = 0
                yield self._given(name, item)

    def _given(self, name: str, item: Any) -> Given:
        if item is None:
            return Given(name, None, "It is None, and no input.")
        if not isinstance(item, str | os.PathLike):
            return Given(name, self._without_labels(item))
        path = os.path.expanduser(item)
        if not os.path.exists(path) and not path.lower().endswith(SUFFIXES):
            return Given(name, item, "It is text that names no file. Tokenize it first.")
        return Given(os.path.relpath(path, self._root or os.path.dirname(path) or "."), item)

    def _without_labels(self, item: Any) -> Any:
        """A DataLoader gives `[x, y]` or a dict with labels. Anything else is taken at its word."""
        example = self._example
        is_batch = isinstance(item, list) or (self._is_loader and isinstance(item, tuple))
        if is_batch and item and not isinstance(example, list) and _holds_data(item[0]):
            is_one = hasattr(example, "dtype") or isinstance(item[0], Mapping)
            count = (
                len(example) if isinstance(example, tuple) else 1 if is_one else len(self._names)
            )
            if len(item) > count:
                note = f"Of the {len(item)} items in a sample, the model got the first {count}."
                self.notes[note] = None
            item = item[0] if count == 1 and not isinstance(example, tuple) else tuple(item[:count])
        if not isinstance(item, Mapping):
            return item
        known = {*self._names, *(example if isinstance(example, Mapping) else ())}
        extra = [k for k, v in item.items() if k not in known and _is_no_input(str(k), v)]
        if extra and len(extra) < len(item):
            item = copy.copy(item) if hasattr(item, "__delitem__") else dict(item)
            for key in extra:
                del item[key]
                self.notes[f'"{key}" is not among the session\'s inputs, and was left out.'] = None
        return item


def bind_to_own_export(sample: Given, bind: Callable[[Any], BoundSample]) -> BoundSample:
    """For work on one model, where a sample that does not fit cannot be a row of its own."""
    if sample.problem:
        raise InputError(f"{sample.name} cannot be used. {sample.problem}")
    try:
        bound = bind(sample.data)
    except InputError as error:
        raise InputError(f"{sample.name} cannot be used. {error}") from None
    if bound.other:
        raise InputError(
            f"{sample.name} needs another export than the session's, {bound.other.words}. Open the "
            'axes that vary, as with dims={"batch": 8, "seq": 16} or with "+ axis" on the page, '
            "or give samples of one shape."
        )
    return bound


def _holds_data(item: Any) -> bool:
    return hasattr(item, "dtype") or isinstance(item, Mapping)


def _is_no_input(key: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, str) or bool(_LABELS.fullmatch(key))


def _is_one_array(source: Any, example: Any) -> bool:
    """With one axis more than the session's input, an array is a stack of samples."""
    if not hasattr(source, "dtype") or source.dtype == object:
        return False
    return bool(source.ndim != getattr(example, "ndim", -2) + 1)


def _common_folder(paths: Sequence[str | os.PathLike[str]]) -> str:
    folders = [os.path.dirname(os.path.abspath(os.path.expanduser(path))) for path in paths]
    try:
        return os.path.commonpath(folders)
    except ValueError:  # there are none, or they are on several drives
        return ""


def find_files(given: str | os.PathLike[str]) -> tuple[list[Path], list[str]]:
    """The samples in a file, a folder or a glob in natural order, and the names of other files.

    A folder of `input_N.pb` files is one sample, as in ONNX's test data.
    """
    text = os.path.expanduser(given)
    if os.path.isfile(text):
        return [Path(text)], []
    places = [text] if os.path.isdir(text) else glob.glob(text, recursive=True)
    if not places:
        why = "No file matches" if glob.has_magic(text) else "There is no file or folder"
        raise InputError(f"{why} {text}, so there are no samples to check.")
    files = (file for place in places for file in _files_in(Path(place)))
    found, others = dict[Path, None](), list[str]()
    for file in sorted(set(files), key=_natural):
        if _TEST_DATA.fullmatch(file.name):
            found[file.parent] = None
        elif file.suffix.lower() in SUFFIXES:
            found[file] = None
        elif file.suffix.lower() != ".onnx":
            others.append(file.name)
    if not found:
        raise InputError(
            f"{text} holds no samples: no .npz or .npy file, and no test data (input_0.pb)."
        )
    return list(found), others


def _files_in(place: Path) -> Iterator[Path]:
    """Without what an operating system or an editor hides beside them."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    if not place.is_dir():
        yield place
        return
    for folder, inner, names in os.walk(place, onerror=refuse, followlinks=True):
        inner[:] = [name for name in inner if not name.startswith((".", "__MACOSX"))]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _natural(path: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", str(path))]
