"""The onnxscript stage."""

from collections.abc import Collection
from functools import cached_property

from gdebug.backend.config import Config
from gdebug.backend.optimized import PassInfo, StageInfo
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.stages.rewriting import RewritingStage, Rewritten
from gdebug.backends.onnx.stages.stage import Script
from gdebug.cache import Caches


class ScriptStage(RewritingStage):
    """onnxscript takes half a second to import, and the exported graph needs none of it."""

    def __init__(self, is_on_by_default: bool, caches: Caches) -> None:
        super().__init__(caches)
        self._is_on_by_default = is_on_by_default

    @cached_property
    def _info(self) -> StageInfo:
        from gdebug.backends.onnx.stages import script_listing

        passes = script_listing.listed(self._is_on_by_default)
        return StageInfo(script_listing.STAGE, tuple(passes))

    @property
    def passes(self) -> tuple[PassInfo, ...]:
        return self._info.passes

    def info(self, config: Config) -> StageInfo:
        return self._info

    def _run(self, file: ModelFile, config: Config) -> Rewritten:
        from gdebug.backends.onnx.stages.script_run import run_passes

        return run_passes(file, self._disabled(config))

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        from gdebug.backends.onnx.stages.script_passes import code_to_optimize

        off = {*guilty, *(self.off(script.config) or ())}
        if own := [info.name for info in self.passes if info.name in off]:
            script.lines += [
                "# torch.onnx.export applies the same rules: export with optimize=False.",
                "import onnx",
                *code_to_optimize(own, f"onnx.load({script.model})"),
            ]
            script.model = "model.SerializeToString()"
