"""Matching two graphs that no optimizer links: two exports, or a model and its quantized copy.

Evidence is taken from the strongest to the weakest: the graphs' ends and weights, then position
next to what is matched, then equal names. Names come last, as exporters number them anew.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from gdebug.graph.lineage import Evidence
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import is_float

_SUFFIXES = ("_quantized", "_fp16", "_cast", "_DequantizeLinear_Output")
_MANY_USERS = 256
"""A value comes up again with each user that is paired. With more, they are looked at once."""


def pair_ends(
    left: Sequence[str], right: Sequence[str], keys: Sequence[str] = ()
) -> dict[str, str]:
    """right → left inputs or outputs: by name, and the rest by position.

    `keys` are the user's own names for the left ones, such as those of a module's output dict.
    """
    known = {name: name for name in left} | dict(zip(keys, left, strict=False))
    pairs = {name: known[name] for name in right if name in known}
    taken = set(pairs.values())
    rest = [n for n in right if n not in pairs], [n for n in left if n not in taken]
    return pairs | dict(zip(*rest, strict=False))


def match(left: Graph, right: Graph, output_keys: Sequence[str] = ()) -> Evidence:
    return _Matcher(left, right).run(output_keys)


def _converts(node: Node) -> bool:
    """Not an op that also computes, such as QLinearConv."""
    return Trait.CASTS in node.traits or node.op.endswith("uantizeLinear")


def _family(op: str) -> str:
    return op.removeprefix("QLinear").removesuffix("Integer").removesuffix("NBits")


def _stem(name: str) -> str:
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    return name


class _Side:
    """A graph as it looks with its casts and quantization steps left out."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.source: dict[str, str] = {}
        self.users: dict[str, list[Node]] = {}
        self.rescaled: dict[str, str] = {}
        """an integer product → its float value"""
        for node in graph.nodes:
            if _converts(node) and node.inputs:
                self.source[node.outputs[0]] = self.root(node.inputs[0])
            elif self._rescales(node):
                self.source[node.outputs[0]] = self.root(node.inputs[0])
                self.rescaled[self.root(node.inputs[0])] = node.outputs[0]
            else:
                for name in dict.fromkeys(map(self.root, node.reads)):
                    self.users.setdefault(name, []).append(node)
        self.future: dict[str, int] = {}
        for _ in range(4):  # the ops a few steps on, to tell sibling branches apart
            self.future = {
                node.name: hash(
                    (
                        _family(node.op),
                        *sorted(self.future.get(u.name, 0) for u in self.after(node)),
                    )
                )
                for node in graph.nodes
            }

    def _rescales(self, node: Node) -> bool:
        """The Mul that a dynamic quantizer puts behind a product, which is none of the model's."""
        if node.op != "Mul" or (product := self.root(node.inputs[0])) in self.rescaled:
            return False
        maker = self.graph.producers.get(product)
        return maker is not None and maker.op == "MatMulInteger" and product != node.inputs[0]

    def root(self, name: str) -> str:
        return self.source.get(name, name)

    def after(self, node: Node) -> Iterator[Node]:
        return (user for name in node.writes for user in self.users.get(name, []))

    def weight_users(self) -> dict[str, Node]:
        """The weights that only one node uses, and that are no mere scalars or shapes."""
        return {
            _stem(name): users[0]
            for name, users in self.users.items()
            if len(users) == 1
            and (value := self.graph.values.get(name)) is not None
            and value.kind == "weight"
            and value.literal is None
        }


