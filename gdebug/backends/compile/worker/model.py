"""The user's model in the worker. Each call begins from the state in which it was sent."""

import contextlib
import copy
import hashlib
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gdebug.backend.reference import written
from gdebug.backends.arrays import to_array
from gdebug.backends.compile.messages import LEFT, Carried, Ran
from gdebug.backends.compile.parcels import read_tensors, unpack
from gdebug.backends.compile.private.state import Surroundings, forget_compiling
from gdebug.backends.compile.users_code import is_users
from gdebug.backends.compile.worker.holders import containers_in, held_in, is_renewed, sharing
from gdebug.backends.compile.worker.returned import form_of, leaves_of
from gdebug.backends.pytorch.modules import Call, as_module, borrowed, refuse_lazy
from gdebug.backends.pytorch.outputs import loss_of, tensors_of
from gdebug.backends.pytorch.private import set_version
from gdebug.backends.pytorch.randomness import random_state
from gdebug.backends.pytorch.reference import has_reentrant_checkpoint
from gdebug.backends.pytorch.state import OF_EVERY_MODULE, is_same_content, quick_stamp
from gdebug.errors import ModelError, UsageError
from gdebug.graph.tracing import GRADIENT

LOSS = "loss"
_CARRIED = (bool, int, float, str)
Results = dict[str, Any]
"""By role: "output 0", "loss", "gradient of w"."""


@dataclass(frozen=True)
class InputCopy:
    """One copy of some inputs."""

    call: Call
    tensors: dict[str, torch.Tensor]
    carried: Carried
    """What the calls before it have left."""
    form: dict[str, str] = field(default_factory=dict)
    """Of what the call on it returned."""
    turns: list[str] = field(default_factory=list)
    """A digest of the random generator's state before the backward pass."""


