"""Where an ONNX model comes from, and binding it to inputs of the sizes that were asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.protocol import Reference
from gdebug.backend.samples import Binder, BoundSample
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
    outside: str = ""
    is_outdated: Callable[[], bool] = lambda: False


class Origin(ABC):
    def __init__(self, title: str, store: Store, from_torch: bool) -> None:
        self.title, self.store, self.from_torch = title, store, from_torch
        self._bindings: Cache[Hashable, Binding] = Cache(4)
        self.argument_names: Sequence[str] = ()
        """The names in the signature of a module's `forward`."""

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

    @abstractmethod
    def binder(self, config: Config, is_followed: bool) -> Binder: ...

    def sized(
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
        return feeds.bind(self.source.file.model, inputs, self.store.limits)

    def _sample(self, inputs: Inputs, is_followed: bool) -> BoundSample:
        def then(arrays: Mapping[str, Any]) -> BoundSample:
            return self._sample(self._changed(inputs, arrays), is_followed)

        return BoundSample(inputs, dict(inputs.values), None, then)

    def _changed(self, inputs: Inputs, arrays: Mapping[str, Any]) -> Inputs:
        values = feeds.bind(self.source.file.model, {**inputs.values, **arrays})
        return Inputs(values, inputs.is_synthetic)

    def _bind(self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool) -> Binding:
        if given.data is not None and given not in self._copies:
            self._copies[given] = self.feeds_from(given.data)
        own = self._copies.get(given, self.source.example)
        inputs = own if own is not None and not dims else self.sized(self.source, own, dims)
        sample = self._sample(Inputs(inputs), is_followed=False)
        return Binding(self.source, inputs, own is None, lambda: sample.reference, sample.outside)

    def binder(self, config: Config, is_followed: bool) -> Binder:
        own = self.bind(config.inputs, dict(config.dims))

        def bind(given: GivenInputs, dims: Mapping[str, int]) -> BoundSample:
            is_own = given is config.inputs
            is_synthetic = is_own and own.is_synthetic
            values = own.inputs if is_own else self.feeds_from(given.data)
            if dims and is_synthetic:
                values = self.sized(self.source, None, {**dict(config.dims), **dims})
            elif dims:
                values = self.sized(self.source, values, dims)
            return self._sample(Inputs(values, is_synthetic), is_followed)

        return bind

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
        from gdebug.backends.onnx.pytorch.modules import ModuleOrigin
        from gdebug.backends.onnx.pytorch.programs import ProgramOrigin
    except ImportError as error:
        raise SetupError(f"A function needs PyTorch ({error}): `pip install torch`.") from None
    return (ProgramOrigin if is_program else ModuleOrigin)(model, store)
