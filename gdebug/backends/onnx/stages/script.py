"""The onnxscript stage."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, StageInfo
from gdebug.backends.onnx.inputs.feeds import Feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.program import OnnxProgram, describe
from gdebug.backends.onnx.stages.stage import Script
from gdebug.cache import Cache, Caches
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Provenance

if TYPE_CHECKING:
    from gdebug.backends.onnx.stages.script_run import Rewritten


class ScriptStage:
    """onnxscript takes half a second to import, and the exported graph needs none of it."""

    def __init__(self, is_on_by_default: bool, caches: Caches) -> None:
        self._is_on_by_default = is_on_by_default
        self._models: Cache[Hashable, Rewritten] = caches.new(8)
        self._graphs: Cache[Hashable, Optimized] = caches.new(4)

    @cached_property
    def _info(self) -> StageInfo:
        from gdebug.backends.onnx.stages import script_passes

        return StageInfo(script_passes.STAGE, tuple(script_passes.listed(self._is_on_by_default)))

    def info(self, config: Config) -> StageInfo:
        return self._info

    def off(self, config: Config) -> tuple[str, ...] | None:
        """Its passes that are off; None if all are."""
        off = tuple(info.name for info in self._info.passes if info.name in config.disabled)
        return off if self._info.is_on(off) else None

    def _rewritten(self, file: ModelFile, config: Config) -> "Rewritten":
        from gdebug.backends.onnx.stages.script_run import run_passes

        off = tuple(info.name for info in self._info.passes if info.name in config.disabled)
        return self._models.get((file, off), lambda: run_passes(file, off))

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        file = self._rewritten(program.file, config).file
        return program.followed_by(file, partial(_renamed, program.file, file))

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        done = self._rewritten(before.program.file, config)

        def make() -> Optimized:
            provenance = Provenance(done.makers.get)
            graph = describe(done.file.model, before.dims, before.name)
            graph = link(before, graph, Evidence(origins=done.origins), provenance)
            return Optimized(
                replace(graph, program=self.apply(before.program, config)),
                Provenance(),  # this graph's makers are all known, whatever follows it
                protos.fingerprint(done.file.model),
                tuple(done.effects),
                done.effects,
                done.makers,
                done.removers,
            )

        return self._graphs.get((before, done), make)

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        from gdebug.backends.onnx.stages.script_passes import code_to_skip

        if own := [info.name for info in self._info.passes if info.name in guilty]:
            script.lines += ["import onnx", "import onnxscript.optimizer", *code_to_skip(own)]
            script.lines += [f"model = onnxscript.optimizer.optimize(onnx.load({script.model}))"]
            script.model = "model.SerializeToString()"


def _renamed(old: ModelFile, new: ModelFile, inputs: Feeds) -> Feeds:
    """onnxscript renames an input that is also an output."""
    ends = zip(old.model.graph.input, new.model.graph.input, strict=False)
    names = {was.name: now.name for was, now in ends}
    present = {value.name for value in new.model.graph.input}
    return {name if name in present else names.get(name, name): d for name, d in inputs.items()}