class SentModel:
    def __init__(self, path: Path, device: str) -> None:
        self._path, self.device = path, torch.device(device)
        parcel = unpack(path, device, is_large=True)
        _custom_ops, self.function, self._loss, surroundings = parcel.content
        self.surroundings: Surroundings = surroundings
        forget_compiling(self.function)
        self._patches = parcel.patches
        self.module = as_module(self.function)
        if self.module is not self.function:
            held = set(self.module.modules())
            for part in (part for part in parcel.modules if part not in held):
                held.update(part.modules())
                self.module.add_module(f"{type(part).__name__.lower()}_{len(held)}", part)
        refuse_lazy(self.module)
        named = (*self.module.named_parameters(), *self.module.named_buffers())
        names = {id(tensor): name for name, tensor in named}
        self.weights = {names.get(id(t), f"tensor_{at}"): t for at, t in enumerate(parcel.tensors)}
        self.paths = {id(part): name for name, part in self.module.named_modules()}
        self._globals = [(space, dict(space)) for space in parcel.namespaces]
        roots = [it for space in parcel.namespaces for it in _own_names(space).values()]
        roots += (it for part in self.module.modules() for it in _own_names(vars(part)).values())
        self._containers = [(it, copy.copy(it)) for it in containers_in(roots)]
        self.has_lost_hooks = parcel.has_lost_hooks
        self._written: dict[Path, dict[str, None]] = {}
        """By inputs: the inputs and weights that any call on them has written to."""
        self.unsteady: dict[bool, tuple[str, ...]] = {}
        """With and without gradients: the results that eager mode does not repeat."""

    @contextlib.contextmanager
    def surrounded(self) -> Iterator[None]:
        """The process is as the user's was."""
        with self.surroundings.applied(), self._patches.applied():
            yield

    def example(self, inputs: Path) -> InputCopy:
        parcel = unpack(inputs, str(self.device))
        args, kwargs, named, carried = parcel.content
        known = set(map(id, named.values()))
        others = {f"input_{at}": t for at, t in enumerate(parcel.tensors) if id(t) not in known}
        return InputCopy(Call(args, kwargs), named | others, carried)

    @contextlib.contextmanager
    def calling(self, train: bool) -> Iterator[None]:
        for space, names in self._globals:  # another session may share the module
            space.update(names)
        for container, items in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        stamps = self._stamps()
        try:
            with borrowed(self.module, train=train):
                torch.manual_seed(0)
                random.seed(0)
                np.random.seed(0)
                yield
        finally:
            self._restore(stamps)

    def _stamps(self) -> dict[str, tuple[int, Hashable]]:
        """Eager mode does not count a write through `.data`, and compiled code does."""
        return {name: quick_stamp(t) for name, t in self.weights.items()}

    def _restore(self, stamps: dict[str, tuple[int, Hashable]]) -> None:
        if (now := self._stamps()) != stamps:
            sent = read_tensors(self._path, str(self.device), is_large=True)["tensors"]
            for (name, tensor), content in zip(self.weights.items(), sent, strict=True):
                if now[name] != stamps[name]:
                    tensor.data.copy_(content)
                    set_version(tensor, stamps[name][0])

    def knows_writes(self, inputs: Path) -> bool:
        return inputs in self._written

    def differentiates(self, example: InputCopy, train: bool) -> bool:
        return train or any(tensor.requires_grad for tensor in example.tensors.values())

    def step(
        self,
        function: Callable[..., Any],
        example: InputCopy,
        train: bool,
        on_forward: Callable[[Results], None] = lambda _: None,
    ) -> Results:
        """One call and, where there are gradients to take, its backward pass."""
        call, autocast = example.call, self.surroundings.autocast.get(self.device.type)
        differentiates = self.differentiates(example, train)
        holders = self._holders() if example.carried else {}
        for (holder, name), item in example.carried.items():
            holders[holder][name] = item
        with torch.set_grad_enabled(differentiates):
            with torch.autocast(self.device.type, autocast, autocast is not None):
                output = function(*call.args, **call.kwargs)
                results = {f"output {at}": leaf for at, leaf in enumerate(leaves_of(output))}
                example.form.update(form_of(output))
                if not differentiates:
                    return results
                loss = self._loss_of(output, example, train)
            results = {LOSS: loss} if train else results | {LOSS: loss}
            del output
            on_forward(results)
            example.turns.append(self._generator())
            leaves = {n: t for n, t in (self.weights | example.tensors).items() if t.requires_grad}
            if train and not (loss.requires_grad and leaves):
                raise ModelError("The loss depends on nothing that requires a gradient.")
            if not loss.requires_grad:
                return results
            found = _gradients(loss, list(leaves.values()))
        pairs = zip(leaves, found, strict=True)
        return results | {GRADIENT + name: data for name, data in pairs if data is not None}

    def _generator(self) -> str:
        return hashlib.sha256(random_state(self.device).numpy().tobytes()).hexdigest()

    def _loss_of(self, output: Any, example: InputCopy, train: bool) -> torch.Tensor:
        try:
            return loss_of(output, self._loss)
        except UsageError:
            if self._loss or not self.differentiates(example, train=False):
                raise
        # The gradient of a plain sum is zero behind a softmax or a norm.
        generator, total = torch.Generator().manual_seed(0), torch.zeros((), device=self.device)
        for tensor in (tensor for tensor in tensors_of(output) if tensor.requires_grad):
            weights = torch.rand(tensor.shape, generator=generator, dtype=torch.float32) + 0.5
            total = total + (tensor * weights.to(tensor.device)).real.sum()
        return total

    def arrays(self, work: Callable[[InputCopy], Results], inputs: Path, example: InputCopy) -> Ran:
        """The results of `work`, with what it left in inputs and buffers, and a zero for each
        gradient that it did not give. It is called inside `calling`."""
        watched = dict(self.module.named_buffers()) | example.tensors
        before = {name: tensor.detach().clone() for name, tensor in watched.items()}
        stamps = self._stamps()
        stored, flags, sizes = self._stored(example), self._flags(), self._sizes()
        results, changed = work(example), self._written.setdefault(inputs, {})
        now = self.weights | dict(self.module.named_buffers()) | example.tensors
        unreached = []
        for name, tensor in now.items():
            if tensor.layout != torch.strided:
                continue
            if name in before:
                has_changed = not is_same_content(tensor, before[name])
            else:
                has_changed = quick_stamp(tensor) != stamps.get(name)
            changed.update({name: None} if has_changed else {})
            if LOSS in results and tensor.requires_grad and GRADIENT + name not in results:
                results[GRADIENT + name] = torch.zeros_like(tensor)
                unreached.append(name)
        results |= {written(name): now[name] for name in changed if name in now}
        keeps_more, unsteady = self._sizes() != sizes, self.unsteady.get(LOSS in results, ())
        for name, item in (left := self._stored(example)).items():
            if is_renewed(stored.get(name), item) or LEFT + name in changed:
                changed[LEFT + name] = None
                results[written(LEFT + name)] = item
                keeps_more |= _is_data(item) or name.endswith("]")
        return Ran(
            {role: as_array(data) for role, data in results.items() if role not in unsteady},
            example.form,
            self._generator(),
            "".join(example.turns),
            frozenset(unreached),
            {key: it for key, it in self._flags().items() if flags.get(key, ...) != it},
            keeps_more,
            sharing({n: it for n, it in results.items() if n.startswith("output")}, now | left),
            unsteady,
        )

    def _holders(self) -> dict[str, dict[str, Any]]:
        """The attributes of each module, and the globals of the user's code."""
        spaces = {space["__name__"]: space for space, _ in self._globals}
        return spaces | {f".{path}": vars(part) for path, part in self.module.named_modules()}

    def _own(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for holder, names in self._holders().items():
            for name, item in _own_names(names).items():
                yield (holder, name), item

    def _flags(self) -> Carried:
        return {key: it for key, it in self._own() if it is None or type(it) in _CARRIED}

    def _sizes(self) -> dict[tuple[str, str], int]:
        return {key: len(it) for key, it in self._own() if isinstance(it, list | dict | set)}

    def _stored(self, example: InputCopy) -> dict[str, Any]:
        """The tensors and numbers in the modules' own attributes, the arguments and the globals."""
        holders = {f"argument {at}": item for at, item in enumerate(example.call.args)}
        holders |= example.call.kwargs
        for path, part in self.module.named_modules():
            own = (name for name in vars(part) if name not in OF_EVERY_MODULE)
            holders |= {f"{path}.{name}".lstrip("."): vars(part)[name] for name in own}
        kinds = dict.fromkeys(map(type, self.module.modules()))
        for kind in (kind for kind in kinds if is_users(kind.__module__)):
            own_data = ((n, it) for n, it in vars(kind).items() if _is_data(it))
            holders |= {f"{kind.__name__}.{name}": item for name, item in own_data}
        found = {path: it for name, holder in holders.items() for path, it in held_in(holder, name)}
        in_globals = (
            pair
            for space, _ in self._globals
            for name, holder in _own_names(space).items()
            for pair in held_in(holder, f"the global {name}")
        )
        return found | {path: it for path, it in in_globals if _is_data(it)}


def _gradients(loss: torch.Tensor, leaves: Sequence[torch.Tensor]) -> Sequence[Any]:
    """`backward` may copy a gradient, which then is no value of a graph."""
    if not has_reentrant_checkpoint(loss):
        return torch.autograd.grad(loss, leaves, allow_unused=True)
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(loss)
    return [leaf.grad for leaf in leaves]


def _is_data(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray)


def as_array(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return data.copy()
    if isinstance(data, list | tuple):
        return [as_array(item) for item in data]
    if isinstance(data, torch.Tensor) and data.layout != torch.strided:
        data = data.to_dense()
    return to_array(data) if isinstance(data, torch.Tensor | int | float | complex) else None


def _own_names(space: dict[str, Any]) -> dict[str, Any]:
    return {n: it for n, it in space.items() if n not in OF_EVERY_MODULE and n[:2] != "__"}
