"""Writing a model with its weights."""

from pathlib import Path

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import Extent, extent_of, point_at, read_extent

_LARGEST_SINGLE_FILE = 1_900_000_000  # a protobuf message ends at 2 GiB


def save_model(file: ModelFile, path: Path) -> None:
    """One file, or for a very large model two: the weights go to `<name>.data`."""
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
    path.write_bytes(model.SerializeToString())
