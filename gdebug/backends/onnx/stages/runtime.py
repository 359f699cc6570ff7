"""The stage of ONNX Runtime's own passes, which a session runs as it is built."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, StageInfo
from gdebug.backends.onnx.exports import place_of
from gdebug.backends.onnx.graph.aliasing import with_aliases
from gdebug.backends.onnx.graph.shapes import Stated, unsized_for_the_runtime
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.options import OnnxOptions
from gdebug.backends.onnx.ort import measuring, passes
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.backends.onnx.ort.session_code import session_code
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.backends.onnx.program import OnnxProgram, describe_rewritten
from gdebug.backends.onnx.stages.stage import Script
from gdebug.errors import RunError
from gdebug.gc_pause import gc_paused
from gdebug.graph.lineage import is_same_work
from gdebug.graph.model import Graph, Provenance
from gdebug.progress import report


def all_on(config: Config) -> SessionSettings:
    """Unlike a stage's `settings`, this does not wait for the runtime to list its passes."""
    options = config.options_as(OnnxOptions)
    return replace(place_of(config), level=options.level, order=options.order)


class RuntimeStage:
    def __init__(self, running: OnnxRunning, only_on_request: bool = False) -> None:
        """Even at the level "disable" a session inlines functions and adds casts. With
        `only_on_request`, that level leaves the stage out."""
        self._running, self._runtime = running, running.runtime
        self._only_on_request = only_on_request

    def info(self, config: Config) -> StageInfo | None:
        place, level = place_of(config), config.options_as(OnnxOptions).level
        is_unwanted = self._only_on_request and level == "disable" and not place.is_delegated
        if is_unwanted or not self._runtime.is_installed:
            return None
        return StageInfo(passes.STAGE, tuple(self._runtime.passes_for(place)))

    def settings(self, config: Config) -> SessionSettings:
        known = self._runtime.passes_for(place_of(config))
        off = tuple(info.name for info in known if info.name in config.disabled)
        return replace(all_on(config), disabled=off)

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        file = self._running.materialized(program) if program.is_rewritten else program.file
        settings = self.settings(config).handed()
        return replace(program, file=file, settings=settings, is_rewritten=True)

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        report("Running ONNX Runtime's passes")
        program, provenance = self.apply(before.program, config), Provenance()
        model, log = self._running.optimized(program)
        program = replace(program, unnamed=frozenset(name_nodes(model)))
        graph = replace(describe_rewritten(before, model, provenance), program=program)
        if (order := program.settings.order) != "default":
            try:
                worker, limits = self._runtime.worker(config.device), self._running.limits
                graph = measuring.in_run_order(worker, graph, inputs, limits)
            except RunError as error:
                raise RunError(f"The {order} order shows only in a run, and: {error}") from None
            unsized = unsized_for_the_runtime(Stated(model))
            graph = with_aliases(graph, unsized, program.settings.device)
        makers, rewritten = _makers(before, graph)
        return Optimized(
            graph,
            provenance,
            protos.fingerprint(model),
            tuple(dict.fromkeys(name for name, fired in log if fired)),
            makers=makers,
            rewritten=rewritten,
        )

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        known = {info.name for info in self._runtime.passes_for(place_of(script.config))}
        own, settings = [name for name in guilty if name in known], self.settings(script.config)
        if own or (script.lines and (settings.disabled or settings.level != "all")):
            script.lines += self.code(script.config, script.model, own)

    def code(self, config: Config, model: str, also_off: Sequence[str] = ()) -> list[str]:
        """Statements that build a session on the expression `model`."""
        settings = self.settings(config)
        settings = replace(settings, disabled=tuple(dict.fromkeys((*settings.disabled, *also_off))))
        provider = self._runtime.source_of(settings.device)[1]
        return session_code(model, settings, provider, self._runtime.libraries)


@gc_paused()
def _makers(before: Graph, after: Graph) -> tuple[dict[str, str], frozenset[str]]:
    """The nodes that a required pass made, and those that other passes rewrote."""
    makers, rewritten = {}, set()

    def visit(old_graph: Graph, graph: Graph) -> None:
        for node in graph.nodes:
            old = before.by_name.get(node.name)
            is_same = old and old.origins == node.origins
            if not (old and is_same and is_same_work(old, node, old_graph, graph)):
                if maker := passes.required_maker(node.op, node.inputs + node.outputs):
                    makers[node.name] = maker
                else:
                    rewritten.add(node.name)
            for key, body in node.subgraphs.items():
                visit(old.subgraphs.get(key, body) if old else body, body)

    visit(before, after)
    return makers, frozenset(rewritten)
