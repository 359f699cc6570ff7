"""Shapes, strides and aliasing of each node, from fake tensors. Equal calls are tried once."""

import math
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import (
    FakeTensorMode,
    HigherOrderOperator,
    pytree,
    schema_of,
    storage_id,
)
from gdebug.backends.pytorch.state import is_plain
from gdebug.backends.quiet import quiet

FORM = "gdebug_form"
_BASIS = "gdebug_basis"  # what the form was worked out from

_MAY_COPY = ("to", "type_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")


@dataclass(frozen=True)
class Form:
    """A tensor without its elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    shares: int | None = None
    """Which of its node's input nodes it shares storage with."""

    @staticmethod
    def of(tensor: torch.Tensor, shares: int | None = None) -> "Form":
        stride = tensor.stride() if tensor.layout == torch.strided else ()
        return Form(tuple(tensor.shape), stride, tensor.dtype, tensor.device, shares)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unshared(self) -> "Form":
        return replace(self, shares=None)

    def is_laid_out_as(self, other: "Form") -> bool:
        return self.unshared() == other.unshared()

    def is_contiguous(self, order: Iterable[int] | None = None) -> bool:
        """`order` lists the axes from the innermost out."""
        expected = 1
        for axis in order or reversed(range(len(self.shape))):
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True


def form_of(node: Any) -> Form | None:
    """None for what is no tensor, or depends on data."""
    found = node.meta.get(FORM) if isinstance(node, fx.Node) else None
    return found if isinstance(found, Form) else None


def attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def forms_of(result: Any, inputs: list[Any]) -> Any:
    """A Form, a tuple of them or None, for what a call on `inputs` returned."""
    if isinstance(result, list | tuple):
        return tuple(forms_of(item, inputs) for item in result)
    if not isinstance(result, torch.Tensor):
        return None
    sharing = (
        at
        for at, given in enumerate(inputs)
        if isinstance(given, torch.Tensor) and storage_id(given) == storage_id(result)
    )
    return Form.of(result, next(sharing, None))


