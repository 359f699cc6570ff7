"""The generators of random nodes. Each lives in a session, and cannot be set once that is built."""

from onnx import NodeProto, helper

from gdebug.backends.onnx.ort.remote import Family
from gdebug.graph.model import Node
from gdebug.workers.process import Worker

_SEED_BITS = 24  # most ops take their seed as a float


class Draws:
    """Those of one executor, since a new run must not go on with the last one's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._families: dict[Node, dict[str, Family]] = {}
        self._made: dict[Node, int] = {}
        self._aims: dict[Node, tuple[int, int]] = {}

    def family(self, node: Node, device: str) -> Family:
        return self._families.setdefault(node, {}).setdefault(device, Family(self._worker))

    def aim(self, node: Node, seed: int, earlier: int) -> None:
        if not node.subgraphs:
            self._aims[node] = seed, earlier

    def prepared(self, node: Node, proto: NodeProto) -> tuple[NodeProto, int]:
        """The node to run, and how many of its draws to pass over first."""
        if node not in self._aims:
            return proto, 0
        seed, earlier = self._aims.pop(node)
        if "seed" in node.attributes:
            is_in_step = self._made.get(node, 0) == earlier
            self._made[node] = earlier + 1
            if not is_in_step:
                self._families.pop(node, None)
            return proto, 0 if is_in_step else earlier
        self._families.pop(node, None)
        seeded, seed = NodeProto(), seed % (1 << _SEED_BITS)
        seeded.CopyFrom(proto)
        number = seed if node.op.endswith("Dropout") else float(seed)
        seeded.attribute.append(helper.make_attribute("seed", number))
        return seeded, 0
