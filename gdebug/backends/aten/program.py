"""An FX graph as a `Graph`, with the calls that run it.

A write makes every alias of its target a new value, as a further result of the writing node. So
each dependency is an edge, and a step never has to change a value that an earlier step gave.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.scratch import scratch_bytes
from gdebug.backends.aten.shapes import (
    FORM,
    Form,
    attribute,
    form_of,
    forms_of,
    mutated_groups,
    shared_by,
    storage_groups,
    written_by,
)
from gdebug.backends.frames import relative_scope, source_from
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import has_elements, schema_of
from gdebug.backends.pytorch.randomness import OwnGenerator, random_state
from gdebug.errors import SetupError
from gdebug.graph.model import Graph, Kind, Node, Trait, Value


@dataclass(frozen=True)
class Ref:
    """A value, where it stands among a call's arguments."""

    name: str


@dataclass(frozen=True)
class OpCall:
    target: Any
    args: Any
    kwargs: Any
    results: tuple[str, ...] = ()
    is_tuple: bool = False
    written: tuple[str, ...] = ()
    renewed: tuple[tuple[str, str], ...] = ()
    """(before, after) for the aliases of what it writes to."""
    meta: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class AtenProgram:
    module: fx.GraphModule
    inputs: Mapping[str, Any]
    """The example that fixes its shapes."""
    device: torch.device
    steps: dict[str, OpCall] = field(default_factory=dict)
    stored: dict[str, Any] = field(default_factory=dict)
    forms: dict[str, Form] = field(default_factory=dict)
    mutated: set[str] = field(default_factory=set)
    """The inputs and weights that a run writes to."""
    generators: dict[str, torch.device] = field(default_factory=dict)
    """The inputs that are the state of a device's random generator."""
    pinned_states: Mapping[torch.device, torch.Tensor] = field(default_factory=dict)
    """What a run takes for those inputs, in place of the generators' present states."""

    def given(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What a run that begins now starts from."""
        if not all(map(has_elements, (*self.stored.values(), *self.inputs.values()))):
            raise SetupError(
                "This model or its inputs were built without data, so it can be planned but "
                "not run. Load its weights, and open it again."
            )
        for step in self.steps.values():
            if ops.sets_mode(step.target):
                raise SetupError(
                    f"This export can be drawn but not run node by node: {step.target.__name__} "
                    "sets a mode of the thread, as for vmap, jvp, flex_attention, or torch.cond "
                    'inside torch.autocast. target="compile" runs such a model.'
                )
            if isinstance(own := step.kwargs.get("generator"), OwnGenerator):
                own.rewind()
        states = {
            name: self.pinned_states.get(device, random_state(device))
            for name, device in self.generators.items()
        }
        return {**self.stored, **states, **inputs}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_graph(program: AtenProgram, title: str, prefix: str = "") -> Graph:
    return _FxConverter(program, prefix).graph(title)


class _FxConverter:
    def __init__(self, program: AtenProgram, prefix: str) -> None:
        self.program, self.prefix = program, prefix
        self.owners = storage_groups(program.module.graph)
        self.position = {node: at for at, node in enumerate(self.owners)}
        self.members: dict[fx.Node, list[fx.Node]] = {}
        self.names: dict[fx.Node, Any] = {}
        self.values: dict[str, Value] = {}
        self.needs_grad: set[str] = set()
        self.paths = {node.meta.get("gdebug_path") for node in self.owners}

    def graph(self, title: str) -> Graph:
        program, nodes, inputs = self.program, [], []
        outputs: tuple[str, ...] = ()
        mutated = mutated_groups(self.owners)
        for node, owner in self.owners.items():  # a trace names a weight only when it reads it
            if node.op == "get_attr" and node is not owner and node.users and owner in mutated:
                self._stored(node)
                self.members.setdefault(owner, []).append(node)
        for node in program.module.graph.nodes:
            if node in self.names:
                continue
            if node.op == "output":
                outputs = tuple(self.names[n] for n in _nodes_in(node.args))
            elif node.op == "get_attr" and isinstance(
                attribute(program.module, node), torch.nn.Module
            ):
                continue
            elif node.op in ("placeholder", "get_attr"):
                if node.op == "placeholder" or node.users:
                    self._stored(node)
                inputs += [self.names[node]] if node.op == "placeholder" else []
            elif node.target is operator.getitem and isinstance(self.names[node.args[0]], tuple):
                self.names[node] = self.names[node.args[0]][node.args[1]]
            else:
                nodes.append(self._node(node))
            self.members.setdefault(self.owners[node], []).append(node)
        for name in outputs:
            if self.values[name].kind == "activation":
                self.values[name] = replace(self.values[name], kind="output")
        written = (n for owner in mutated for n in self.members[owner])
        program.mutated = {
            self._label(n) for n in written if n.op != "call_function" and n in self.names
        }
        return Graph(tuple(nodes), self.values, tuple(inputs), outputs, title, {}, program)

    def _label(self, node: fx.Node) -> str:
        return str(node.meta.get("gdebug_path") or self.prefix + node.name)

    def _result_name(self, node: fx.Node) -> str:
        """A weight keeps its name, though an op such as `mean` has it too."""
        name = self.prefix + node.name
        return f"{name}.out" if name in self.paths else name

    def _value(self, name: str, form: Any, kind: Kind, alias_of: str | None = None) -> None:
        if not isinstance(form, Form):
            self.values[name] = Value(name, None, None, kind, alias_of=alias_of, origin=name)
            return
        self.program.forms[name] = form
        self.values[name] = Value(
            name,
            dtype_name(form.dtype),
            form.shape,
            kind,
            form.shape,
            "inference",
            alias_of,
            name,
            strides=form.stride,
        )

    def _stored(self, node: fx.Node) -> None:
        self.names[node] = name = self._label(node)
        self._value(
            name,
            node.meta.get(FORM) or forms_of(node.meta.get("val"), []),
            "input" if node.op == "placeholder" else "weight",
        )
        if node.op == "get_attr":
            self.program.stored[name] = tensor = attribute(self.program.module, node)
            if tensor.numel() == 1 and has_elements(tensor):
                literal = f"{tensor.item():{'d' if type(tensor.item()) in (int, bool) else '.6g'}}"
                self.values[name] = replace(self.values[name], literal=literal)
        if node.meta.get("gdebug_grad"):
            self.needs_grad.add(name)

    def _wire(self, node: fx.Node) -> Any:
        if node not in self.names:
            return attribute(self.program.module, node)
        name = self.names[node]
        return [Ref(item) for item in name] if isinstance(name, tuple) else Ref(name)

    def _results(self, node: fx.Node) -> tuple[tuple[str, ...], bool]:
        forms = node.meta.get(FORM)
        items: dict[Any, str] = {
            u.args[1]: u.name for u in reversed(node.users) if u.target is operator.getitem
        }
        if not isinstance(forms, tuple) and not (items and len(items) == len(node.users)):
            schema = schema_of(node.target)
            return () if schema and not schema.returns else (self._result_name(node),), False
        count = len(forms) if isinstance(forms, tuple) else max(items) + 1
        return tuple(self.prefix + items.get(at, f"{node.name}.{at}") for at in range(count)), True

    def _node(self, node: fx.Node) -> Node:
        name, target = self.prefix + node.name, node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._wire)
        reads = [ref.name for ref in _refs_in((args, kwargs))]
        results, is_tuple = self._results(node)
        forms = node.meta.get(FORM)
        for at, result in enumerate(results):
            form = forms[at] if isinstance(forms, tuple) else forms
            shared = shared_by(node, form)
            self._value(result, form, "activation", self.names.get(shared))  # type: ignore[arg-type]
            if form and form.dtype.is_floating_point and not self.needs_grad.isdisjoint(reads):
                self.needs_grad.update([result] * (ops.name_of(target) != "detach"))
        targets = written_by(node)
        written = tuple(self.names[t] for t in targets)
        for result in results if targets else ():
            self._grow(result)
        renewed = self._renew(node, targets, results)
        self.names[node] = results if is_tuple else next(iter(results), "")
        self.program.steps[name] = OpCall(
            target, args, kwargs, results, is_tuple, written, renewed, node.meta
        )
        bodies = self._bodies(node, name)
        settings = {
            k: _shown(v)
            for k, v in ops.by_name(target, node.args, node.kwargs).items()
            if not _nodes_in(v)
        }
        is_random = ops.is_random(target, node.args, node.kwargs) or any(
            Trait.RANDOM in inner.traits for body in bodies.values() for inner in body.nodes
        )
        fills = any(
            isinstance(v, float) and v in (float("inf"), -float("inf")) for v in settings.values()
        )
        paths = (
            path.partition("@")[0] for path, _ in node.meta.get("nn_module_stack", {}).values()
        )
        return Node(
            name,
            ops.name_of(target),
            tuple(reads),
            results + tuple(after for _, after in renewed),
            getattr(target, "namespace", ""),
            settings | self._facts(node, results, bool(written)),
            relative_scope(paths),
            source_from(node.meta.get("stack_trace") or ""),
            bodies,
            tuple(dict.fromkeys(before for before, _ in renewed if before not in reads)),
            (name,),
            ops.traits_of(ops.name_of(target))
            | (Trait.RANDOM if is_random else Trait.NONE)
            | (Trait.FILLS if fills else Trait.NONE),
            (str(target) if schema_of(target) else ops.name_of(target), repr(settings)),
            scratch_bytes=scratch_bytes(node),
        )

    def _grow(self, result: str) -> None:
        """`resize_` and `out=` can make the storage that they write to larger."""
        base, form = self.values[result], self.program.forms.get(result)
        while base.alias_of:
            base = self.values[base.alias_of]
        is_dense = form and form.is_contiguous() and base.nbytes is not None
        if form and is_dense and form.nbytes > (base.storage_bytes or base.nbytes or 0):
            self.values[base.name] = replace(base, storage_bytes=form.nbytes)

    def _renew(
        self, node: fx.Node, targets: list[fx.Node], results: tuple[str, ...]
    ) -> tuple[tuple[str, str], ...]:
        renewed: dict[str, str] = {}

        def fresh(before: str) -> str:
            if before not in renewed:
                renewed[before] = after = f"{before.partition('@')[0]}@{node.name}"
                self._value(after, self.program.forms.get(before), "activation", before)
            return renewed[before]

        for owner in dict.fromkeys(self.owners[target] for target in targets):
            for alias in self.members[owner]:
                if alias in self.names and any(
                    self.position[u] > self.position[node] for u in alias.users
                ):
                    old = self.names[alias]
                    self.names[alias] = (
                        tuple(map(fresh, old)) if isinstance(old, tuple) else fresh(old)
                    )
        return tuple(renewed.items())

    def _facts(self, node: fx.Node, results: tuple[str, ...], writes: bool) -> dict[str, Any]:
        schema = schema_of(node.target)
        if writes or any(self.values[name].alias_of for name in results):
            how = "in place" if writes else "view"
        else:
            how = "out variant" if form_of(node) and ops.out_variant(node.target) else "allocates"
        facts = {"overload": str(node.target), "schema": str(schema)} if schema else {}
        return facts | {"runs as": how, "requires_grad": not self.needs_grad.isdisjoint(results)}

    def _bodies(self, node: fx.Node, name: str) -> dict[str, Graph]:
        bodies = {}
        for given in (given for given in node.all_input_nodes if given not in self.names):
            body = attribute(self.program.module, given)
            for inner in body.graph.nodes:
                inner.meta.setdefault(FORM, forms_of(inner.meta.get("val"), []))
            inner_program = AtenProgram(
                body,
                {},
                self.program.device,
                self.program.steps,
                self.program.stored,
                self.program.forms,
            )
            bodies[given.name] = to_graph(inner_program, given.name, f"{name}/{given.name}/")
        return bodies


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _refs_in(arguments: Any) -> list[Ref]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, Ref)]


def bound(step: OpCall, values: Mapping[str, Any]) -> tuple[Any, Any]:
    """A step's arguments, with values in place of their names."""
    kwargs = {key: _filled(item, values) for key, item in step.kwargs.items()}
    return _filled(step.args, values), kwargs


def _filled(item: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(item, Ref):
        return values[item.name]
    if isinstance(item, list | tuple):
        return (tuple if isinstance(item, tuple) else list)(_filled(it, values) for it in item)
    return item


def _shown(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_shown(inner) for inner in item]
    return item if isinstance(item, int | float | str | None) else str(item)
