"""Reading an ONNX file in any of its forms, or saying what the file is instead."""

import mmap
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO

import onnx
from onnx import ModelProto

from gdebug.backends.onnx.model import protobuf_scan
from gdebug.errors import GdebugError, ModelError, suggestion
from gdebug.limits import Limits

_EXPORT = "Load it with its own library and pass the module, or export it to ONNX"
_NOT_ONNX = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the real file. Run `git lfs pull`",
    rb"(?i)\s*<(!|\?xml|html|head|body|meta|script)": "is a web page. Download the raw file",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Load it and pass the module",
    rb"\x80[\x02-\x05]": "is a pickle, such as a PyTorch checkpoint. Load it and pass the module",
    rb"GGUF": f"is a GGUF checkpoint, not ONNX. {_EXPORT}",
    rb'(?s).{4}\0{4}\{\s*"': f"is a safetensors checkpoint: weights, but no graph. {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 file, such as a Keras checkpoint, not ONNX. {_EXPORT}",
    rb"(?s).{4}TFL3": "is a TensorFlow Lite model. Convert it to ONNX",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own .ort format, which opens only for inference",
    rb"\x93NUMPY": "is a numpy array. Pass it as the inputs, after the model",
    rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.{257})ustar": "is an archive. Unpack it",
    rb"\0{64}": "holds only zeros at its start, as after a download that failed. Fetch it again",
}
_TEXT_FORMS = {
    "onnxtxt": rb"(\s*#.*\n)*\s*<\s*(ir_version|opset_import|producer_name|domain)\b",
    "json": rb"\s*\{",
    "textproto": rb"(\s*#.*\n)*\s*(ir_version|producer_name|graph|opset_import)\s*[:{]",
}
_DEEPEST_TEXT = 100  # protobuf's own bound; ONNX's text parser has none, and overflows its stack
_TOO_DEEP = "nests its graphs deeper than protobuf can read, which is about 30 levels"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LIGHT_BYTES = 16 << 20
Places = Mapping[int, range] | None


def what_else(start: bytes) -> str | None:
    """What a file that begins so is, if that is something known that is not ONNX."""
    start = start.removeprefix(_BYTE_ORDER_MARK)
    return next((what for mark, what in _NOT_ONNX.items() if re.match(mark, start)), None)


def is_ort_format(file: IO[bytes]) -> bool:
    start = file.read(8)
    file.seek(0)
    return start[4:] == b"ORTM"


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    if "\0" in str(path):
        raise ModelError(f"There is no file {str(path)!r}.")
    try:
        if path.is_dir():
            inside = sorted(str(p.relative_to(path)) for p in _models_in(path))
            holds = f"It holds {', '.join(inside[:8])}" if inside else "It holds no .onnx file"
            raise ModelError(f"{path} is a folder, not a model. {holds}.")
        if path.exists() and not path.is_file():  # a pipe would block, and a device never end
            raise ModelError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        if path.is_symlink():
            raise ModelError(f"{path} is a link to {path.readlink()}, which is missing.") from None
        near = suggestion(path.name, (other.name for other in path.parent.glob("*.[oO][nN]*")))
        raise ModelError(f"There is no file {path}.{near}") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def _models_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]


def read(path: Path, file: IO[bytes], limits: Limits) -> tuple[ModelProto, Places]:
    """The model without its large initializers, and where in the file those lie, by position.

    A small file that names no other is read whole, and has None for that.
    """
    start = file.read(1024)
    if not start.strip():
        raise ModelError(f"{path} is empty.")
    if what := what_else(start):
        raise ModelError(f"{path} {what}.")
    file.seek(0)
    form = _text_form(path, start)
    model, places = (_text(path, file, form), {}) if form else _binary(path, file, start, limits)
    if not model.HasField("graph"):
        raise ModelError(f"{path} is not an ONNX model, or is cut short: it holds no graph.")
    if not model.opset_import and model.ir_version >= 3:
        raise ModelError(f"{path} is cut short or incomplete: it names no opset.")
    return model, places


def _text_form(path: Path, start: bytes) -> str | None:
    if start.startswith(b"\x08"):  # ir_version, whatever the file is called
        return None
    start = start.removeprefix(_BYTE_ORDER_MARK)
    seen = (form for form, mark in _TEXT_FORMS.items() if re.match(mark, start))
    named = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return next(seen, named if named in _TEXT_FORMS else None)


def _text(path: Path, file: IO[bytes], form: str) -> ModelProto:
    text = file.read().removeprefix(_BYTE_ORDER_MARK)
    brackets = re.findall(rb'"(?:[^"\\]|\\.)*+"|#.*|([{(])|([})])', text)
    depths = accumulate(bool(opens) - bool(closes) for opens, closes in brackets)
    if max(depths, default=0) > _DEEPEST_TEXT:
        raise ModelError(f"{path} {_TOO_DEEP}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # "onnxtxt is experimental"
            return onnx.load_model_from_string(text, form)
    except Exception as error:
        reason = " ".join(str(error).replace("\\n", " ").split())[:200]
        raise ModelError(f"{path} is not an ONNX model in the {form} form: {reason}") from None


def _binary(path: Path, file: IO[bytes], start: bytes, limits: Limits) -> tuple[ModelProto, Places]:
    try:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            is_whole = len(data) <= _LIGHT_BYTES and data.find(b"location") < 0
            light, places = protobuf_scan.split(data, limits, is_whole)
        return ModelProto.FromString(light), None if is_whole else places
    except (GdebugError, OSError, MemoryError):
        raise
    except Exception as error:
        if re.fullmatch(rb"[\s -~]+", start):
            what = f'is text, not an ONNX model. It begins "{start.decode().strip()[:80]}"'
        elif not start.startswith(b"\x08"):
            what = "is not an ONNX model"
        elif isinstance(error, EOFError):
            what = f"is cut short: {error}. Download or copy it again"
        elif "depth" in str(error).lower():
            what = _TOO_DEEP
        else:
            what = f"is damaged, or is not an ONNX model: {str(error)[:200]}"
        raise ModelError(f"{path} {what}.") from None
