"""A graph as the page reads it."""

from collections.abc import Hashable, Mapping
from operator import attrgetter
from pathlib import PurePath
from typing import Any

from gdebug.gc_pause import gc_paused
from gdebug.graph.model import Graph, Node, Source, Trait, Value
from gdebug.graph.outline import Box, Paths, outline
from gdebug.tables import plain
from gdebug.ui.protocol.graphs import BoxDoc, FrameDoc, GraphDoc, NodeDoc, TypeDoc, ValueDoc

_LONGEST_ATTRIBUTE = 240
_type_key = attrgetter("kind", "shape", "dtype", "sizes", "shape_from", "layout", "strides")


@gc_paused()
def graph_document(name: str, graph: Graph, paths: Paths) -> GraphDoc:
    writer = _Writer()
    inputs, outputs = writer.graph(graph, paths, {}, None)
    document: GraphDoc = {
        "name": name,
        "count": len(graph.nodes),
        "nodes": writer.nodes,
        "values": writer.values,
        "types": writer.types,
        "boxes": writer.boxes,
        "sources": [frames_of(source) for source in writer.sources],
        "inputs": inputs,
        "outputs": outputs,
    }
    return document | {"codes": list(writer.codes)} if writer.codes else document


def frames_of(source: Source) -> list[FrameDoc]:
    """Frames, innermost first."""

    def short(file: str) -> str:
        in_notebook = "ipykernel" in file or file.startswith("<ipython")
        return "notebook cell" if in_notebook else PurePath(file).name

    frames = (source, *reversed(source.callers))
    return [
        {"file": f.file, "line": f.line, "code": f.code, "short": short(f.file)} for f in frames
    ]


def _shown(attribute: Any, node: Node) -> str:
    """A tree ensemble keeps millions of numbers in one attribute. A kernel's are sentences."""
    if node.code or type(attribute) in (int, float, bool):
        return str(attribute)
    start = attribute[:_LONGEST_ATTRIBUTE] if isinstance(attribute, list) else attribute
    return str(plain(start))[:_LONGEST_ATTRIBUTE]


def _type(value: Value) -> TypeDoc:
    shape = None if value.shape is None else list(value.shape)
    fields: TypeDoc = {"kind": value.kind, "shape": shape}
    if value.dtype:
        fields["dtype"] = value.dtype
    if (nbytes := value.nbytes) is not None:
        fields["bytes"] = nbytes
    if value.shape_from and value.shape_from != "model":
        fields["shapeFrom"] = value.shape_from
    if value.layout:
        fields["layout"] = value.layout
    if value.strides:
        fields["strides"] = list(value.strides)
    return fields


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[NodeDoc] = []
        self.values: list[ValueDoc] = []
        self.types: list[TypeDoc] = []
        self.boxes: list[BoxDoc] = []
        self.sources: dict[Source, int] = {}
        self.codes: dict[str, int] = {}
        self._boxes: dict[str, int] = {}
        self._types: dict[Hashable, int] = {}

    def graph(
        self, graph: Graph, paths: Paths, outer: Mapping[str, int], body: int | None
    ) -> tuple[list[int], list[int]]:
        numbers = dict(outer)
        for name, value in graph.values.items():
            if name not in outer or name in graph.inputs or name in graph.producers:
                numbers[name] = len(self.values)
                self.values.append(self._value(value))
        for step, node in enumerate(graph.nodes):
            self._node(
                node,
                self._box(paths.get(node.name, ()), body),
                numbers,
                step if body is None else None,
            )
        inputs, outputs = (
            [numbers[n] for n in names if n in numbers] for names in (graph.inputs, graph.outputs)
        )
        return inputs, outputs

    def _value(self, value: Value) -> ValueDoc:
        number = self._types.setdefault(_type_key(value), len(self.types))
        if number == len(self.types):
            self.types.append(_type(value))
        fields: ValueDoc = {"name": value.name, "type": number}
        if value.origin and value.origin != value.name:
            fields["origin"] = value.origin
        if value.literal:
            fields["literal"] = value.literal
        if value.alias_of:
            fields["aliasOf"] = value.alias_of
        return fields

    def _box(self, path: tuple[Box, ...], parent: int | None) -> int | None:
        if path and path[-1].id in self._boxes:
            return self._boxes[path[-1].id]
        for box in path:
            if box.id not in self._boxes:
                self._boxes[box.id] = len(self.boxes)
                entry = BoxDoc(id=box.id, label=box.label, kind=box.kind, repeats=box.repeats)
                self.boxes.append(entry if parent is None else entry | {"parent": parent})
            parent = self._boxes[box.id]
        return parent

    def _node(
        self, node: Node, box: int | None, numbers: Mapping[str, int], step: int | None
    ) -> None:
        fields: NodeDoc = {
            "name": node.name,
            "op": node.op,
            "inputs": [numbers[name] for name in node.inputs if name in numbers],
            "outputs": [numbers[name] for name in node.outputs if name in numbers],
        }
        if node.domain:
            fields["domain"] = node.domain
        if box is not None:
            fields["box"] = box
        if step is not None:
            fields["step"] = step
        if node.scope:
            fields["scope"] = ".".join(node.scope)
        if node.source:
            fields["source"] = self.sources.setdefault(node.source, len(self.sources))
        if node.attributes:
            fields["attributes"] = {k: _shown(item, node) for k, item in node.attributes.items()}
        if node.code:
            fields["code"] = self.codes.setdefault(node.code, len(self.codes))
        if node.origins:
            fields["origins"] = list(node.origins)
        if Trait.CONSTANT in node.traits:
            fields["constant"] = True
        number = len(self.nodes)
        self.nodes.append(fields)
        for key, body in node.subgraphs.items():
            name = f"{node.origins[-1] if node.origins else node.name}/{key}"
            entry: BoxDoc = {"id": name, "label": key, "kind": "body", "owner": number}
            self.boxes.append(entry)
            captured = {name: numbers[name] for name in node.captures if name in numbers}
            entry["inputs"], entry["outputs"] = self.graph(
                body, outline(body, f"{name}/"), captured, len(self.boxes) - 1
            )
