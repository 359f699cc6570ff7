"""The hash of an ONNX model, wherever its weights are stored."""

from collections.abc import Iterator

from onnx import TensorProto, numpy_helper

from gdebug.backends.digest import ends_digest, model_digest, wiring
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import extent_of, pieces_of
from gdebug.errors import ModelError
from gdebug.graph.model import Graph


def digest_of(graph: Graph) -> str:
    file: ModelFile = graph.program.file
    try:
        file.weights.ready()
        has_weights = True
    except ModelError:  # a model whose weights are missing can be drawn, and so saved
        has_weights = False

    def pieces(tensor: TensorProto) -> Iterator[bytes]:
        if (extent := extent_of(tensor)) is None and not protos.dtype_name(tensor.data_type):
            yield tensor.SerializeToString()  # a type that is newer than our onnx
        elif extent is None:
            yield repr(numpy_helper.to_array(tensor).tolist()).encode()
        elif has_weights:
            with (file.weights.folder / extent.file).open("rb") as data:
                yield from pieces_of(data, range(extent.offset, extent.offset + extent.length))

    settings = [sorted(node.attributes.items()) for node in graph.walk()]
    weights = map(pieces, protos.tensors(file.model))
    return model_digest([wiring(graph), settings], weights) + ends_digest(graph)
