"""A graph as DOT, and as a picture through Graphviz."""

from collections.abc import Mapping
from pathlib import Path

import graphviz

from gdebug.errors import SetupError, UsageError
from gdebug.execution.breakpoints import find_scope, in_scope
from gdebug.graph.model import Graph, Node, Trait

_MARKS = {
    "added": ("+ ", "#dcf5e3", "#1f883d"),
    "changed": ("~ ", "#fff3d1", "#b07d00"),
    "removed": ("− ", "#fde8e8", "#cf4545"),
}
_FORMATS = ("dot", "gv", "svg", "png", "pdf")


def _text(*lines: str) -> str:
    """A label in which nothing from the model is read as markup, an entity or an escape."""
    safe = ("".join(c if c.isprintable() else " " for c in line[:200]) for line in lines if line)
    return str(
        graphviz.nohtml("\\n".join(s.replace("\\", "\\\\").replace("&", "&amp;") for s in safe))
    )


def to_dot(graph: Graph, states: Mapping[str, str], scope: str | None = None) -> str:
    dot = graphviz.Digraph(
        graph_attr={"fontname": "Helvetica", "fontsize": "10", "nslimit": "4", "mclimit": "0.5"},
        node_attr={
            "fontname": "Helvetica",
            "fontsize": "11",
            "shape": "box",
            "style": "rounded,filled",
        },
        edge_attr={
            "fontname": "Helvetica",
            "fontsize": "9",
            "color": "#8a94a3",
            "arrowsize": "0.6",
        },
    )
    drawing = _Drawing(dot, states)
    drawing.graph(dot, graph, {}, scope and find_scope(graph, scope))
    return str(dot.source)


class _Drawing:
    """Ids are numbers, since Graphviz reads a colon in a name as a port."""

    def __init__(self, root: graphviz.Digraph, states: Mapping[str, str]) -> None:
        self.root, self.states, self.count = root, states, 0

    def _id(self, stem: str = "n") -> str:
        self.count += 1
        return f"{stem}{self.count}"

    def graph(
        self, dot: graphviz.Digraph, graph: Graph, outer: Mapping[str, str], scope: str | None
    ) -> list[str]:
        """Draw a graph. Returns the ids of its outputs."""
        nodes = [
            n
            for n in graph.nodes
            if Trait.CONSTANT not in n.traits and (not scope or in_scope(n, scope))
        ]
        ids = {node.name: self._id() for node in nodes}
        makers = {**outer, **{name: ids[node.name] for node in nodes for name in node.writes}}
        outputs = [name for name in graph.outputs if name in makers or not scope]
        for name in (*(name for node in nodes for name in node.reads), *outputs):
            if name not in makers and name in graph.values and not graph.values[name].is_constant:
                makers[name] = self._end(dot, name)
        self._scope(dot, graph, nodes, 0, ids, makers)
        ends = {name: self._end(dot, name) for name in outputs}
        flows = [(name, ids[node.name]) for node in nodes for name in node.inputs]
        for name, target in (*flows, *ends.items()):
            if name in makers:
                shape = graph.values[name].shape if name in graph.values else None
                self.root.edge(makers[name], target, _text(" " + "×".join(map(str, shape or ()))))
        return list(ends.values())

    def _end(self, dot: graphviz.Digraph, name: str) -> str:
        dot.node(
            made := self._id(), _text(name), shape="ellipse", fillcolor="#eef1f5", color="#8a94a3"
        )
        return made

    def _scope(
        self,
        dot: graphviz.Digraph,
        graph: Graph,
        nodes: list[Node],
        depth: int,
        ids: Mapping[str, str],
        makers: Mapping[str, str],
    ) -> None:
        inner: dict[str, list[Node]] = {}
        for node in nodes:
            if len(node.scope) > depth:
                inner.setdefault(node.scope[depth], []).append(node)
                continue
            mark, fill, line = _MARKS.get(self.states.get(node.name, ""), ("", "white", "#8a94a3"))
            held = (graph.values[n] for n in node.inputs if n in graph.values)
            constants = ", ".join(v.literal or v.type for v in held if v.is_constant)
            label = _text(mark + node.op, node.name, constants[:60])
            dot.node(ids[node.name], label, fillcolor=fill, color=line)
            for key, body in node.subgraphs.items():
                with dot.subgraph(name=self._id("cluster")) as box:
                    box.attr(label=_text(key), style="dashed", color="#8a94a3")
                    for end in self.graph(
                        box, body, {n: makers[n] for n in node.captures if n in makers}, None
                    ):
                        self.root.edge(end, ids[node.name], style="dashed")
        for label, members in inner.items():
            with dot.subgraph(name=self._id("cluster")) as box:
                box.attr(label=_text(label), labeljust="l", style="rounded", color="#c5ccd6")
                self._scope(box, graph, members, depth + 1, ids, makers)


def write_picture(source: str, path: Path) -> None:
    form = path.suffix.lower().lstrip(".")
    if form not in _FORMATS:
        raise UsageError(
            f"Cannot draw {path.name}: the suffix must be one of {', '.join(_FORMATS)}."
        )
    try:
        data = (
            source.encode()
            if form in ("dot", "gv")
            else graphviz.Source(source).pipe(form, quiet=True)
        )
    except graphviz.ExecutableNotFound:
        raise SetupError(
            f"A .{form} needs Graphviz's `dot` program. Install it, or write a .dot."
        ) from None
    except graphviz.CalledProcessError as error:
        raise SetupError(f"Graphviz failed; scope= draws a smaller part. {error}") from None
    path.write_bytes(data)
