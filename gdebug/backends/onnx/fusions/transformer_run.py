"""The kernel's end of ONNX Runtime's transformer optimizer.

The tool runs in a worker of its own: it imports ONNX Runtime, puts its folder on `sys.path`, and
is watched by patching it.
"""

from collections.abc import Collection
from pathlib import Path
from weakref import WeakKeyDictionary

from onnx import ModelProto

from gdebug.backends.onnx.fusions.passes import CONTRIB
from gdebug.backends.onnx.fusions.transformer_changes import Changes
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import normalize
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import point_at
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.stages.rewriting import Rewritten, nearest
from gdebug.errors import ModelError, OptimizerError, UsageError
from gdebug.progress import report
from gdebug.workers.process import Worker, WorkerSpec
from gdebug.workers.workspace import Workspace

_TITLE = "ONNX Runtime's transformer optimizer"
_ENTRY = "gdebug.backends.onnx.fusions.transformer_worker:start"
_TOOLS = WeakKeyDictionary[OnnxRuntime, dict[Path | None, "TransformerTool"]]()


class TransformerTool:
    def __init__(self, workspace: Workspace, build: Path | None) -> None:
        self._worker = Worker(workspace, WorkerSpec(_TITLE, _ENTRY, folder=build))

    @staticmethod
    def of(runtime: OnnxRuntime, workspace: Workspace, device: str) -> "TransformerTool":
        """One for each build. The parts that a reproduction cuts out share their session's."""
        tools, build = _TOOLS.setdefault(runtime, {}), runtime.folder(device)
        if build not in tools:
            tools[build] = TransformerTool(workspace, build)
        return tools[build]

    def run(
        self, file: ModelFile, disabled: Collection[str], kind: str, heads: int, hidden_size: int
    ) -> Rewritten:
        if (heads or hidden_size) and not (heads and hidden_size and hidden_size % heads == 0):
            raise UsageError(
                f"hidden_size={hidden_size} is not a multiple of num_heads={heads} above 0. Give "
                "both, or leave both 0 to have them found."
            )
        report(f"Running {_TITLE}")
        arguments = file.path, tuple(disabled), kind, heads, hidden_size
        changes: Changes
        data, weights, changes = self._worker.call("fusing", "optimize", *arguments)
        model = ModelProto.FromString(data)
        for at, tensor in enumerate(protos.tensors(model)):
            if at in weights:
                point_at(tensor, file.weights.store(weights[at], share=True))
        if all(opset.domain != CONTRIB for opset in model.opset_import):
            model.opset_import.add(domain=CONTRIB, version=1)  # the tool does that as it saves
        _check(model, kind)
        return Rewritten(
            ModelFile(model, file.workspace, file.weights),
            origins=changes.origins,
            keeps_names=True,
            makers=changes.makers,
            removers=changes.removers,
            effects=changes.effects,
            near_misses={
                name: nearest(found, name in changes.effects)
                for name, found in changes.misses.items()
            },
        )


def _check(model: ModelProto, kind: str) -> None:
    try:
        normalize(model)
    except ModelError as error:
        raise OptimizerError(f"{_TITLE} made a broken model. {error}") from None
    if any(a.name == "num_heads" and not a.i for n in protos.nodes(model) for a in n.attribute):
        raise UsageError(
            f'For model_type="{kind}", {_TITLE} cannot find the number of heads. '
            "Give num_heads= and hidden_size=."
        )
