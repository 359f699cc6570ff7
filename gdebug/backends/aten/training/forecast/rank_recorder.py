"""Recording a rank's step as the lives of its storages, with local ops and collectives as nodes.

FSDP frees and refills one storage under the same tensors, which an FX graph cannot say. So here a
value is one life of a storage, and views are no nodes. The graph can be planned, but not run.
"""

import contextlib
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any
from unittest import mock

import torch

from gdebug.backends.aten.program import dtype_name
from gdebug.backends.aten.shapes import Form
from gdebug.backends.aten.tracing import Recorder
from gdebug.backends.aten.training.keys import KeyCounter
from gdebug.backends.aten.training.sums import SUM, GradientSums
from gdebug.backends.pytorch import ops, private
from gdebug.backends.pytorch.modules import tensors_in
from gdebug.graph.model import Kind, Phase, Value


@dataclass(eq=False)
class RankOp:
    """A node, while more may become known of it."""

    name: str
    op: str
    phase: Phase
    place: dict[str, Any]
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    holds: list[str] = field(default_factory=list)
    results: dict[str, int] = field(default_factory=dict)
    """The values that it allocates, each with its place among the op's results."""
    call: tuple[Any, Any, Any, Any] | None = None
    """The op, its arguments and its result, with a `Form` for each tensor."""
    meta: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Life:
    base: str
    """The value that owns the storage; '' while FSDP has freed it."""
    name: str
    """What it holds now."""
    epoch: int = -1
    """How many sharded modules had returned when it was made. -1 if no op made it."""
    weight: str = ""
    """For a gathered weight. Ops read it under this name, so a repeat does not prolong a life."""


