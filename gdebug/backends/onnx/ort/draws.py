"""The generators of random nodes. Each lives in a session, and cannot be set once that is built."""

from collections.abc import Mapping

from onnx import NodeProto, helper

from gdebug.backends.onnx.model import protos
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
        self._fixed: dict[Node, NodeProto] = {}

    def family(self, node: Node, device: str) -> Family:
        return self._families.setdefault(node, {}).setdefault(device, Family(self._worker))

    def aim(self, node: Node, seed: int, earlier: int) -> None:
        if not node.subgraphs:
            self._aims[node] = seed, earlier

    def fix(self, node: Node, proto: NodeProto, seeds: Mapping[str, int]) -> bool:
        self._fixed[node] = fixed = NodeProto()
        fixed.CopyFrom(proto)
        return _seed_within(fixed, node, seeds)

    def prepared(self, node: Node, proto: NodeProto) -> tuple[NodeProto, int]:
        """The node to run, and how many of its draws to pass over first."""
        if node in self._fixed:
            self._families.pop(node, None)
            return self._fixed.pop(node), 0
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
        seeded = NodeProto()
        seeded.CopyFrom(proto)
        _set_seed(seeded, seed)
        return seeded, 0


def _set_seed(proto: NodeProto, seed: int) -> None:
    seed %= 1 << _SEED_BITS
    number = seed if proto.op_type.endswith("Dropout") else float(seed)
    stated = next((each for each in proto.attribute if each.name == "seed"), None)
    (stated or proto.attribute.add()).CopyFrom(helper.make_attribute("seed", number))


def _seed_within(proto: NodeProto, node: Node, seeds: Mapping[str, int]) -> bool:
    """False for a call of a local function, whose nodes serve other calls too."""
    if not node.subgraphs:
        _set_seed(proto, seeds[node.name])
        return True
    bodies = dict(protos.bodies(proto))
    return bodies.keys() == node.subgraphs.keys() and all(
        _seed_within(inner_proto, inner, seeds)
        for key, body in node.subgraphs.items()
        for inner_proto, inner in zip(bodies[key].node, body.nodes, strict=False)
        if inner.name in seeds
    )