class Shapes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._known: dict[Hashable, Any] = {}

    def refresh(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            self.update(module, node)

    def update(self, module: fx.GraphModule, node: fx.Node) -> None:
        if node.op == "get_attr":
            if (stored := attribute(module, node)) is not node.meta.get(_BASIS):
                node.meta[FORM], node.meta[_BASIS] = forms_of(stored, []), stored
        elif node.target is operator.getitem:
            whole = node.all_input_nodes[0].meta.get(FORM)
            item = whole[node.args[1]] if isinstance(whole, tuple) else None  # type: ignore[index]
            node.meta[FORM] = replace(item, shares=0) if isinstance(item, Form) else None
        elif node.op == "call_function":
            fed = (given.meta.get(FORM) for given in node.all_input_nodes)
            basis, last = (node.target, node.args, node.kwargs, *fed), node.meta.get(_BASIS, ())
            if len(basis) != len(last) or not all(map(operator.is_, basis, last)):
                # What fake tensors cannot tell, a trace has seen.
                node.meta[FORM] = self.infer(module, node) or node.meta.get("gdebug_seen")
                node.meta[_BASIS] = basis

    def infer(
        self, module: fx.GraphModule, node: fx.Node, autocast: torch.dtype | None = None
    ) -> Any:
        inputs = node.all_input_nodes
        held = [
            attribute(module, n) if n.op == "get_attr" and not form_of(n) else form_of(n)
            for n in inputs
        ]
        if ops.sets_mode(node.target) or any(item is None for item in held):
            return None
        places = {given: at for at, given in enumerate(inputs)}
        call = fx.map_arg((node.args, node.kwargs), lambda given: f"%{places[given]}")
        key = node.target, repr(call), tuple(held), autocast
        if key not in self._known:
            with quiet("torch._subclasses.fake_tensor"):
                self._known[key] = self._try(node, held, autocast)
        return self._known[key]

    def _try(self, node: fx.Node, held: list[Any], autocast: torch.dtype | None) -> Any:
        device = next((item.device.type for item in held if isinstance(item, Form)), "cpu")
        try:
            with (
                self._mode,
                torch.no_grad(),
                torch.autocast(device, autocast, autocast is not None, False),
            ):
                fakes = [
                    torch.empty_strided(f.shape, f.stride, dtype=f.dtype, device=f.device)
                    if isinstance(f, Form)
                    else f
                    for f in held
                ]
                args, kwargs = fx.map_arg(
                    (node.args, node.kwargs),
                    dict(zip(node.all_input_nodes, fakes, strict=True)).get,
                )
                return forms_of(node.target(*args, **kwargs), fakes)  # type: ignore[operator]
        except Exception:  # its result depends on data, or it has no fake kernel
            return None


def storage_groups(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """node → the node that owns its storage. Where a form is unknown, sharing is assumed."""
    owners: dict[fx.Node, fx.Node] = {}
    holders: dict[int, fx.Node] = {}
    for node in graph.nodes:
        found = node.meta.get(FORM)
        forms = [f for f in (found if isinstance(found, tuple) else [found]) if isinstance(f, Form)]
        shared = next((form.shares for form in forms if form.shares is not None), None)
        targets = ops.written(node.target, node.args, node.kwargs)
        if (held := _weight(node)) is not None:
            owners[node] = holders.setdefault(storage_id(held), node)
        elif node.op != "call_function" or not node.all_input_nodes:
            owners[node] = node
        elif (viewed := _viewed_by_pick(node)) is not None:
            owners[node] = owners[viewed]
        elif (counterpart := _first_pick_of_own_storage(node)) is not None:
            owners[node] = counterpart
        elif ops.name_of(node.target) == "set_":
            owners[node] = owners[node.all_input_nodes[-1]]
        elif targets:
            owners[node] = owners[targets[0]]
        elif shared is not None or (not forms and ops.may_alias(node.target)):
            owners[node] = owners[node.all_input_nodes[shared or 0]]
        else:
            owners[node] = node
    return owners


def _weight(node: fx.Node) -> torch.Tensor | None:
    module = node.graph.owning_module if node.op == "get_attr" else None
    found = attribute(module, node) if module else None
    return found if isinstance(found, torch.Tensor) and is_plain(found) else None


def shared_by(node: fx.Node, form: Form | None) -> fx.Node | None:
    """The input whose storage a result of this form uses."""
    inputs, name = node.all_input_nodes, ops.name_of(node.target)
    if name == "set_":
        return inputs[-1]
    if form:
        return None if form.shares is None else inputs[form.shares]
    if not (inputs and schema_of(node.target) and ops.may_alias(node.target)):
        return None
    if name not in _MAY_COPY:
        return next(iter(written_by(node)), inputs[0])
    traced: Any = [each.meta.get("val") for each in (node, inputs[0])]  # they have symbolic sizes
    is_known = all(isinstance(each, torch.Tensor) for each in traced)
    return inputs[0] if is_known and len(set(map(storage_id, traced))) == 1 else None


def _viewed_by_pick(node: fx.Node) -> fx.Node | None:
    """Each result of a region may be a view of another operand."""
    whole = node.all_input_nodes[0]
    forms = whole.meta.get(FORM) if node.target is operator.getitem and _bodies(whole) else None
    form = forms[node.args[1]] if isinstance(forms, tuple) else None  # type: ignore[index]
    is_view = isinstance(form, Form) and form.shares is not None
    return whole.all_input_nodes[form.shares] if is_view else None  # type: ignore[union-attr]


def _first_pick_of_own_storage(node: fx.Node) -> fx.Node | None:
    """The results of one op, such as a batch norm's, each have a storage of their own."""
    if node.target is not operator.getitem:
        return None
    whole = node.all_input_nodes[0]
    forms = whole.meta.get(FORM)
    if (
        not isinstance(forms, tuple)
        or ops.may_alias(whole.target)
        or any(form and getattr(form, "shares", 0) is not None for form in forms)
        or any(user.target is not operator.getitem for user in whole.users)
    ):
        return None
    return min(user for user in whole.users if user.args[1] == node.args[1])


def mutated_groups(owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    return {owners[target] for node in owners for target in written_by(node)}


def _bodies(node: fx.Node) -> list[fx.Graph]:
    module = node.graph.owning_module
    if module is None or not isinstance(node.target, HigherOrderOperator):
        return []
    held = (attribute(module, given) for given in node.all_input_nodes if given.op == "get_attr")
    return [body.graph for body in held if isinstance(body, fx.GraphModule)]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that it writes to, also inside a body such as a `no_grad` region."""
    found = ops.written(node.target, node.args, node.kwargs)
    for body in _bodies(node):
        written = {target for inner in body.nodes for target in written_by(inner)}
        for inner in reversed(body.nodes):
            if inner in written and inner.op == "call_function" and ops.may_alias(inner.target):
                written.update(inner.all_input_nodes[: None if _bodies(inner) else 1])
        takes = reversed(body.find_nodes(op="placeholder"))
        pairs = zip(takes, reversed(pytree.tree_leaves(node.args)), strict=False)
        found += [given for own, given in pairs if own in written and isinstance(given, fx.Node)]
    return found
