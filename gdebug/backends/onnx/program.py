"""What it takes to run a `Graph` of this backend, and making such graphs from models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto, NodeProto

from gdebug.backends.onnx.graph.aliasing import with_aliases
from gdebug.backends.onnx.graph.convert import Type, to_graph
from gdebug.backends.onnx.graph.layouts import follow_layouts
from gdebug.backends.onnx.graph.restating import (
    contradicts_its_origin,
    has_stale_shapes,
    misnames_outputs,
    without_defaults,
    without_shapes,
)
from gdebug.backends.onnx.graph.shapes import Stated, infer_types, unsized_for_the_runtime
from gdebug.backends.onnx.inputs.feeds import Feeds, name_open_axes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.gc_pause import gc_paused
from gdebug.graph.drafts import changed
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Node, Provenance


@dataclass(frozen=True, eq=False)
class Delegation:
    """What lies behind a graph whose partitions are single nodes."""

    handed: Graph
    """The graph that the provider was offered."""
    compiled: Mapping[int, str]
    """ONNX Runtime's number for a partition → its node"""
    native: Sequence[tuple[NodeProto, frozenset[str]]]
    """Each node that the provider takes whole, with those that spell it out in `handed`."""
    reasons: Mapping[str, str]
    """node → why it is on the CPU, where the runtime says so"""

    def step_of(self, kernel: str) -> str | None:
        """The node for a name in the profile, which ends in the partition's number."""
        number = kernel.rpartition("_")[2]
        return self.compiled.get(int(number)) if number.isdecimal() else None


@dataclass(frozen=True, eq=False)
class OnnxProgram:
    """A session on `file` with `settings` runs the graph."""

    file: ModelFile
    settings: SessionSettings
    feeds: Callable[[Feeds], Feeds] = lambda inputs: inputs
    """From the exported model's inputs to those of `file`."""
    is_rewritten: bool = False
    """The graph is what ONNX Runtime makes of `file`, not `file` itself."""
    unnamed: frozenset[str] = frozenset()
    """Nodes whose names ONNX Runtime does not know, since it left them without."""
    output_keys: tuple[str, ...] = ()
    """What a module calls the exported outputs. A second model may use those names."""
    delegation: Delegation | None = None

    def followed_by(self, file: ModelFile, feeds: Callable[[Feeds], Feeds]) -> "OnnxProgram":
        """The program of a model that was made from this one. `feeds` converts the inputs."""
        settings = self.settings.plain()
        return OnnxProgram(file, settings, lambda inputs: feeds(self.feeds(inputs)))


@gc_paused()
def describe(
    model: ModelProto,
    dims: Mapping[str, int],
    title: str,
    hints: Mapping[str, Type] | None = None,
    device: str = "cpu",
    fed: Collection[str] = (),
) -> Graph:
    """`fed` names the inputs that are given, which may have defaults."""
    model = without_defaults(model, fed)
    named, stated = name_open_axes(model), Stated(model)

    def graph_of(shown: ModelProto) -> Graph:
        types = infer_types(stated if shown is model else Stated(shown), dims, hints)
        return to_graph(shown, dims, types, title)

    if has_stale_shapes(named, dims) or misnames_outputs(graph := graph_of(named), named):
        graph = graph_of(without_shapes(named))
    return with_aliases(graph, unsized_for_the_runtime(stated), device)


def types_of(graph: Graph) -> dict[str, Type]:
    return {name: (value.dtype, value.shape) for name, value in graph.values.items()}


@gc_paused()
def describe_rewritten(before: Graph, model: ModelProto, provenance: Provenance) -> Graph:
    """ONNX Runtime's result, which has lost all metadata, linked to the graph that it was given."""
    model = without_shapes(model) if contradicts_its_origin(model, before) else model
    found = follow_layouts(before, model)
    hints, device = types_of(before) | found.types, before.program.settings.device
    graph = describe(model, before.dims, before.name, hints, device, before.inputs)
    laid_out = {n: replace(graph.values[n], layout=layout) for n, layout in found.layouts.items()}
    nodes = tuple(_as_signed(node, before) if node.domain else node for node in graph.nodes)
    graph = replace(graph, nodes=nodes, values={**graph.values, **laid_out})
    return link(before, graph, Evidence(found.counterparts, found.pairs), provenance)


def _as_signed(node: Node, before: Graph) -> Node:
    """The runtime writes out the defaults of its own ops too, which ONNX has no schemas for."""
    old = before.by_name.get(node.name)
    if old is None or (old.op, old.domain, old.inputs) != (node.op, node.domain, node.inputs):
        return node
    is_same = all(node.attributes.get(name) == item for name, item in old.attributes.items())
    return changed(node, signature=old.signature) if is_same else node
