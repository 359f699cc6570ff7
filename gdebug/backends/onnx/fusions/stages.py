"""The stages "ort_fusions" and "transformers". Neither imports its tool until it runs."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from gdebug.backend.config import Config
from gdebug.backend.optimized import NearMiss, PassInfo, StageInfo
from gdebug.backends.onnx.fusions import passes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.stages.patching import Patch, patched
from gdebug.backends.onnx.stages.rewriting import RewritingStage, Rewritten
from gdebug.backends.onnx.stages.stage import Script
from gdebug.cache import Caches
from gdebug.graph.model import Graph
from gdebug.graph.sizes import evaluate

_ATTENTION = "FusionAttention"
_BEHIND_SOFTMAX = 4
"""How many nodes on the MatMul with the values may be, behind casts and guards."""


class FusionStage(RewritingStage):
    def info(self, config: Config) -> StageInfo | None:
        return StageInfo(self.passes[0].stage, self.passes)

    @abstractmethod
    def _code(self, config: Config) -> list[str]: ...

    def code(self, config: Config) -> list[str]:
        """Statements that take the ModelProto `model` through this stage, if it is on."""
        return [] if self.info(config) is None or self.off(config) is None else self._code(config)

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        if any(info.name in guilty for info in self.passes):
            if script.model.endswith(('"', "'")):
                script.lines += ["import onnx", f"model = onnx.load({script.model})"]
            disabled = script.config.disabled.union(guilty)
            script.lines += self._code(replace(script.config, disabled=disabled))
            script.model = "model.SerializeToString()"


class OrtFusionsStage(FusionStage):
    @property
    def passes(self) -> tuple[PassInfo, ...]:
        return passes.ORT_FUSIONS_PASSES

    def _run(self, file: ModelFile, config: Config) -> Rewritten:
        from gdebug.backends.onnx.fusions.ort_run import run_fusions

        return run_fusions(file, self._disabled(config))

    def _code(self, config: Config) -> list[str]:
        from gdebug.backends.onnx.stages.script_passes import code_to_fuse

        return code_to_fuse(self._disabled(config))


class TransformersStage(FusionStage):
    def __init__(
        self, runtime: OnnxRuntime, caches: Caches, exported: Callable[[Config], Graph]
    ) -> None:
        super().__init__(caches)
        self._runtime, self._exported = runtime, exported

    def _model_kind(self, config: Config) -> tuple[str, int, int]:
        options = config.options_as(InferenceOptions)
        given = options.num_heads, options.hidden_size
        return options.model_type, *(given if any(given) else heads_of(self._exported(config)))

    @property
    def passes(self) -> tuple[PassInfo, ...]:
        return passes.TRANSFORMERS_PASSES

    def info(self, config: Config) -> StageInfo | None:
        return super().info(config) if self._runtime.is_installed else None

    def _settings(self, config: Config) -> Hashable:
        return self._disabled(config), self._model_kind(config), self._runtime.folder(config.device)

    def _run(self, file: ModelFile, config: Config) -> Rewritten:
        from gdebug.backends.onnx.fusions.transformer_run import TransformerTool

        tool = TransformerTool.of(self._runtime, file.workspace, config.device)
        kind, *given = self._model_kind(config)
        done = tool.run(file, self._disabled(config), kind, *given)
        if _ATTENTION in done.effects:
            return done
        found = heads_of(self._exported(config))
        if not any(found) or found == tuple(given):
            return done
        sentence = "num_heads={} and hidden_size={} were given, but the shapes show {} and {}."
        misses = (
            NearMiss(None, sentence.format(*given, *found)),
            *done.near_misses.get(_ATTENTION, ()),
        )
        return replace(done, near_misses={**done.near_misses, _ATTENTION: misses})

    def _code(self, config: Config) -> list[str]:
        lines = ["from onnxruntime.transformers.optimizer import optimize_model"]
        patches: list[Patch] = []
        if skipped := passes.classes_of(self._disabled(config)):
            lines += [
                "from fusion_base import Fusion  # the line above puts it on the path",
                f"skipped, apply = {skipped}, Fusion.apply",
                "unless_skipped = lambda it: None if type(it).__name__ in skipped else apply(it)",
            ]
            patches.append(("Fusion", "apply", "unless_skipped"))
        kind = ", ".join(map(repr, self._model_kind(config)))
        return [
            *lines,
            *patched(f"model = optimize_model(model, {kind}, opt_level=0).model", patches),
            f'if all(opset.domain != "{passes.CONTRIB}" for opset in model.opset_import):',
            f'    model.opset_import.add(domain="{passes.CONTRIB}", version=1)',
        ]


def heads_of(graph: Graph) -> tuple[int, int]:
    """The heads and the hidden size, if all attention blocks agree; else 0 and 0.

    The tool reads them off a Reshape, where newer exports have a -1.
    """
    found = set()
    for node in (node for node in graph.nodes if node.op == "Softmax"):
        users = [node]
        for _ in range(_BEHIND_SOFTMAX):
            users = [user for each in users for user in graph.consumers.get(each.outputs[0], [])]
            for user in (user for user in users if user.op == "MatMul"):
                shape = graph.values[user.outputs[0]].shape or ()
                sizes = [evaluate(dim, graph.dims) for dim in shape]
                if len(sizes) == 4 and sizes[1] and sizes[3]:
                    found.add((sizes[1], sizes[1] * sizes[3]))
            users = [user for user in users if user.op != "MatMul"]
    return found.pop() if len(found) == 1 else (0, 0)
