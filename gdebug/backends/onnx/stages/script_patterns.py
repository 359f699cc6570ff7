"""How near a graph comes to a rewrite rule's pattern.

onnxscript's matcher stops at the first op that differs, so it cannot tell an attention block with
one stray Cast from any other MatMul. This one goes on past the fault, and counts what else fits.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

_MOST_EDITS = 2
"""Nodes that may be skipped or stood in for, along one path of the pattern."""
_COMMUTATIVE = ("Add", "Mul")


@dataclass(frozen=True, eq=False)
class WantedOp:
    op: str
    is_op: Callable[[ir.Node], bool]
    attribute_fault: Callable[[ir.Node], str | None]
    inputs: tuple["Wanted", ...]

    @cached_property
    def least(self) -> frozenset["WantedOp"]:
        """The ops of its smallest form."""
        return frozenset({self}).union(*map(_least, self.inputs))


@dataclass(frozen=True, eq=False)
class WantedConstant:
    text: str
    fits: Callable[[ir.TensorProtocol], bool]


@dataclass(frozen=True, eq=False)
class Alternatives:
    options: tuple["Wanted", ...]


Wanted = WantedOp | WantedConstant | Alternatives | None
"""None takes any value."""


def _least(wanted: Wanted) -> frozenset[WantedOp]:
    if isinstance(wanted, Alternatives):
        return min(map(_least, wanted.options), key=len)
    return wanted.least if isinstance(wanted, WantedOp) else frozenset()


@dataclass(frozen=True)
class Fault:
    node: ir.Node
    reason: str
    cost: float = 1
    """Less if only a number or an order is wrong."""


@dataclass(frozen=True)
class Fit:
    nodes: frozenset[ir.Node] = frozenset()
    faults: tuple[Fault, ...] = ()

    @property
    def score(self) -> float:
        return len(self.nodes) - sum(fault.cost for fault in self.faults)

    def __add__(self, other: "Fit") -> "Fit":
        return Fit(self.nodes | other.nodes, tuple(dict.fromkeys(self.faults + other.faults)))

    def resembles(self, pattern: WantedOp) -> bool:
        return len(self.nodes) >= min(3, len(pattern.least) / 2)

    def is_close_to(self, pattern: WantedOp) -> bool:
        """Any two ops have a neighbour of the wrong kind somewhere, so that takes three."""
        matched, faults = len(self.nodes), len(self.faults)
        is_most = matched >= max(3 if faults else 2, 0.7 * len(pattern.least))
        return is_most and faults <= max(1, matched // 4)


def fit(pattern: WantedOp, root: ir.Node) -> Fit:
    """`root` has the pattern's last op."""
    return _Fitting().node(pattern, root, _MOST_EDITS)


def _best(fits: list[Fit]) -> Fit:
    return max(fits, key=lambda found: (found.score, -len(found.faults)))


def _named(wanted: Wanted) -> str:
    if isinstance(wanted, Alternatives):
        return " or ".join(dict.fromkeys(map(_named, wanted.options)))
    return wanted.op if isinstance(wanted, WantedOp) else wanted.text if wanted else "any value"


def _found(value: ir.Value | None) -> str:
    if value is None:
        return "no input"
    if (tensor := value.const_value) is not None:
        if not len(tensor.shape) and tensor.dtype != ir.DataType.STRING:
            return f"the constant {float(tensor.numpy().item()):g}"
        return f"a constant of shape {list(tensor.shape.numpy())}"
    maker = value.producer()
    return maker.op_type if maker else "an input of the graph"


@dataclass
class _Fitting:
    known: dict[Hashable, Fit] = field(default_factory=dict)

    def node(self, wanted: WantedOp, node: ir.Node, edits: int) -> Fit:
        key = wanted, node, edits
        if key not in self.known:
            reason = wanted.attribute_fault(node)
            own = Fit(frozenset({node}), (Fault(node, reason, 0.5),) if reason else ())
            found = self._inputs(wanted, node, edits)
            if found.faults and node.op_type in _COMMUTATIVE:
                swap = Fault(node, f"wanted this {node.op_type}'s inputs in the other order", 0.5)
                swapped = Fit(faults=(swap,)) + self._inputs(wanted, node, edits, -1)
                if all(fault.cost < 1 for fault in swapped.faults):
                    found = _best([found, swapped])
            self.known[key] = own + found
        return self.known[key]

    def _inputs(self, wanted: WantedOp, node: ir.Node, edits: int, direction: int = 1) -> Fit:
        given = [*list(node.inputs)[::direction], *[None] * len(wanted.inputs)]
        pairs = zip(wanted.inputs, given, strict=False)
        return sum((self._value(*pair, node, edits) for pair in pairs), Fit())

    def _value(
        self, wanted: Wanted, value: ir.Value | None, reader: ir.Node, edits: int, name: str = ""
    ) -> Fit:
        """`name` stands for all the alternatives that `wanted` is one of."""
        if wanted is None:
            return Fit()
        name = name or _named(wanted)
        if isinstance(wanted, Alternatives):
            fits = []
            for option in wanted.options:  # the real matcher takes the first that fits
                fits.append(self._value(option, value, reader, edits, name))
                if not fits[-1].faults:
                    return fits[-1]
            return _best(fits)
        maker = value.producer() if value else None
        if isinstance(wanted, WantedConstant):
            tensor = value.const_value if value else None
            if tensor is not None and wanted.fits(tensor):
                return Fit()
            reason = f"wanted {name}, found {_found(value)}"
            return Fit(faults=(Fault(reader, reason, 1 if tensor is None else 0.5),))
        if maker and wanted.is_op(maker):
            return self.node(wanted, maker, edits)
        is_constant = value is not None and value.const_value is not None
        at = reader if maker is None or is_constant else maker
        found = f"{at.op_type} of another domain" if at is maker and at.op_type == wanted.op else ""
        stop = Fit(faults=(Fault(at, f"wanted {name}, found {found or _found(value)}"),))
        if maker is None or not edits:
            return stop
        onward = [self._value(wanted, earlier, maker, edits - 1) for earlier in maker.inputs[:3]]
        if len(maker.inputs) == len(wanted.inputs):
            onward.append(self._inputs(wanted, maker, edits - 1))
        return _best([stop, *(stop + rest for rest in onward)])
