"""Inputs from files: numpy's, and the `.pb` files of ONNX's test data."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, TypeProto, numpy_helper

from gdebug.backends.arrays import in_order_if_unnamed, stored_arrays
from gdebug.errors import InputError
from gdebug.files import note_read
from gdebug.limits import Limits

_READERS: dict[str | None, tuple[Any, Any]] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
}


def read_inputs(
    given: str | os.PathLike[str], wanted: Mapping[str, TypeProto], limits: Limits
) -> Any:
    """A dict by name where the files have names that fit, else a tuple or one value.

    The arrays of numpy's files are left unread, so that their shapes can be checked first.
    """
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        return _read_test_data(_numbered_files(path), wanted)
    if path.suffix.lower() == ".pb":
        return _read_test_data([path], wanted)
    found = stored_arrays(given, limits)
    is_named = isinstance(found, dict) and found.keys() & wanted.keys()
    if not is_named and isinstance(items := in_order_if_unnamed(found), tuple):
        return _in_order(list(items), wanted)
    return found


def _in_order(items: list[Any], wanted: Mapping[str, TypeProto]) -> Any:
    return dict(zip(wanted, items, strict=True)) if len(items) == len(wanted) else tuple(items)


def _numbered_files(folder: Path) -> list[Path]:
    for place in (folder, folder / "test_data_set_0"):
        matches = (re.fullmatch(r"input_(\d+)\.pb", file.name) for file in place.glob("input_*"))
        if names := {int(match[1]): match[0] for match in matches if match}:
            return [place / names[number] for number in sorted(names)]
    raise InputError(f"The folder {folder} holds no test data: input_0.pb, input_1.pb, ….")


def _read_test_data(files: list[Path], wanted: Mapping[str, TypeProto]) -> Any:
    # A file does not say which message it holds; the model's input in its position does.
    kinds = [proto.WhichOneof("value") for proto in wanted.values()] + [None] * len(files)
    read = [_read_message(file, kind) for file, kind in zip(files, kinds, strict=False)]
    named = dict(read)
    if len(named) == len(read) and all(named) and named.keys() & wanted.keys():
        return named
    return _in_order([data for _, data in read], wanted)


def _read_message(file: Path, kind: str | None) -> tuple[str, Any]:
    note_read(file)
    message_type, convert = _READERS.get(kind, (TensorProto, numpy_helper.to_array))
    try:
        message = message_type.FromString(file.read_bytes())
        if not _points_elsewhere(message):
            return message.name, convert(message)
    except OSError as error:
        raise InputError(f"Cannot read the inputs {file}: {error.strerror}.") from None
    except Exception:
        raise InputError(
            f"{file} is not an ONNX {message_type.__name__}, or is cut short."
        ) from None
    raise InputError(f"{file} keeps its data in another file. That was not read.")


def _points_elsewhere(message: Any) -> bool:
    if isinstance(message, TensorProto):
        return bool(message.data_location == TensorProto.EXTERNAL)
    held = (item for field, item in message.ListFields() if field.message_type)
    parts = (part for item in held for part in ([item] if hasattr(item, "ListFields") else item))
    return any(map(_points_elsewhere, parts))
