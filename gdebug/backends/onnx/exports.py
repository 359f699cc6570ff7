"""The exported graph of a config, for inference and training alike."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.protocol import Exported
from gdebug.backends.onnx.inputs.feeds import sizes_of
from gdebug.backends.onnx.model.digest import digest_of
from gdebug.backends.onnx.model.normalize import blaming_the_model
from gdebug.backends.onnx.model.origin import Origin
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import OnnxOptions
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.backends.onnx.program import OnnxProgram, describe
from gdebug.backends.tf32 import has_tf32, in_tf32
from gdebug.cache import Cache
from gdebug.graph.model import Graph, Trait


def place_of(config: Config) -> SessionSettings:
    """For a model to run as it is, on the config's device."""
    options = tuple(config.options_as(OnnxOptions).provider_options)
    return SessionSettings(config.device, provider_options=options)


def _tf32_at(place: SessionSettings) -> Trait:
    is_off = dict(place.provider_options).get("use_tf32", "1").lower() in ("0", "false")
    return Trait.NONE if is_off or not has_tf32(place.device) else in_tf32(place.device)


class Exports:
    """Inputs of the same sizes share one graph, and so everything that was made from it."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._graphs: Cache[Hashable, Graph] = Cache(6)

    def get(self, config: Config, is_dynamic: bool = False) -> Exported:
        bound = self._origin.bind(config.inputs, dict(config.dims), is_dynamic)
        sizes = sizes_of(bound.source.named, bound.inputs)
        graph = self.graph(bound.source.file, sizes, place_of(config).handed(), bound.inputs)
        return Exported(
            graph,
            Inputs(bound.inputs, bound.is_synthetic),
            lambda: digest_of(graph),
            reference=bound.reference,
            tf32=lambda: _tf32_at(place_of(config)),
            outside=bound.outside,
            check_weights=graph.program.file.weights.ready,
            is_outdated=bound.is_outdated,
        )

    def graph(
        self,
        file: ModelFile,
        sizes: Mapping[str, int],
        place: SessionSettings,
        fed: Collection[str] = (),
    ) -> Graph:
        def make() -> Graph:
            with blaming_the_model(self._origin.title):
                graph = describe(file.model, sizes, self._origin.title, None, place.device, fed)
            return replace(graph, program=OnnxProgram(file, place))

        return self._graphs.get((file, frozenset(sizes.items()), place, frozenset(fed)), make)

    def sizes_in(self, config: Config, inputs: Any) -> Mapping[str, int]:
        if not config.dims or inputs is None:
            return dict(config.dims)
        source = self._origin.bind(config.inputs, dict(config.dims)).source
        sizes = self._origin.sizes_in(source, inputs)
        return {name: sizes[name] for name, _ in config.dims if name in sizes}
