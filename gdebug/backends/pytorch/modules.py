"""Calling a user's PyTorch model without leaving a trace on it."""

import contextlib
import inspect
import itertools
import os
import re
import threading
import traceback
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.config import GivenInputs
from gdebug.backends.arrays import in_order_if_unnamed, marks_of, read_file
from gdebug.backends.pytorch.arguments import stamp_of, tensors_inside
from gdebug.backends.pytorch.arrays import from_array
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.private import has_elements, is_sharded, marked, pytree, version_of
from gdebug.backends.pytorch.sharing import overlapping
from gdebug.backends.pytorch.state import ModuleState, is_plain, is_same_content, settings_of
from gdebug.backends.strides import compacted, laid_out, strided_copy
from gdebug.errors import InputError, ModelError, suggestion

WEIGHTS_CHANGED = Unavailable("The model's weights have changed since it was exported.")
WAS_SHARED = "_gdebug_was_shared"
"""An attribute of the copy of an input that had elements in common with another."""
_BUILT_IN = (
    "The session's export has {} built in, and was not checked with another value. Such samples "
    "were, on an export of their own."
)
_SHARDED = (
    "This model is sharded already. Open it before you shard it, or a copy built under "
    'torch.device("meta"). For the step of one rank, pass train=True, world_size=, and as '
    "parallelize= the function that shards it. The plan then works on the sharded model."
)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        return list(pytree.tree_leaves((self.args, self.kwargs)))

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def first_inside(self) -> str | None:
        """The path of a tensor inside an object, which is no input of a graph but a constant."""
        return next((path for path, _ in tensors_inside(self.leaves())), None)

    def map(self, change: Callable[[torch.Tensor], Any]) -> "Call":
        return Call(*pytree.tree_map_only(torch.Tensor, change, (self.args, self.kwargs)))

    def as_given(self) -> Any:
        """As `debug` and `configure` take it."""
        if self.kwargs:
            return self if self.args else self.kwargs
        is_alone = len(self.args) == 1 and isinstance(self.args[0], torch.Tensor)
        return self.args[0] if is_alone else self.args

    def holding(self, arrays: Mapping[int, Any]) -> "Call":
        """With these arrays, by position, in place of its tensors, and in their types."""
        positions = itertools.count()

        def fill(old: torch.Tensor) -> torch.Tensor:
            if (at := next(positions)) not in arrays:
                return old
            new = from_array(arrays[at], old.device)
            is_split = old.is_complex() and not new.is_complex()  # into a last axis of two
            return (torch.view_as_complex(new) if is_split else new).to(old.dtype, copy=True)

        return self.map(fill)

    def sorted(self) -> "Call":
        return Call(self.args, dict(sorted(self.kwargs.items())))

    def copy(self) -> "Call":
        """With tensors of its own, since a model may write to its inputs."""
        return self.map(lambda tensor: strided_copy(tensor.detach()))

    def constants(self) -> dict[str, str]:
        """The arguments that an export has built in, as text."""
        given = {f"argument {at + 1}": item for at, item in enumerate(self.args)} | self.kwargs
        plain = int | float | str | None
        return {name: repr(item) for name, item in given.items() if isinstance(item, plain)}

    def built_in_unlike(self, other: "Call") -> str:
        """A sentence, if an export of this call has another constant than `other` gives."""
        theirs = other.constants()
        own = [f"{n}={text}" for n, text in self.constants().items() if theirs.get(n, text) != text]
        return _BUILT_IN.format(", ".join(own)) if own else ""

    def signature(self, with_sizes: bool = True) -> Hashable:
        """Equal for calls that differ only in the content of their tensors."""

        def describe(leaf: Any) -> Hashable:
            if isinstance(leaf, torch.Tensor):
                strides = leaf.stride() if leaf.layout == torch.strided else leaf.layout
                return leaf.dtype, leaf.device, (leaf.shape, strides) if with_sizes else leaf.ndim
            is_simple = leaf is None or isinstance(leaf, int | float | str)
            return repr(leaf) if is_simple else (_Identity(leaf), stamp_of([leaf]))

        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        return str(structure), tuple(map(describe, leaves))


class _Identity:
    """Equal for the same object, which it keeps alive so that no other takes its id."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)


class BoundCalls:
    """A copy of each input that the user gave, made once: their own may change later."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._calls: WeakKeyDictionary[GivenInputs, Call] = WeakKeyDictionary()
        self._first: Call | None = None
        """Without its data. Later calls are given its form, so that they share its export."""

    def get(self, given: GivenInputs) -> Call:
        if given not in self._calls:
            call = bind_call(self._module, given.data)
            if self._first is None:
                self._first = call.map(lambda t: torch.empty(0, dtype=t.dtype, device=t.device))
            else:
                call = _in_form_of(self._module, self._first, call)
                call = _in_types_of(self._first, call, _holds_arrays(given.data))
            self._calls[given] = call
        return self._calls[given]


