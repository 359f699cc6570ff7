"""Where an ONNX model comes from, and binding it to inputs of the sizes that were asked for."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from gdebug.backend.config import GivenInputs
from gdebug.backend.protocol import Reference
from gdebug.backends.onnx.inputs import feeds, synthetic
from gdebug.backends.onnx.model.normalize import blaming_the_model
from gdebug.backends.onnx.model.source import OnnxSource, Store, is_onnx, read_model
from gdebug.cache import Cache
from gdebug.errors import ModelError, SetupError

_PROGRAMS = ("ExportedProgram", "ONNXProgram")


@dataclass(frozen=True)
class Binding:
    source: OnnxSource
    inputs: feeds.Feeds
    is_synthetic: bool
    reference: Reference


class Origin(ABC):
    def __init__(self, title: str, store: Store, from_torch: bool) -> None:
        self.title, self.store, self.from_torch = title, store, from_torch
        self._bindings: Cache[Hashable, Binding] = Cache(4)

    def bind(
        self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool = False
    ) -> Binding:
        """With `is_dynamic`, the usual axes are left open even where `dims` names none."""
        key = given, frozenset(dims.items()), is_dynamic
        return self._bindings.get(key, lambda: self._bind(given, dims, is_dynamic))

    @abstractmethod
    def _bind(self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool) -> Binding: ...

    @abstractmethod
    def sizes_in(self, source: OnnxSource, inputs: Any) -> Mapping[str, int]:
        """The size that each of the source's symbolic dimensions has in these inputs."""

    def _sized(
        self, source: OnnxSource, inputs: feeds.Feeds | None, dims: Mapping[str, int]
    ) -> feeds.Feeds:
        with blaming_the_model(self.title):
            if inputs is None:
                return synthetic.make_up(source.named, dims, self.store.limits)
            return synthetic.resize(source.named, inputs, dims, self.store.limits)


class FixedOrigin(Origin):
    """A model that is ONNX already. Its axes are as it states them."""

    def __init__(self, source: OnnxSource, store: Store, from_torch: bool = False) -> None:
        super().__init__(source.title, store, from_torch)
        self.source = source
        self._copies: WeakKeyDictionary[GivenInputs, feeds.Feeds] = WeakKeyDictionary()

    def feeds_from(self, inputs: Any) -> feeds.Feeds:
        return feeds.bind(self.source.file.model, inputs)

    def _reference(self, inputs: feeds.Feeds) -> Reference:
        return lambda: None

    def _bind(self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool) -> Binding:
        if given.data is not None and given not in self._copies:
            self._copies[given] = self.feeds_from(given.data)
        own = self._copies.get(given, self.source.example)
        inputs = own if own is not None and not dims else self._sized(self.source, own, dims)
        return Binding(self.source, inputs, own is None, self._reference(inputs))

    def sizes_in(self, source: OnnxSource, inputs: Any) -> Mapping[str, int]:
        return feeds.sizes_of(source.named, self.feeds_from(inputs))


def open_origin(model: Any, store: Store) -> Origin:
    if is_onnx(model):
        return FixedOrigin(read_model(model, store), store)
    is_program = any(kind.__name__ in _PROGRAMS for kind in type(model).__mro__)
    if not is_program and (not callable(model) or isinstance(model, type)):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise ModelError(
            f"Cannot debug {what}. "
            "Pass a torch.nn.Module, a function, an ExportedProgram, an ONNXProgram, "
            "an onnx.ModelProto or the path of an ONNX file."
        )
    try:
        from gdebug.backends.onnx.model import torch_origins
    except ImportError as error:
        raise SetupError(f"A function needs PyTorch ({error}): `pip install torch`.") from None
    kind = torch_origins.ProgramOrigin if is_program else torch_origins.ModuleOrigin
    return kind(model, store)
