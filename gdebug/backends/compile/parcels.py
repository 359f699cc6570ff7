"""Sending a model or its inputs to the worker, through a file.

The user's own code goes by value, as it is in this process: a notebook's classes cannot be
imported, and importing a script would run it again. Installed libraries go by name.
"""

import importlib.util
import io
import linecache
import marshal
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from gdebug.backends.compile.patches import Patches, is_written_by_user
from gdebug.backends.compile.private import state
from gdebug.backends.compile.users_code import is_users
from gdebug.backends.pytorch.private import gradient_hooks, has_elements
from gdebug.errors import ModelError
from gdebug.files import writing

_ALIGNMENT = 64
_REGISTRY = threading.Lock()
"""cloudpickle's list of the modules that go by value is the whole process's."""


def stand_in(name: str, file: str | None, folders: list[str] | None) -> types.ModuleType:
    """In the worker: the module that holds what was sent of one of the user's. Dynamo finds a
    function's globals through `sys.modules`."""
    if name == "__main__" or "__gdebug_sent__" in vars(sys.modules.get(name, sys)):
        return sys.modules[name]
    module = sys.modules[name] = types.ModuleType(name)
    package = name if folders else name.rpartition(".")[0]
    vars(module).update(__gdebug_sent__=True, __package__=package)
    if folders:
        vars(module)["__path__"] = folders
    if file and package:
        vars(module).update(__file__=file, __getattr__=_from_file(name, file))
    return module


def _from_file(name: str, file: str) -> Callable[[str], Any]:
    """For an import inside a function, which asks for a name that was not sent."""
    whole: list[types.ModuleType] = []

    def attribute(wanted: str) -> Any:
        if not whole and not wanted.startswith("_"):
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            whole.append(importlib.util.module_from_spec(spec))
            spec.loader.exec_module(whole[0])
        if not whole or wanted.startswith("__"):
            raise AttributeError(wanted)
        return getattr(whole[0], wanted)

    return attribute


def _fill(module: types.ModuleType, names: dict[str, Any]) -> None:
    vars(module).update(names)


def _itself(item: Any) -> Any:
    return item


def _default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _default_generator(at: int) -> torch.Generator:
    if at:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    return _default_generators()[at]


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


_CACHED: Any = type(_cached(_itself, {}))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self.modules: list[torch.nn.Module] = []
        self.namespaces: dict[int, str] = {}
        """The id of a function's globals → its module's name."""
        self.own: list[Any] = []
        """The user's functions and classes."""
        self.imported: list[types.ModuleType] = []
        self.files: set[str] = set()
        self.registered: list[types.ModuleType] = []
        self.last: Any = None
        self.compiled: list[Any] = []

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if not has_elements(item):
                raise ModelError("torch.compile runs the model, and its tensors hold no data.")
            return self.tensors.setdefault(id(item), (len(self.tensors), item))[0]
        if type(item) is dict and "__name__" in item:
            for key, name in self.namespaces.items():
                if self.globals_ref.get(key) is item:
                    return _address(name)
        return None

    def reducer_override(self, item: Any) -> Any:
        self.last = item
        if isinstance(item, types.CodeType):  # cloudpickle would drop its file name
            self.files.add(item.co_filename)
            return marshal.loads, (marshal.dumps(item),)
        if isinstance(item, torch.Generator) and item in (own := _default_generators()):
            return _default_generator, (own.index(item),)  # a copy would not move with the draws
        if (plain := state.uncompiled(item)) is not item:
            self.compiled.append(item)
            return _itself, (plain,)
        if type(item) is _CACHED and is_users(item.__module__):  # it would go by name
            return _cached, (item.__wrapped__, item.cache_parameters())
        if reduced := state.reduced(item):
            return reduced
        if isinstance(item, types.ModuleType):
            if not is_users(item.__name__):
                self.imported.append(item)
                return import_module, (item.__name__,)
            names = {n: it for n, it in vars(item).items() if not n.startswith("__")}
            return stand_in, _address(item.__name__), names, None, None, _fill
        if isinstance(item, torch.nn.Module):
            self.modules.append(item)
            if reduced := state.reduced_if_parametrized(item):
                return reduced
        if isinstance(item, type | types.FunctionType) and is_users(item.__module__):
            self._send_by_value(item.__module__)
            self.own.append(item)
        if isinstance(item, types.FunctionType):
            name = item.__globals__.get("__name__")
            if isinstance(name, str) and is_users(name):
                self.namespaces[id(item.__globals__)] = name
                if is_written_by_user(item):  # by name, a patch would arrive as what it replaces
                    return self._dynamic_function_reduce(item)
        return super().reducer_override(item)

    def _send_by_value(self, name: str) -> None:
        if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.registered.append(sys.modules[name])


