"""Computing chosen values of a graph on demand, holding only what is still needed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gdebug.backend.executor import Executor, Handle
from gdebug.errors import RunError
from gdebug.execution.machine import NodeError
from gdebug.graph.model import Graph, Node
from gdebug.progress import check_cancelled
from gdebug.tensors.arrays import numpy_dtype


def ancestors(graph: Graph, names: Iterable[str]) -> list[Node]:
    """The nodes that these values depend on, nearest first."""
    found: dict[str, Node] = {}
    queue = list(names)
    for name in queue:
        node = graph.producers.get(name)
        if node is not None and node.name not in found:
            found[node.name] = node
            queue += node.reads
    return list(found.values())


class Evaluation:
    """Each of `wanted` can be taken as many times as it is listed."""

    def __init__(self, graph: Graph, executor: Executor, wanted: Iterable[str]) -> None:
        self.graph, self.executor = graph, executor
        self._uses = Counter(wanted)
        self._uses.update(n for node in ancestors(graph, list(self._uses)) for n in node.reads)
        self._held: dict[str, Handle] = {}
        self._ran: set[str] = set()

    def peek(self, name: str) -> Handle:
        for node in self._missing(name):
            self.run(node)
        if name not in self._held:
            self._held[name] = self.executor.given(self.graph, name)
        return self._held[name]

    def take(self, name: str) -> Handle:
        handle = self.peek(name)
        self._release(name)
        return handle

    def run(self, node: Node, instead: Mapping[str, Handle] | None = None) -> None:
        """Run a node, or take its results from `instead`."""
        check_cancelled()
        values = {name: self.peek(name) for name in node.reads}
        try:
            instead = instead or dict(
                zip(node.writes, self.executor.run_node(node, values), strict=True)
            )
        except RunError as error:
            raise NodeError(node, values, error) from None
        self._ran.add(node.name)
        self._held.update({name: handle for name, handle in instead.items() if self._uses[name]})
        for name in node.reads:
            self._release(name)

    def replace(self, name: str, handle: Handle) -> None:
        if name in self._held:
            self._held[name] = handle

    def _release(self, name: str) -> None:
        self._uses[name] -= 1
        if not self._uses[name]:
            del self._held[name]

    def _missing(self, name: str) -> Iterator[Node]:
        """The nodes that have yet to run for this value, depth first, so few values wait."""
        stack = [name]
        while stack:
            node = self.graph.producers.get(stack[-1])
            if node is None or node.name in self._ran:
                stack.pop()
                continue
            makers = ((read, self.graph.producers.get(read)) for read in node.reads)
            waiting = [read for read, maker in makers if maker and maker.name not in self._ran]
            # A weight's own transposes and casts come last: they are large, and needed briefly.
            stack += sorted(waiting, key=lambda read: read not in self.graph.constants)
            if not waiting:
                yield node


def converted(executor: Executor, handle: Handle, dtype: str) -> Handle:
    if handle.dtype == dtype:
        return handle
    with np.errstate(over="ignore"):
        return executor.put(executor.fetch(handle).astype(numpy_dtype(dtype)))
