"""The stage in which a provider takes parts of the graph, and may compile each into one node."""

from collections.abc import Collection
from dataclasses import replace

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import PROVIDER, Effect, Optimized, StageInfo
from gdebug.backends.onnx.exports import place_of
from gdebug.backends.onnx.options import OnnxOptions
from gdebug.backends.onnx.ort import measuring
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.backends.onnx.program import Delegation, OnnxProgram
from gdebug.backends.onnx.providers.folding import fold, fold_whole, with_caveat
from gdebug.backends.onnx.providers.matching import match
from gdebug.backends.onnx.stages.stage import Script
from gdebug.errors import OptimizerError
from gdebug.graph.model import Graph, Provenance, Trait
from gdebug.graph.partitions import in_a_row, is_folded
from gdebug.progress import report

_LATE = Effect({}, {}, "rewrites what is left on the CPU after partitioning, which is not drawn")
_BY_OP = (
    "ONNX Runtime tells only the op of a node from an inlined function, so some of those are "
    "placed by their neighbours."
)
_UNMATCHED = (
    "The nodes that {} takes cannot be matched with the graph's, so all are shown there, though "
    "some may run on the CPU."
)


class ProviderStage:
    """It follows ONNX Runtime's stage, which for such a provider stops where partitioning begins.
    A whole run is still one session, on the file that that stage was given."""

    def __init__(self, running: OnnxRunning) -> None:
        self._running = running

    def info(self, config: Config) -> StageInfo | None:
        return StageInfo(PROVIDER) if place_of(config).is_delegated else None

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        options, off = config.options_as(OnnxOptions), program.settings.disabled
        settings = replace(place_of(config), level=options.level, order=options.order, disabled=off)
        return replace(program, settings=settings)

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        report(f"Handing the model to {config.device}")
        program, device = self.apply(before.program, config), config.device
        try:
            found = self._running.assignment(program.file, program.settings)
        except OptimizerError as error:
            options = " with these provider_options" * bool(program.settings.provider_options)
            raise OptimizerError(
                f"{device} cannot compile the model{options}; blame() looks for the node. {error}"
            ) from None
        given = program.file.model.graph
        matched = None if found.groups is None else match(before, given, found.groups, device)
        names = [node.name for node in given.node]
        folded = matched and fold(before, matched.groups, found.provider, device, names)
        whole = folded or fold_whole(before, found.provider, device)
        provenance = next((n.provenance for n in before.nodes if n.provenance), Provenance())
        nodes = (
            replace(node, provenance=provenance) if is_folded(node) else node
            for node in whole.graph.nodes
        )
        native = matched.native if matched else ()
        delegation = Delegation(before, whole.compiled, native, found.reasons)
        graph = replace(
            whole.graph, nodes=tuple(nodes), program=replace(program, delegation=delegation)
        )
        if folded and program.settings.order != "default":
            worker = self._running.runtime.worker(device)
            graph = measuring.in_run_order(worker, graph, inputs, self._running.limits)
        fallen = {node.name for node in graph.nodes if Trait.DELEGATED not in node.traits}
        providers = {"cpu": "CPUExecutionProvider", device: found.provider}
        listed = in_a_row(graph, device, providers, fallen, found.reasons, before)
        listed = listed if folded else replace(listed, caveat=_UNMATCHED.format(device))
        listed = replace(listed, note=_BY_OP) if matched and not matched.is_certain else listed
        partitions = list(filter(is_folded, graph.nodes))
        return Optimized(
            graph,
            provenance,
            None,
            found.fired,
            dict.fromkeys(found.fired, _LATE),
            {node.name: found.provider for node in partitions},
            {name: found.provider for node in partitions for name in node.origins},
            partitions=with_caveat(listed, found),
        )

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        """It has no passes."""