class _Matcher:
    def __init__(self, left: Graph, right: Graph) -> None:
        self.left, self.right = _Side(left), _Side(right)
        self.pairs: dict[str, str] = {}
        self.taken: set[str] = set()
        self.counterparts: dict[str, str] = {}
        self.open: deque[tuple[str, str]] = deque()
        self.seen: list[tuple[str, str]] = []
        self.scanned: set[tuple[str, str, bool]] = set()

    def run(self, output_keys: Sequence[str]) -> Evidence:
        left, right = self.left.graph, self.right.graph
        ends = pair_ends(left.inputs, right.inputs)
        ends |= pair_ends(left.outputs, right.outputs, output_keys)
        weights = self.left.weight_users()
        for stem, node in self.right.weight_users().items():
            if stem in weights and self._sizes(self.left, weights[stem]) == self._sizes(
                self.right, node
            ):
                self._pair(weights[stem], node)
        self.open.extend((self.left.root(old), self.right.root(new)) for new, old in ends.items())
        self._spread(guess=False)
        outermost = {node.name: node for node in left.nodes}
        for node in right.nodes:
            old = outermost.get(node.name)
            if old is not None and not _converts(node) and old.signature == node.signature:
                self._pair(old, node)
                self._spread(guess=False)
        self.open.extend(self.seen)
        self._spread(guess=True)
        self._by_order()
        self._finish(ends)
        return Evidence(self.counterparts, self.pairs, trust_names=False)

    @staticmethod
    def _sizes(side: _Side, node: Node) -> object:
        return side.graph.values[node.writes[0]].sizes if node.writes else None

    def _pair(self, old: Node, new: Node) -> None:
        if new.name in self.pairs or old.name in self.taken or _family(old.op) != _family(new.op):
            return
        self.pairs[new.name] = old.name
        self.taken.add(old.name)
        flows = list(zip(old.writes, new.writes, strict=False))
        if old.op == new.op:
            self.counterparts.update((now, was) for was, now in flows if self._are_alike(was, now))
            flows += zip(old.reads, new.reads, strict=False)
        else:
            flows.append((old.reads[0], new.reads[0]))
        for was, now in zip(old.writes[:1], new.writes, strict=False):
            if was in self.left.rescaled or now in self.right.rescaled:
                was, now = self.left.rescaled.get(was, was), self.right.rescaled.get(now, now)
                self.counterparts[now] = was
        self.open.extend((self.left.root(was), self.right.root(now)) for was, now in flows)
        for key, body in new.subgraphs.items():
            if key in old.subgraphs:
                self.pairs.update(match(old.subgraphs[key], body).pairs)

    def _are_alike(self, was: str, now: str) -> bool:
        dtypes = self.left.graph.values[was].dtype, self.right.graph.values[now].dtype
        return dtypes[0] == dtypes[1] or all(map(is_float, dtypes))

    def _spread(self, guess: bool) -> None:
        """Pair the makers and the users of values that correspond."""
        while self.open:
            was, now = self.open.popleft()
            if not guess:
                self.seen.append((was, now))
            old, new = self.left.graph.producers.get(was), self.right.graph.producers.get(now)
            if old and new and self._sizes(self.left, old) == self._sizes(self.right, new):
                self._pair(old, new)
            olds, news = self.left.users.get(was, []), self.right.users.get(now, [])
            if len(olds) + len(news) > _MANY_USERS:
                if (was, now, guess) in self.scanned:
                    continue
                self.scanned.add((was, now, guess))
            if was not in self.left.graph.constants or guess:
                self._pair_among(olds, news, guess)

    def _pair_among(self, olds: Iterable[Node], news: Iterable[Node], guess: bool) -> None:
        for exact in (False, True, *([None] if guess else [])):
            groups: dict[object, tuple[list[Node], list[Node]]] = {}
            for at, (side, nodes) in enumerate(((self.left, olds), (self.right, news))):
                for node in nodes:
                    if node.name not in (self.taken, self.pairs)[at]:
                        key = _family(node.op), exact and side.future[node.name]
                        groups.setdefault(key, ([], []))[at].append(node)
            for old, new in groups.values():
                if len(old) == len(new) == 1 or (guess and exact is not False):
                    for pair in zip(old, new, strict=False):
                        self._pair(*pair)

    def _by_order(self) -> None:
        """Conversions were looked through. Those that both graphs have are the same nodes."""
        for new in self.right.graph.nodes:
            if _converts(new) and new.inputs and new.name not in self.pairs:
                source = self.counterparts.get(new.inputs[0], new.inputs[0])
                for old in self.left.graph.consumers.get(source, []):
                    if old.signature == new.signature:
                        self._pair(old, new)

    def _finish(self, ends: dict[str, str]) -> None:
        """What feeds the same slot of paired nodes corresponds, whatever made it."""
        left, right = self.left.graph, self.right.graph
        claimed = Counter(self.counterparts.values())
        for name, old_name in self.pairs.items():
            old, new = left.by_name[old_name], right.by_name[name]
            for was, now in zip(old.reads, new.reads, strict=False) if old.op == new.op else ():
                if not claimed[was] or was not in left.producers:
                    self.counterparts.setdefault(now, was)
        self.counterparts.update(ends)
