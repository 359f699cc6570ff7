"""What stepping needs to know about a graph's order, worked out once for all its runs."""

from itertools import accumulate
from weakref import WeakKeyDictionary

from gdebug.graph.model import Graph, Trait

_UNKNOWN_BYTES = 1 << 40
_schedules: WeakKeyDictionary[Graph, "Schedule"] = WeakKeyDictionary()


class Schedule:
    """Lists by node index. It refers to no node, which would keep the graph alive."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        self.reads = [node.reads for node in nodes]
        self.writes = [node.writes for node in nodes]
        uses = {name: at for at, reads in enumerate(self.reads) for name in reads}
        self.last_uses = uses | dict.fromkeys(graph.outputs, len(nodes))
        self.drops = [
            [name for name in reads + writes if self.last_uses.get(name, -1) <= at]
            for at, (reads, writes) in enumerate(zip(self.reads, self.writes, strict=True))
        ]
        """The values that are dead once the node has run."""
        self.made_at = {name: at for at, writes in enumerate(self.writes) for name in writes}
        self.runs_alone = [bool(n.subgraphs) or Trait.RANDOM in n.traits for n in nodes]
        sizes = (sum(_size(graph, name) for name in writes) for writes in self.writes)
        self.bytes_before = [0, *accumulate(sizes)]
        """Of all results of the nodes before it."""


def _size(graph: Graph, name: str) -> int:
    size = graph.values[name].nbytes if name in graph.values else None
    return _UNKNOWN_BYTES if size is None else size


def schedule_of(graph: Graph) -> Schedule:
    return _schedules.get(graph) or _schedules.setdefault(graph, Schedule(graph))
