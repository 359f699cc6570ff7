"""What a call can change in a module, so that it can be put back."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from gdebug.backends.pytorch.arguments import ArgumentState, tensors_inside
from gdebug.backends.pytorch.private import has_elements, set_version, version_of
from gdebug.tables import quoted_few

OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
"""The attributes that PyTorch itself gives a module."""
_SMALL_BYTES, _MOST_ITEMS = 16 << 20, 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _guarded_parameters(
    module: torch.nn.Module, written: Collection[str]
) -> list[tuple[str, torch.Tensor]]:
    """Copying all of a large model's for each call would double its memory and its time."""
    plain = [(n, p) for n, p in module.named_parameters() if type(p) is torch.nn.Parameter]
    if sum(p.numel() * p.element_size() for _, p in plain) <= _SMALL_BYTES:
        return list(plain)
    renormed = {
        id(p) for part in module.modules() if vars(part).get("max_norm") for p in part.parameters()
    }
    return [(name, p) for name, p in plain if id(p) in renormed or name in written]


def _tensors_under(path: str, item: Any, depth: int = 2) -> Iterator[tuple[str, torch.Tensor]]:
    """A cache is often a list. A long one is a data set, and a parameter there has another path."""
    if isinstance(item, torch.Tensor):
        yield path, item
    elif depth and type(item) in (list, tuple, dict) and len(item) <= _MOST_ITEMS:
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            if not isinstance(inner, torch.nn.Parameter):
                yield from _tensors_under(f"{path}.{key}", inner, depth - 1)


def _held_tensors(
    module: torch.nn.Module, written: Collection[str] | None, arguments: Sequence[Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Its buffers, and the tensors in its attributes and inside a call's arguments, by path."""
    parameters = [] if written is None else _guarded_parameters(module, written)
    plain = (
        found
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in OF_EVERY_MODULE
        for found in _tensors_under(f"{prefix}.{name}".lstrip("."), value)
    )
    buffers = module.named_buffers(remove_duplicate=False)
    for path, tensor in (*buffers, *plain, *parameters, *tensors_inside(arguments)):
        if tensor.layout == torch.strided and not tensor.is_nested and has_elements(tensor):
            yield path, tensor


def is_same_content(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(one, other) or bool(((one == other) | (one != one) & (other != other)).all())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in a storage of its own."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_elements(tensor)


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """They change with a write through `.data` or numpy too, which PyTorch does not count."""
    return [_checksum(tensor) for tensor in tensors if is_plain(tensor)]


def stamps(tensors: Iterable[torch.Tensor]) -> list[int]:
    """They change with any write."""
    listed = list(tensors)
    return [*map(version_of, listed), *checksums(listed)]


def glimpse(tensor: torch.Tensor) -> tuple[int, ...]:
    """The bits of a few elements. They change with any write to most of it."""
    bits = _bits(tensor) if is_plain(tensor) else torch.empty(0)
    return tuple(bits[:: len(bits) // 61 + 1].tolist())


def quick_stamp(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    """It changes with a write that PyTorch counts, and with any other to most of the tensor."""
    return version_of(tensor), glimpse(tensor)


def watch_weights(model: object) -> Callable[[], bool]:
    """Tells whether a parameter's quick stamp has changed since this call."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    weights = list(filter(is_plain, parameters))
    before = list(map(quick_stamp, weights))
    return lambda: before != list(map(quick_stamp, weights))


def _checksum(tensor: torch.Tensor) -> int:
    """A sum, taken on the device. That alone is blind to order, and to signs in pairs."""
    bits = _bits(tensor)
    return hash((bits.sum(dtype=bits.dtype).item(), glimpse(bits)))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    real = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(real) if real.is_complex() else real
    return real.view(_INTEGERS[real.element_size()]).reshape(-1)


def settings_of(module: torch.nn.Module) -> dict[str, Any]:
    """The numbers, flags and texts that its parts hold, such as a dropout's `p`, by path."""
    return {
        f"{path}.{name}".lstrip("."): item
        for path, part in module.named_modules()
        for name, item in vars(part).items()
        if isinstance(item, int | float | str) and name not in OF_EVERY_MODULE
    }


class ModuleState:
    """Attributes, hooks, modes, generators and buffers at one moment."""

    def __init__(
        self,
        module: torch.nn.Module,
        written: Collection[str] | None = (),
        arguments: Sequence[Any] = (),
    ) -> None:
        """`written` are parameters that a call is known to write to. None leaves them all out.

        `arguments` are a call's, whose objects it may change too.
        """
        self._written, self.arguments = written, arguments
        self._objects = ArgumentState(arguments)
        parameters = () if written is None else filter(is_plain, module.parameters())
        self._storages = [(parameter, parameter.data) for parameter in parameters]
        self._attributes = [(part, dict(vars(part))) for part in module.modules()]
        self.modes = [(p, p.training) for p in module.modules() if hasattr(p, "training")]
        self._containers = [
            (value, value.copy())
            for _, attributes in self._attributes
            for value in attributes.values()
            if isinstance(value, dict | list | set)
        ]
        self._generators = [
            (value, value.get_state())
            for _, attributes in self._attributes
            for value in attributes.values()
            if isinstance(value, torch.Generator)
        ]
        self._tensors = {
            path: (tensor, tensor.detach().clone(), version_of(tensor))
            for path, tensor in _held_tensors(module, written, arguments)
        }
        self._leaves = [
            tensor for tensor, _, _ in self._tensors.values() if not tensor.requires_grad
        ]
        copied = {id(tensor) for tensor, _, _ in self._tensors.values()}
        named = () if written is None else module.named_parameters()
        self._uncopied = [
            (n, p, version_of(p)) for n, p in named if is_plain(p) and id(p) not in copied
        ]

    def written_since(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The tensors that it had then, and that have been written to or replaced."""
        return {
            path: now
            for path, now in _held_tensors(module, self._written, self.arguments)
            if path in self._tensors
            for tensor, content, version in [self._tensors[path]]
            if version_of(tensor) != version or not is_same_content(now, content)
        }

    def added_to_arguments(self) -> list[str]:
        """The paths of the tensors that their objects have gained, as an empty cache does."""
        known = self._objects.tensor_paths
        return [path for path, _ in tensors_inside(self.arguments) if path not in known]

    def restore(self) -> None:
        self._objects.restore()
        for tensor in self._leaves:  # a write of an activation ties it to that step's graph
            if tensor.grad_fn is not None:
                with suppress(RuntimeError):  # a view cannot be untied
                    tensor.detach_()
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        for part, mode in self.modes:  # a ScriptModule keeps it outside its __dict__
            part.training = mode
        for container, items in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for generator, state in self._generators:
            generator.set_state(state)
        for parameter, data in self._storages:
            if parameter.data_ptr() != data.data_ptr():
                parameter.data = data
        for tensor, content, version in self._tensors.values():
            if tensor.shape != content.shape:
                tensor.data = content.clone()
            elif not is_same_content(tensor, content):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(content)
            if version_of(tensor) != version:  # autograd would refuse a backward that is pending
                set_version(tensor, version)
        if lost := [name for name, p, version in self._uncopied if version_of(p) != version]:
            warnings.warn(
                f"The model wrote to its parameter {quoted_few(lost)}, and is too large for that "
                "to be undone. Load its weights again before you go on with it.",
                stacklevel=2,
            )