class RankRecorder(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, module: torch.nn.Module, caller: FrameType) -> None:
        super().__init__(module, caller)
        self.ops: list[RankOp] = []
        self.values: dict[str, Value] = {}
        self.gradients: dict[str, str] = {}
        self.pinned, self.written, self.gathered = set[str](), set[str](), set[str]()
        self._parameters = dict(module.named_parameters())
        """The sharded ones. FSDP may leave the module with the whole ones in their place."""
        self.loss = ""
        self.still_gathered = 0
        """The bytes of the whole weights that the backward pass does not give back."""
        self.outside: dict[int, torch.Tensor] = {}
        """By id: what it has read that is no weight, no input and no op's result."""
        self._keys, self._names, self._sums = KeyCounter(), Counter[str](), GradientSums()
        self._lives: weakref.WeakKeyDictionary[Any, _Life] = weakref.WeakKeyDictionary()
        self._phase: Phase = "forward"
        self._is_paused, self._epoch = False, 0
        self._unpacked: list[str] = []
        self._counts: list[int] = []
        self._places: list[dict[str, Any]] = []
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            self.resident(name, tensor, "weight")

    def _value(self, name: str, tensor: torch.Tensor, kind: Kind, alias_of: str = "") -> str:
        while name in self.values:
            name += "_"
        shape, held = tuple(tensor.shape), tensor.untyped_storage().nbytes()
        self.values[name] = Value(
            *(name, dtype_name(tensor.dtype), shape, kind, shape, "inference", alias_of or None),
            origin=name,
            storage_bytes=held if held > tensor.nbytes and not alias_of else None,
        )
        return name

    def resident(self, name: str, tensor: torch.Tensor, kind: Kind) -> _Life:
        name = self._value(name, local := private.local_of(tensor), kind)
        return self._lives.setdefault(local.untyped_storage(), _Life(name, name))

    def _life(self, tensor: torch.Tensor) -> _Life:
        if known := self._lives.get(private.local_of(tensor).untyped_storage()):
            return known
        self.outside[id(tensor)] = tensor
        return self.resident(self._fresh("constant"), tensor, "constant")

    def _fresh(self, op: str) -> str:
        self._names[op] += 1
        return f"{op}_{self._names[op] - 1}" if self._names[op] > 1 else op

    def _born(self, tensor: torch.Tensor, life: _Life) -> None:
        self._lives[storage := tensor.untyped_storage()] = life
        weakref.finalize(storage, self._died, life).atexit = False

    def _died(self, life: _Life) -> None:
        if life.base and life.epoch >= 0:
            self.ops[-1].holds.append(life.base)
        life.base = ""

    def _read(self, tensor: torch.Tensor) -> str:
        life = self._life(tensor)
        if self._phase == "forward" and life.epoch < self._epoch:  # as the tape's `within` has it
            self.pinned.add(life.base)
        return life.weight or life.name

    @contextlib.contextmanager
    def following(self, module: torch.nn.Module) -> Iterator[None]:
        self._keys.follow(module)
        for name, part in module.named_modules():
            if private.is_fsdp_unit(part):
                part.register_forward_pre_hook(partial(self._note_gathered, name))
                part.register_forward_hook(self._next_epoch, prepend=True)
            if name:
                part.register_forward_pre_hook(partial(self.enter, name), prepend=True)
                part.register_forward_hook(self.leave, always_call=True)
        resize = torch.UntypedStorage.resize_

        def resized(storage: Any, nbytes: int) -> Any:
            result = resize(storage, nbytes)
            if (life := self._lives.get(storage)) and life.epoch >= 0:
                self._resize(life, nbytes)
            return result

        unseen = private.around_sharding_rules(self._unseen)
        with mock.patch.object(torch.UntypedStorage, "resize_", resized), unseen, self:
            yield

    def _next_epoch(self, *_: Any) -> None:
        self._epoch += 1

    def _note_gathered(self, prefix: str, part: torch.nn.Module, _inputs: Any) -> None:
        for name, parameter in part.named_parameters(prefix):
            local = private.local_of(parameter)
            life = self._lives.get(local.untyped_storage())
            if life and life.epoch >= 0 and not life.weight:
                life.weight = self._value(f"{name} (gathered)", local, "weight")
                self.gathered.add(life.base)

    def _resize(self, life: _Life, nbytes: int) -> None:
        self._died(life)
        if nbytes:
            op = self._op("resize_", self._where())
            life.base = life.name = op.name
            self.values[op.name] = Value(op.name, "uint8", (nbytes,), "activation", (nbytes,))
            op.outputs.append(op.name)
            (self.gathered if life.weight else self.pinned).add(op.name)

    def _op(self, op: str, place: dict[str, Any]) -> RankOp:
        self.ops.append(RankOp(self._fresh(op), op, self._phase, place, holds=self._unpacked))
        self._unpacked = []
        return self.ops[-1]

    def _where(self) -> dict[str, Any]:
        if self._phase == "forward":
            return self._place()
        if (number := private.running_autograd_node()) is None:
            return {}
        return self._places[min(bisect_left(self._counts, number + 1), len(self._places) - 1)]

    def pack(self, tensor: torch.Tensor) -> Any:
        """Autograd gets no storage, so each dies when Python lets go of it, as under a plan."""
        local, life = private.local_of(tensor), self._life(tensor)
        if life.epoch < 0 or life.weight:
            return lambda: tensor
        self._read(local)
        if not self._keys.is_inside:
            self.pinned.add(life.base)
        life, form, wrap = replace(life), Form.of(local), private.wrapper_like(tensor)

        def unpack() -> torch.Tensor:
            made = torch.empty_strided(form.shape, form.stride, dtype=form.dtype)
            self._born(made, replace(life))
            self._unpacked.append(life.base)
            return wrap(made)

        return unpack

    def unpack(self, saved: Any) -> Any:
        return self._unseen(saved)()

    def _unseen(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def paused(*args: Any, **kwargs: Any) -> Any:
            before, self._is_paused = self._is_paused, True
            try:
                return work(*args, **kwargs)
            finally:
                self._is_paused = before

        return paused

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, ops.name_of(func)
        if any(map(private.is_distributed_type, types)):
            self._sums.pass_over()
            return NotImplemented  # it comes back as ops on local tensors
        if name == "wait_tensor":
            return args[0]
        result = func(*args, **kwargs)
        if self._is_paused or func.namespace in ("prim", "profiler"):
            return result
        given, place = tensors_in((args, kwargs)), self._where()
        is_c10d = func.namespace == "c10d"  # these do not declare that they write
        written = tensors_in(args[:1]) if is_c10d else ops.written(func, args, kwargs)
        written = [] if torch.Tag.inplace_view in func.tags else written
        old = set(map(private.storage_id, given))
        results = result if isinstance(result, list | tuple) else [result]
        made = {
            at: tensor
            for at, tensor in enumerate(results)
            if isinstance(tensor, torch.Tensor) and private.storage_id(tensor) not in old
        }
        if name == "lift_fresh":
            self._life(result)
            self.outside.pop(id(result), None)
        elif made or written:
            op = self._op(name, place)
            op.call = (
                func,
                *private.pytree.tree_map_only(torch.Tensor, Form.of, (args, kwargs, result)),
            )
            op.inputs = [] if name == "empty_like" else list(map(self._read, given))
            self._note_results(op, made, written)
            op.meta[SUM] = self._sums.is_in_place(func, args)
            can_repeat = func.namespace == "aten" and not private.is_in_autograd_function()
            self._keys.count(func, op, can_repeat and kwargs.get("generator") is None)
            place = place if self._phase == "backward" else place | {"forward": op.name}
        if self._phase == "forward":
            self._counts.append(private.autograd_count())
            self._places.append(place)
        return result

    def _note_results(
        self, op: RankOp, made: dict[int, torch.Tensor], written: Sequence[torch.Tensor]
    ) -> None:
        for at, tensor in made.items():
            name = self._value(f"{op.name}_out{at}" if at else op.name, tensor, "activation")
            self._born(tensor, _Life(name, name, self._epoch))
            op.results[name] = at
        op.outputs += op.results
        for tensor in written:
            life, is_whole = self._life(tensor), tensor.nbytes == tensor.untyped_storage().nbytes()
            is_own = op.call and op.call[0].namespace == "aten" and life.epoch == self._epoch
            if self._keys.is_inside and is_own and is_whole and len(written) == 1:
                life.base = life.name = self._value(op.name, tensor, "activation")  # as if pure
                op.results[life.name] = 0
            else:
                life.name = self._value(f"{life.base}@{op.name}", tensor, "activation", life.base)
                self.written.add(life.base)
                self.gathered.update([life.base] * ("allgather" in op.op))
            op.outputs.append(life.name)

    def begin_backward(self, loss: torch.Tensor) -> None:
        """What Python still holds cannot be dropped."""
        self.loss, self._phase = self._life(loss).name, "backward"
        self.pinned.update(life.base for life in self._lives.values())
        self._sums.follow(loss)

    def end(self) -> None:
        self._keys.end()
        self._is_paused = True
        writers = {name: op for op in self.ops for name in op.outputs}
        lives = set(self._lives.values())
        for path, parameter in self._parameters.items():
            if parameter.grad is not None:
                local, life = private.local_of(parameter.grad), self._life(parameter.grad)
                self.gradients[path] = self._value(f"{path}_grad", local, "output", life.base)
                writers[life.name].outputs.append(self.gradients[path])
                lives.discard(life)
        whole = (self.values[name] for name in self.gathered & {life.base for life in lives})
        self.still_gathered = sum(value.storage_bytes or value.nbytes or 0 for value in whole)
        for life in lives:
            self._died(life)
        for life in self._lives.values():
            life.base = ""
