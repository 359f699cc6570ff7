"""Writing a model with its weights."""

from pathlib import Path

from onnx.serialization import registry

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import Extent, extent_of, point_at, read_extent
from gdebug.errors import UsageError

_LARGEST_SINGLE_FILE = 1_900_000_000  # a protobuf message ends at 2 GiB


def save_model(file: ModelFile, path: Path) -> None:
    """One file, or for a very large model two: the weights go to `<name>.data`.

    The suffix chooses the form, as it does for `onnx.load`.
    """
    if path.suffix.lower() == ".ort":
        raise UsageError(
            f"ONNX Runtime would take {path.name} for its own format, which gdebug only reads. "
            "Save it as .onnx."
        )
    if file.weight_bytes <= _LARGEST_SINGLE_FILE:
        model = file.weights.embedded(file.model)
    else:
        file.weights.ready()
        model, name = protos.copy_of(file.model), f"{path.name}.data"
        with path.with_name(name).open("wb") as data:
            for tensor in protos.tensors(model):
                if extent := extent_of(tensor):
                    offset = data.seek(-(-data.tell() // 4096) * 4096)
                    data.write(read_extent(file.weights.folder / extent.file, extent))
                    point_at(tensor, Extent(name, offset, extent.length))
    form = registry.get_format_from_file_extension(path.suffix) or "protobuf"
    path.write_bytes(registry.get(form).serialize_proto(model))
