"""Refusing a model whose parts contradict each other, in the ways that gdebug itself relies on.

Whatever else is invalid still draws, and ONNX Runtime says what is wrong when it is run.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from gdebug.backends.onnx.model import protos
from gdebug.errors import ModelError

_BODIES = {"If": ["else_branch", "then_branch"], "Loop": ["body"], "Scan": ["body"]}


def damaged(tensor: TensorProto, what: str) -> ModelError:
    return ModelError(f'The tensor "{tensor.name}" {what}. The model is damaged.')


def checked_array(tensor: TensorProto) -> np.ndarray[Any, Any]:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise damaged(tensor, f"does not hold the data of its shape {list(tensor.dims)}") from None


def check_sparse(sparse: SparseTensorProto) -> None:
    items, places = map(checked_array, (sparse.values, sparse.indices))
    dims = sparse.dims[:]
    bounds = [np.prod(dims, dtype=object)] if places.ndim == 1 else dims
    fits = items.ndim == 1 and places.shape in ((len(items),), (len(items), len(dims)))
    fits = fits and places.dtype.kind == "i" and min(dims, default=-1) >= 0
    if not fits or (places < 0).any() or (places >= np.array(bounds)).any():
        raise damaged(sparse.values, f"is sparse, with indices that do not fit its shape {dims}")


def check_nodes(model: ModelProto) -> None:
    opset = protos.opset_of(model)
    for node in protos.nodes(model):
        if (node.attribute or node.op_type in _BODIES) and (fault := _fault(node, opset)):
            raise ModelError(
                f'The {node.op_type} node "{node.name}" {fault}. The model is damaged.'
            )


def _fault(node: NodeProto, opset: int) -> str | None:
    attributes = {attribute.name: attribute for attribute in node.attribute[:]}
    if len(attributes) < len(node.attribute):
        return "has two attributes of one name"
    if node.domain or node.op_type not in _BODIES:
        return None
    if any(attribute.ref_attr_name for attribute in attributes.values()):
        return None  # in a function, whose caller completes it
    bodies = dict(protos.bodies(node))
    if sorted(bodies) != _BODIES[node.op_type]:
        return f"needs the graphs {' and '.join(_BODIES[node.op_type])}, and no others"
    given, made = len(node.input), len(node.output)
    match node.op_type:
        case "If":
            takes, gives, fits = 0, made, given == 1 and all(node.input)
        case "Loop":
            takes, gives = max(given, 2), made + 1
            fits = all(node.input[2:]) and made >= given - 2
        case _ if opset <= 8:
            return None  # it is run as a whole
        case _:
            count = attributes.get("num_scan_inputs", AttributeProto())
            takes, gives = given, made
            fits = all(node.input) and count.type == AttributeProto.INT
            fits = fits and 0 < count.i <= given <= made + count.i
            for side, length in (("input", count.i), ("output", made - given + count.i)):
                for key in (f"scan_{side}_axes", f"scan_{side}_directions"):
                    found = attributes.get(key)
                    if found and (found.type, len(found.ints)) != (AttributeProto.INTS, length):
                        return f"needs its {key} to be a list of {length}"
    if not fits:
        return "has inputs, outputs and attributes that do not fit each other"
    for key, body in bodies.items():
        stored = protos.stored_names(body)  # before IR version 4 they are listed as inputs too
        needed = sum(value.name not in stored for value in body.input)
        if not needed <= takes <= len(body.input) or len(body.output) != gives:
            return (
                f"needs its {key} to have {takes} inputs and {gives} outputs, "
                f"not {len(body.input)} and {len(body.output)}"
            )
    return None


def opset_advice(model: ModelProto) -> str:
    """Before opset 7 most ops have no kernel, and the runtime names only the first of them."""
    opsets = [opset.version for opset in model.opset_import if not opset.domain]
    if not opsets or opsets[0] >= 7:
        return ""
    return (
        f" The model has opset {opsets[0]}, and ONNX Runtime supports opsets from 7: convert it "
        "with `onnx.version_converter.convert_version(model, 7)`."
    )


def mend_text(model: ModelProto) -> None:
    """Escape the bytes that are not UTF-8. For such a string, protobuf hands out `bytes`."""
    try:
        _strict_model().FromString(model.SerializeToString())
    except DecodeError:
        _escape(model)


@cache
def _strict_model() -> Any:
    """ModelProto as proto3, whose parser checks every string, far faster than a walk could."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name)
    )


def _escape(message: Any) -> None:
    def text(item: str | bytes) -> str:
        return item if isinstance(item, str) else item.decode(errors="backslashreplace")

    for field, held in message.ListFields():
        if field.message_type:
            for inner in [held] if hasattr(held, "ListFields") else held:
                _escape(inner)
        elif field.type == field.TYPE_STRING and isinstance(held, str | bytes):
            setattr(message, field.name, text(held))
        elif field.type == field.TYPE_STRING:
            held[:] = list(map(text, held))
