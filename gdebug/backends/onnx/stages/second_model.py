"""`against=`: a stage that puts a second ONNX model in the first one's place."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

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
from gdebug.tables import quoted_few
from gdebug.tensors.arrays import numpy_dtype

_QUANTIZED_OP = re.compile(r"uantize|Integer|NBits|Bnb4|Q4|^Q[A-Z]")
_LOST = (
    "The second model has no input {}, which the first one reads. They agree at most for the "
    "values that it had here."
)


def _is_quantized_weight(tensor: TensorProto) -> bool:
    """As for a Cast and a Mul to scale it back. An unsigned matrix may be a mask, or an image."""
    return tensor.data_type in (TensorProto.INT8, TensorProto.INT4) and len(tensor.dims) > 1


class SecondModelStage:
    def __init__(
        self,
        source: OnnxSource,
        caches: Caches,
        exported: Callable[[Config], Graph],
        argument_names: Sequence[str],
    ) -> None:
        """`argument_names` are those of the first model's `forward`, if it has one."""
        self.source, self._exported = source, exported
        self._places = {name: at for at, name in enumerate(argument_names)}
        self.output_keys: tuple[str, ...] = ()
        self._graphs: Cache[Graph, Optimized] = caches.new(4)

    def info(self, config: Config) -> StageInfo:
        first = self._exported(config)
        fed = self._paired(first.inputs).values()
        lost = [name for name in first.inputs if name not in fed and name in first.consumers]
        return replace(self._info, caveat=_LOST.format(quoted_few(lost))) if lost else self._info

    def _paired(self, first: Iterable[str]) -> dict[str, str]:
        """An export has keyword arguments in the order of the dict that they came in."""
        names = list(first)
        if self._places.keys() >= set(names):
            names.sort(key=self._places.__getitem__)
        optional = {value.name for value in self.source.file.model.graph.input} - {*self._inputs}
        return pair_ends(names, [*self._inputs, *(name for name in names if name in optional)])

    @cached_property
    def _inputs(self) -> list[str]:
        return list(feeds.required(self.source.file.model))

    @cached_property
    def _info(self) -> StageInfo:
        """A second model in the same types is held to the same tolerances as any rewrite."""
        model = self.source.file.model
        graphs = list(protos.graphs(model.graph))
        nodes = [node for holder in (*graphs, *model.functions) for node in holder.node]
        types = {tensor.data_type for tensor in protos.tensors(model)}
        types |= {end.type.tensor_type.elem_type for g in graphs for end in (*g.input, *g.output)}
        types |= {a.i for n in nodes if n.op_type == "Cast" for a in n.attribute if a.name == "to"}
        dtypes = set(filter(None, map(protos.dtype_name, types)))
        loses = PrecisionLoss.NONE
        has_quantized_op = any(map(_QUANTIZED_OP.search, {node.op_type for node in nodes}))
        if has_quantized_op or any(map(_is_quantized_weight, protos.tensors(model))):
            loses = PrecisionLoss.ANY
        elif any(is_float(dtype) and dtype not in ("float32", "float64") for dtype in dtypes):
            loses = PrecisionLoss.FLOAT
        has_float16 = "float16" in dtypes
        return StageInfo("against", loses=loses, replaces_model=True, has_float16=has_float16)

    def feeds(self, first: feeds.Feeds) -> feeds.Feeds:
        """The first model's inputs, under the second's names and in its float types."""
        model = self.source.file.model
        wanted, given = {value.name: value.type for value in model.graph.input}, {}
        for name, counterpart in self._paired(first).items():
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
        following = program.followed_by(self.source.file, self.feeds)
        return replace(following, output_keys=self.output_keys)

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        def make() -> Optimized:
            program, source = self.apply(before.program, config), self.source
            fed = program.feeds(inputs.values)
            sizes = feeds.sizes_of(source.named, fed)
            with blaming_the_model(source.title):
                graph = describe(
                    source.file.model, sizes, source.title, None, program.settings.device, fed
                )
            graph = replace(graph, program=program)
            evidence = match(before, graph, self.output_keys)
            return Optimized(
                link(before, graph, evidence), Provenance(), None, pairs=evidence.pairs
            )

        return self._graphs.get(before, make)

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        script.model = repr(self.source.title)
