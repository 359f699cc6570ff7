"""`against=`: a stage that puts a second ONNX model in the first one's place."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, PrecisionLoss, StageInfo
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import blaming_the_model
from gdebug.backends.onnx.model.source import OnnxSource
from gdebug.backends.onnx.program import OnnxProgram, describe
from gdebug.backends.onnx.stages.stage import Script
from gdebug.cache import Cache, Caches
from gdebug.errors import InputError
from gdebug.graph.lineage import link
from gdebug.graph.matching import match, pair_ends
from gdebug.graph.model import Graph, Provenance
from gdebug.graph.sizes import is_float
from gdebug.tensors.arrays import numpy_dtype


class SecondModelStage:
    def __init__(self, source: OnnxSource, caches: Caches) -> None:
        self.source = source
        self._graphs: Cache[Graph, Optimized] = caches.new(4)

    def info(self, config: Config) -> StageInfo:
        return StageInfo("against", loses=PrecisionLoss.ANY, replaces_model=True)

    def feeds(self, first: feeds.Feeds) -> feeds.Feeds:
        """The first model's inputs, under the second's names and in its float types."""
        model = self.source.file.model
        wanted, given = feeds.required(model), {}
        for name, counterpart in pair_ends(list(first), list(wanted)).items():
            data, dtype = first[counterpart], protos.read_type(wanted[name])[0]
            rounds = isinstance(data, np.ndarray) and is_float(dtype) and is_float(data.dtype.name)
            given[name] = data.astype(numpy_dtype(str(dtype))) if rounds else data
        try:
            return feeds.bind(model, given)
        except InputError as error:
            raise InputError(
                f"{self.source.title} does not take the same inputs. {error}"
            ) from None

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        return program.followed_by(self.source.file, self.feeds)

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        def make() -> Optimized:
            program, source = self.apply(before.program, config), self.source
            sizes = feeds.sizes_of(source.named, program.feeds(inputs.values))
            with blaming_the_model(source.title):
                graph = replace(describe(source.file.model, sizes, source.title), program=program)
            evidence = match(before, graph)
            return Optimized(
                link(before, graph, evidence), Provenance(), None, pairs=evidence.pairs
            )

        return self._graphs.get(before, make)

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        script.model = repr(self.source.title)
