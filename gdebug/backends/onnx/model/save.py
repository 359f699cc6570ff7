"""Writing a model where the user asks: whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import Extent, extent_of, point_at, read_extent
from gdebug.files import writing

_LARGEST_SINGLE_FILE = 1_900_000_000  # a protobuf message ends at 2 GiB


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A folder whose files take their places beside `path` if all goes well."""
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        yield Path(scratch)
        for file in sorted(Path(scratch).iterdir(), reverse=True):
            os.replace(file, path.with_name(file.name))


def save_model(file: ModelFile, path: Path) -> None:
    """One file, or for a very large model two: the weights go to `<name>.data`."""
    with _beside(path) as folder:
        if file.weight_bytes <= _LARGEST_SINGLE_FILE:
            model = file.weights.embedded(file.model)
        else:
            file.weights.ready()
            model = protos.copy_of(file.model)
            with (folder / f"{path.name}.data").open("wb") as data:
                for tensor in protos.tensors(model):
                    if extent := extent_of(tensor):
                        offset = data.seek(-(-data.tell() // 4096) * 4096)
                        data.write(read_extent(file.weights.folder / extent.file, extent))
                        point_at(tensor, Extent(f"{path.name}.data", offset, extent.length))
        (folder / path.name).write_bytes(model.SerializeToString())
