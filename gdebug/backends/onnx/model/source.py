"""An ONNX model in the workspace, and reading one into it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from onnx import ModelProto

from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import protos, reader
from gdebug.backends.onnx.model.bounds import check_bounds
from gdebug.backends.onnx.model.normalize import blaming_the_model, normalize
from gdebug.backends.onnx.model.repeats import check_repeats
from gdebug.backends.onnx.model.weights import Weights, extent_of, pieces_of, point_at, total_bytes
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES
from gdebug.errors import ModelError, OptimizerError, RunError
from gdebug.files import note_read, writing
from gdebug.gc_pause import gc_paused
from gdebug.limits import Limits
from gdebug.workers.workspace import Workspace


@dataclass(frozen=True)
class Store:
    """Where one backend keeps its models, and how large they may be."""

    workspace: Workspace
    weights: Weights
    limits: Limits
    from_ort: Callable[[Path, Path], None] | None = None
    """Has ONNX Runtime write an `.ort` file as ONNX."""

    @staticmethod
    @contextmanager
    def opening(limits: Limits) -> Iterator["Store"]:
        """A new one, which is closed again if the block fails."""
        workspace = Workspace()
        try:
            yield Store(workspace, Weights(workspace), limits)
        except BaseException:
            workspace.close()
            raise


@dataclass(eq=False)
class ModelFile:
    """A model without its large tensors, written to the workspace when ONNX Runtime needs it."""

    model: ModelProto
    workspace: Workspace
    weights: Weights
    whole: "ModelFile | None" = field(default=None, init=False)
    """The same model with its tensors, if the optimizer has begun on that."""

    @cached_property
    def path(self) -> str:
        self.weights.ready()
        path = self.workspace.new_path(".onnx", owner=self)
        with writing(path):
            path.write_bytes(self.model.SerializeToString())
        return str(path)

    def on_originals(self) -> tuple[bytes, str] | None:
        """The model with its weights in the user's own files, and their one folder. None if the
        weights are copied already, or if not all of them can be read there."""
        originals = self.weights.originals()
        if len(folders := {path.parent for path in originals.values()}) != 1:
            return None
        model = protos.copy_of(self.model)
        for tensor in protos.tensors(model):
            if extent := extent_of(tensor):
                if extent.file not in originals:
                    return None
                point_at(tensor, replace(extent, file=originals[extent.file].name))
        return model.SerializeToString(), str(folders.pop())

    @cached_property
    def weight_bytes(self) -> int:
        return total_bytes(self.model)


@dataclass(eq=False)
class OnnxSource:
    """A model as it was exported or read."""

    title: str
    file: ModelFile
    example: feeds.Feeds | None = None
    """The inputs that it brings, if any."""
    path: Path | None = None
    """The file that `onnx.load` reads it from."""
    made_up: frozenset[str] = frozenset()
    """The names that nodes have only here."""

    @cached_property
    def named(self) -> ModelProto:
        return feeds.name_open_axes(self.file.model)


def is_onnx(model: object) -> bool:
    return isinstance(model, str | os.PathLike | ModelProto)


@gc_paused()
def read_model(
    model: str | os.PathLike[str] | ModelProto,
    store: Store,
    begin: Callable[[ModelFile], bool] = lambda _: False,
) -> OnnxSource:
    """`begin` gets the model as soon as it is in shape, and says whether it took it."""
    path, is_whole = None, False
    if isinstance(model, ModelProto):
        title = model.graph.name or "model"
        with blaming_the_model(title):
            proto = _from_memory(model, store)
    else:
        path = Path(os.path.expanduser(model))
        title, (proto, is_whole) = path.name, _from_file(path, store)
    with blaming_the_model(title):
        made_up = frozenset(normalize(proto))
        file = first = ModelFile(proto, store.workspace, store.weights)
        has_begun = begin(first)
        if is_whole:
            file = replace(first, model=store.weights.take(proto, path))
            file.whole = first if has_begun else None
        check_repeats(file.model, store.weights)
    path = path.absolute() if path and path.suffix.lower() != ".ort" else None
    return OnnxSource(title, file, None, path, made_up)


def _from_file(path: Path, store: Store) -> tuple[ModelProto, bool]:
    """The model, and whether it still holds all its tensors."""
    note_read(path)
    with reader.opened(path) as file, blaming_the_model(path.name):
        if store.from_ort and reader.is_ort_format(file):
            converted = _converted(path, file, store.workspace, store.from_ort)
            return _from_memory(converted, store), False
        model, places = reader.read(path, file, store.limits)
        check_bounds(model, store.limits)
        if places is None:
            return model, True
        apart = {at: partial(pieces_of, file, place) for at, place in places.items()}
        return store.weights.take(model, path, apart), False


def _converted(
    path: Path, file: IO[bytes], workspace: Workspace, convert: Callable[[Path, Path], None]
) -> ModelProto:
    copy, target = workspace.new_path(".ort"), workspace.new_path(".onnx")
    try:
        with writing(copy), copy.open("wb") as own:  # ONNX Runtime goes by the suffix
            shutil.copyfileobj(file, own)
        convert(copy, target)
        model: ModelProto = ModelProto.FromString(target.read_bytes())
    except (OptimizerError, RunError) as error:
        raise ModelError(f"ONNX Runtime cannot read the .ort file {path}: {error}") from None
    finally:
        copy.unlink(missing_ok=True)
        target.unlink(missing_ok=True)
    for graph in protos.graphs(model.graph):
        graph.name = graph.name or path.stem  # the format drops it, and ONNX demands one
    return model


def _from_memory(model: ModelProto, store: Store) -> ModelProto:
    def raw_data(at: int) -> list[bytes]:
        return [model.graph.initializer[at].raw_data]

    check_bounds(model, store.limits)
    light, emptied = protos.without_raw_data(model, INLINE_BYTES)
    return store.weights.take(light, None, {at: partial(raw_data, at) for at in emptied})


def adopt_export(title: str, model: ModelProto, store: Store) -> OnnxSource:
    check_bounds(model, store.limits)
    normalize(model)
    return OnnxSource(title, ModelFile(model, store.workspace, store.weights))
