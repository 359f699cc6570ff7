"""An optimized model together with the weights that ONNX Runtime folded for it."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx import ModelProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import extent_of
from gdebug.backends.onnx.ort.worker.settings import NewWeights
from gdebug.workers.workspace import Workspace

PassLog = list[tuple[str, bool]]


class _FoldedFile:
    """It is removed with the last model that points at it."""

    def __init__(self, workspace: Workspace) -> None:
        self.path = workspace.new_path(".bin", owner=self)

    def places_in(self, model: ModelProto) -> dict[str, tuple[int, int]]:
        extents = ((tensor.name, extent_of(tensor)) for tensor in protos.tensors(model))
        return {n: (at.offset, at.length) for n, at in extents if at and at.file == self.path.name}

    def bytes_in(self, model: ModelProto) -> int:
        return sum(length for _, length in self.places_in(model).values())


@dataclass(eq=False)
class BuiltModel(ModelFile):
    log: PassLog
    folded: list[_FoldedFile]
    """Its own, and one that it shares with an earlier setting; the one that it uses more first."""


def build(
    source: ModelFile,
    earlier: BuiltModel | None,
    optimize: Callable[[NewWeights], tuple[ModelProto, PassLog]],
) -> BuiltModel:
    """Most settings fold the same weights, so those that equal `earlier`'s are not written."""
    own = _FoldedFile(source.workspace)
    shared = earlier.folded[0] if earlier else own
    places = shared.places_in(earlier.model) if earlier else {}
    try:
        model, log = optimize(NewWeights(own.path.name, shared.path.name, places))
    except BaseException:
        own.path.unlink(missing_ok=True)  # the traceback would keep its owner alive
        raise
    used = [own, shared] if places and shared.places_in(model) else [own]
    used.sort(key=lambda file: -file.bytes_in(model))
    return BuiltModel(model, source.workspace, source.weights, log, used)