def parameter_names(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a builtin has none
        return []


def _in_form_of(module: torch.nn.Module, like: Call, call: Call) -> Call:
    """The same arguments, by position or by name and in the order that `like` has them."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a builtin has none
        return call
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if max(len(like.args), len(call.args)) > len(names) or any(
        p.kind is p.POSITIONAL_ONLY for p in parameters
    ):
        return call
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    leading = names[: len(like.args)]
    if given.keys() != {*leading, *like.kwargs}:
        return call
    return Call(tuple(given[name] for name in leading), {name: given[name] for name in like.kwargs})


def _holds_arrays(inputs: Any) -> bool:
    leaves = pytree.tree_leaves(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    return any(isinstance(leaf, np.ndarray | str | os.PathLike) for leaf in leaves)


def _in_types_of(like: Call, call: Call, are_arrays: bool) -> Call:
    """Host tensors go to the device of `like`. Arrays take its dtypes, if no value changes."""
    wanted = iter(like.tensors())

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        old = next(wanted)
        if are_arrays and tensor.dtype != old.dtype and not tensor.is_complex():
            cast = tensor.to(old.dtype)
            tensor = cast if is_same_content(cast.to(tensor.dtype), tensor) else tensor
        return tensor.to(old.device) if tensor.is_cpu and has_elements(old) else tensor

    return call.map(convert) if len(like.tensors()) == len(call.tensors()) else call


def weights_signature(module: torch.nn.Module, device: torch.device) -> Hashable:
    """Changes when a graph on `device` no longer has the module's weights: one was replaced, or
    one that it holds a copy of was written to."""
    weights = (*module.parameters(), *module.buffers())
    places = (p.data_ptr() for p in module.parameters() if is_plain(p))  # after `p.data = …`
    return *((id(t), None if t.device == device else version_of(t)) for t in weights), *places


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Scripted(torch.nn.Module):
    """A TorchScript module, which takes no hooks, inside one that does."""

    def __init__(self, script: torch.nn.Module) -> None:
        super().__init__()
        self.script = script

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.script(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    """A module for any callable. Modules that a function uses become its children."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if isinstance(model, torch.jit.ScriptModule):
        return Scripted(model)
    if isinstance(model, torch.nn.Module):
        return model
    module = torch.nn.Module()
    function = getattr(model, "__func__", model)
    if isinstance(function, types.FunctionType):
        seen = inspect.getclosurevars(function)
        used = {**seen.globals, **seen.nonlocals}
        used |= {"model": model.__self__} if inspect.ismethod(model) else {}
        for name, value in used.items():
            if isinstance(value, torch.nn.Module) and not hasattr(module, name):
                module.add_module(name, value)
        # The exporter records source lines only of frames that are called `forward`.
        code = function.__code__.replace(co_name="forward")
        renamed = types.FunctionType(
            code, function.__globals__, "forward", function.__defaults__, function.__closure__
        )
        renamed.__kwdefaults__ = function.__kwdefaults__
        renamed.__dict__.update(function.__dict__)
        model = types.MethodType(renamed, model.__self__) if inspect.ismethod(model) else renamed
    module.forward = model
    return module


def as_call(inputs: Any) -> Call:
    """A tensor, a tuple (positional), a mapping (by name) or a file, with tensors of its own."""
    if isinstance(inputs, Call):
        return inputs
    given = call_of(inputs)
    own = given.copy()
    for at in overlapping(given.tensors()):
        vars(own.tensors()[at])[WAS_SHARED] = True
    return own


def call_of(inputs: Any) -> Call:
    """With the very tensors that were given."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        inputs = read_file(inputs)
    inputs = in_order_if_unnamed(inputs)
    if inputs is None:
        call = Call((), {})
    elif isinstance(inputs, Mapping):
        is_encoding = any(kind.__name__ == "BatchEncoding" for kind in type(inputs).__mro__)
        call = Call((), {n: _batch(n, data) if is_encoding else data for n, data in inputs.items()})
    else:
        call = Call(inputs if isinstance(inputs, tuple) else (inputs,), {})
    made: dict[int, torch.Tensor] = {}

    def as_tensor(array: Any) -> torch.Tensor:
        """An array that is given twice is one tensor."""
        if id(array) in made:
            return made[id(array)]
        tensor, marks = from_array(array), marks_of(array)
        if len(marks.strides) == tensor.ndim and (gaps := compacted(tensor.shape, marks.strides)):
            tensor = laid_out(tensor, gaps)
        return made.setdefault(id(array), marked(tensor, marks))

    return Call(*pytree.tree_map_only(np.ndarray, as_tensor, (call.args, call.kwargs)))


def _batch(name: str, data: Any) -> Any:
    """A tokenizer gives lists unless it is asked for tensors."""
    if not isinstance(data, list):
        return data
    try:
        return torch.atleast_2d(torch.tensor(data))  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RuntimeError):
        raise InputError(
            f'The rows of "{name}" differ in length. Call the tokenizer with padding=True.'
        ) from None


def bind_call(module: torch.nn.Module, inputs: Any) -> Call:
    """The inputs as a call that fits `forward`."""
    call = as_call(inputs)
    if type(module) is torch.nn.Module:
        _adopt_called_modules(module, call)
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # a builtin has none
        return call
    if inputs is None and signature.parameters:
        raise InputError(
            f"A PyTorch model needs example inputs: it takes ({', '.join(signature.parameters)}). "
            "Pass a tensor, a tuple of positional inputs or a dict of keyword inputs."
        )
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        unknown = [name for name in call.kwargs if name not in signature.parameters]
        near = suggestion(unknown[0], signature.parameters) if unknown else ""
        gave = ", ".join(call.kwargs) or f"{len(call.args)} positional"
        raise InputError(
            f"The inputs do not fit: {error}. The model takes "
            f"({', '.join(signature.parameters)}); you gave {gave}.{near}"
        ) from None
    return call


def refuse_lazy(module: torch.nn.Module) -> None:
    """A call would build its layers, and that cannot be undone."""
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ModelError("The model has lazy layers that are not yet built. Call it once first.")


def _adopt_called_modules(wrapper: torch.nn.Module, call: Call) -> None:
    """A function may reach modules through a dict, an object or a decorator. One guarded run
    finds them, so that they too are put into eval mode and restored."""
    known, found = set(wrapper.modules()), []
    thread = threading.current_thread()
    with contextlib.ExitStack() as guards:

        def guard(module: torch.nn.Module, _inputs: Any) -> None:
            if isinstance(module, torch.fx.GraphModule) and not module.state_dict():
                return  # Dynamo makes such for the functions that flex_attention is given
            if module not in known and threading.current_thread() is thread:
                known.update(module.modules())
                found.append(module)
                guards.enter_context(borrowed(module))

        guards.enter_context(borrowed(wrapper, call))
        hook = torch.nn.modules.module.register_module_forward_pre_hook(guard)
        trial = call.copy()
        guards.enter_context(asserts.checking(wrapper, trial.tensors()))
        with hook, torch.no_grad(), contextlib.suppress(Exception):  # the next run reports it
            wrapper(*trial.args, **trial.kwargs)
    for at, module in enumerate(found):
        wrapper.add_module(f"{type(module).__name__.lower()}_{at}", module)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether `as_module` made it."""
    return type(module) in (torch.nn.Module, Scripted)


def trains_already(module: torch.nn.Module) -> bool:
    return any(part.training for part in (module.children() if is_wrapper(module) else [module]))


def training_setup(module: torch.nn.Module, device: torch.device) -> dict[str, Any]:
    """All of a module that a recorded step depends on and does not follow, each with its name."""
    trains = trains_already(module)
    modes = {
        f'the mode of "{path}"': part.training or not trains
        for path, part in module.named_modules()
        if path and hasattr(part, "training")
    }
    settings = {f'"{path}"': repr(item) for path, item in settings_of(module).items()}
    return {"its weights": weights_signature(module, device), **modes, **settings}


@contextlib.contextmanager
def borrowed(
    module: torch.nn.Module,
    call: Call | None = None,
    train: bool = False,
    written: Collection[str] | None = None,
) -> Iterator[ModuleState]:
    """The module in eval or training mode. Attributes, buffers, hooks, the call's objects and the
    random state are put back. One that trains already keeps its parts as they are, a frozen batch
    norm too.

    A training step that runs on the real parameters names those that it is known to write to.
    """
    if is_sharded(module):  # putting its attributes back would undo what FSDP sets up in a step
        raise ModelError(_SHARDED)
    refuse_lazy(module)
    state = ModuleState(module, written if train else (), call.leaves() if call else ())
    trains = trains_already(module)
    cuda = {t.device.index for t in (*module.parameters(), *module.buffers()) if t.is_cuda}
    try:
        plain = torch.autocast("cuda" if cuda else "cpu", enabled=False)
        with torch.random.fork_rng(devices=sorted(cuda)), plain:
            for part, mode in state.modes:
                part.training = train and (mode or not trains)
                vars(part).pop("_recompute", None)  # an installed plan rests meanwhile
            yield state
    finally:
        state.restore()


def keep_tensor_outputs(_module: Any, _inputs: Any, output: Any) -> Any:
    """A forward hook that drops what no exporter can return, such as a key-value cache object."""
    simple = torch.Tensor | int | float | bool | str | torch.SymInt | torch.SymFloat | None
    if all(isinstance(leaf, simple) for leaf in pytree.tree_leaves(output)):
        return output
    return tuple(tensors_in(output))


def cause_of(error: BaseException) -> str:
    """The innermost error, in short, and the user's line that led to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines() or [""]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not re.search(
            r"[/\\](torch|onnxscript|onnx_ir|gdebug[/\\]backends)[/\\]", frame.filename
        )
    ]
    where = "".join(f"\n  at {f.filename}:{f.lineno}: {f.line}" for f in frames[-1:])
    return f"{type(error).__name__}: {' '.join(lines[:2])[:500]}{where}"