def _address(name: str) -> tuple[str, str | None, list[str] | None]:
    known = vars(sys.modules[name]) if name in sys.modules else {}
    return name, known.get("__file__"), list(known.get("__path__") or ()) or None


def pack(
    content: Any, path: Path, what: str, is_model: bool = False, with_hooks: bool = True
) -> list[Any]:
    """`what` completes "… cannot be sent". A model takes the patches to its libraries along.

    Returns the parts that may have been through `torch.compile`, and are sent without it."""
    data = io.BytesIO()
    packer, is_at_hooks = _Packer(data), False
    try:
        with _REGISTRY:
            try:
                packer.dump(content)
                modules, tensors = list(packer.modules), [t for _, t in packer.tensors.values()]
                hooks = [(t, hook) for t in tensors for hook in gradient_hooks(t)]
                is_at_hooks = with_hooks
                packer.dump(hooks if with_hooks else [])
                is_at_hooks = False
                patches = Patches.around(modules, packer.imported, packer.own) if is_model else None
                whole, what = what, "A function or a hook that was put into a library"
                packer.dump((modules, patches))
                what = whole
            finally:
                for module in packer.registered:
                    cloudpickle.unregister_pickle_by_value(module)
        parcel = {
            "pickle": data.getvalue(),
            "tensors": [tensor for _, tensor in packer.tensors.values()],
            "shifts": [_shift(tensor) for _, tensor in packer.tensors.values()],
            "has_lost_hooks": bool(hooks and not with_hooks)
            or any(map(state.has_accumulation_hooks, tensors)),
            "lines": {name: linecache.getlines(name) for name in packer.files},
            "path": [str(Path(folder).absolute()) for folder in sys.path],
        }
        with writing(path), path.open("wb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook")  # those are in the pickle
            torch.save(parcel, file, pickle_protocol=5)
    except (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        if is_at_hooks:
            return pack(content, path, what, is_model, with_hooks=False)
        raise ModelError(
            f"{what} cannot be sent to the process that compiles: {error}."
            f"{_holder_of(packer.last, packer.modules)} Remove what cannot be pickled, or use "
            'target="torch", which works in this process.'
        ) from None
    return [*packer.compiled, *packer.modules]


def _shift(tensor: torch.Tensor) -> int:
    """Weights that are mapped from a file are not aligned, and BLAS then rounds in another way."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    is_plain = is_plain and tensor.layout == torch.strided and not tensor.is_nested
    return int(tensor.untyped_storage().data_ptr()) % _ALIGNMENT if is_plain else 0


def _realign(tensors: list[torch.Tensor], shifts: list[int]) -> None:
    moved: dict[int, Any] = {}
    for tensor, shift in zip(tensors, shifts, strict=True):
        if shift and tensor.is_cpu and not tensor.is_quantized:
            old = tensor.untyped_storage()
            if (key := old.data_ptr()) not in moved:
                room: Any = torch.empty(old.nbytes() + shift, dtype=torch.uint8).untyped_storage()
                moved[key] = room[shift:].copy_(old)
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.detach().new_empty(0).set_(moved[key], *place)


def _holder_of(item: Any, modules: list[torch.nn.Module]) -> str:
    found = ((part, n) for part in modules for n, it in vars(part).items() if it is item)
    return next((f' It is the attribute "{n}" of {type(part).__name__}.' for part, n in found), "")


@dataclass(frozen=True)
class Parcel:
    content: Any
    tensors: list[torch.Tensor]
    modules: list[torch.nn.Module]
    """All that it holds, however a function reaches them."""
    namespaces: list[dict[str, Any]]
    has_lost_hooks: bool
    patches: Patches


def read_tensors(path: Path, device: str, is_large: bool) -> dict[str, Any]:
    read: dict[str, Any] = torch.load(path, device, weights_only=False, mmap=is_large)
    return read


def unpack(path: Path, device: str, is_large: bool = False) -> Parcel:
    """Each time with tensors of its own, which share storage as the user's did."""
    parcel, namespaces = read_tensors(path, device, is_large), dict[str, dict[str, Any]]()
    _realign(parcel["tensors"], parcel["shifts"])
    sys.path += [folder for folder in parcel["path"] if folder not in sys.path]
    for name, lines in parcel["lines"].items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return parcel["tensors"][key]
            return namespaces.setdefault(key[0], vars(stand_in(*key)))

    reader = Unpacker(io.BytesIO(parcel["pickle"]))
    content, hooks, (modules, patches) = reader.load(), reader.load(), reader.load()
    for tensor, hook in hooks:
        tensor.register_hook(hook)
    spaces, has_lost_hooks = list(namespaces.values()), parcel["has_lost_hooks"]
    return Parcel(content, parcel["tensors"], modules, spaces, has_lost_hooks, patches or Patches())
