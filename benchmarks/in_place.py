"""Predicted against measured memory, for each op of ONNX's node test cases.

    python -m benchmarks.in_place

A case's node is put between copies, so that the runtime is free to work in place. It is also tried
in float64 and at older opsets, which have kernels of their own. The bytes that are predicted at
each node are held against the allocator's in a plain session.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper

from benchmarks.conformance import data_of, node_cases
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import normalize
from gdebug.backends.onnx.program import describe
from gdebug.graph.sizes import bits_of
from gdebug.memory.buffers import live_bytes
from gdebug.memory.liveness import liveness

_OLDER_OPSETS = (10, 12, 18, 23)


def variants(case: Any) -> Iterator[tuple[str, ModelProto, dict[str, Any]]]:
    """Not all of them are valid."""
    inputs = data_of(case)[0]
    yield case.name, case.model, inputs
    wide = protos.copy_of(case.model)
    for end in (*wide.graph.input, *wide.graph.output):
        if end.type.tensor_type.elem_type == TensorProto.FLOAT:
            end.type.tensor_type.elem_type = TensorProto.DOUBLE
    if wide != case.model:
        narrow = {name for name, data in inputs.items() if getattr(data, "dtype", "") == np.float32}
        yield f"{case.name} in float64", wide, inputs | {n: inputs[n].astype(float) for n in narrow}
    for opset in _OLDER_OPSETS:
        older = protos.copy_of(case.model)
        if not older.opset_import[0].domain and older.opset_import[0].version > opset:
            older.opset_import[0].version = opset
            yield f"{case.name} at opset {opset}", older, inputs


def between_copies(original: ModelProto) -> ModelProto:
    model = protos.copy_of(original)
    graph, node = model.graph, model.graph.node[0]
    for ends, names, way in ((graph.input, node.input, 1), (graph.output, node.output, -1)):
        for end in ends:
            dtype, shape = protos.read_type(end.type)
            if bits_of(dtype) and shape is not None:
                inner = graph.value_info.add(name=f"{end.name} inside", type=end.type).name
                names[:] = [inner if name == end.name else name for name in names]
                same: dict[str, Any] = {"perm": range(len(shape))} if shape else {}
                source, target = (end.name, inner)[::way]
                graph.node.append(helper.make_node("Transpose", [source], [target], **same))
    return model


def _plain_run(model: ModelProto, inputs: Any, folder: Path) -> tuple[ModelProto, dict[str, int]]:
    """The model with its function ops expanded, and the bytes in use as each node of it ends."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.optimized_model_filepath = str(folder / "expanded.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    expanded = onnx.load(folder / "expanded.onnx")
    normalize(expanded)
    options.optimized_model_filepath, options.profile_file_prefix = "", str(folder / "profile")
    options.enable_profiling, options.enable_mem_pattern, options.enable_mem_reuse = (
        True,
        False,
        False,
    )
    session = ort.InferenceSession(expanded.SerializeToString(), options)
    try:
        session.run(None, inputs)
    finally:
        events = json.loads(Path(session.end_profiling()).read_text())
    top = {f"{node.name}_kernel_time": node.name for node in expanded.graph.node}
    kernels = {top[event["name"]]: event["args"] for event in events if event["name"] in top}
    first = next(iter(kernels.values()))
    standing = int(first["mem_bytes_requested_in_use"]) - int(first["mem_requested_in_use_delta"])
    order = {node.name: node for node in expanded.graph.node}
    as_run = onnx.GraphProto(node=[order[name] for name in kernels])
    del expanded.graph.node[:]
    expanded.graph.node.extend(as_run.node)
    return expanded, {
        n: int(k["mem_bytes_requested_in_use"]) - standing for n, k in kernels.items()
    }


def bytes_in_use(model: ModelProto, inputs: Any) -> tuple[int, int] | None:
    """Predicted and measured, at the node where they are furthest apart, or else at the peak.

    None if the model does not run, or a size depends on the data.
    """
    with tempfile.TemporaryDirectory() as folder:
        try:
            expanded, measured = _plain_run(between_copies(model), inputs, Path(folder))
        except Exception:
            return None
    graph = describe(expanded, {}, "")
    lives = liveness(graph, {name: value.nbytes for name, value in graph.values.items()})
    if lives.unknown:
        return None
    predicted = live_bytes(lives.buffers, len(graph.nodes))
    pairs = list(zip(predicted, measured.values(), strict=True))
    return max(pairs, key=lambda pair: (abs(pair[0] - pair[1]), pair))


def by_op(cases: Iterable[Any]) -> dict[str, dict[str, tuple[int, int]]]:
    """op → case → its predicted and measured bytes, for the cases that can be measured"""
    ort.set_default_logger_severity(4)
    ops: dict[str, dict[str, tuple[int, int]]] = {}
    for case in cases:
        if len(case.model.graph.node) == 1:
            found = ops.setdefault(case.model.graph.node[0].op_type, {})
            for name, model, inputs in variants(case):
                if pair := bytes_in_use(model, inputs):
                    found[name] = pair
    return ops


def main() -> None:
    ops = by_op(node_cases())
    pairs = {name: pair for found in ops.values() for name, pair in found.items()}
    wrong = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    for name, (predicted, measured) in wrong.items():
        print(f"{name}: predicted {predicted:,} bytes, measured {measured:,}")
    unmeasured = [op for op, found in ops.items() if not found]
    print(f"exact in {len(pairs) - len(wrong):,} of {len(pairs):,} cases")
    print(f"of {len(ops)} ops, {len(unmeasured)} were not measured: {', '.join(unmeasured)}")


if __name__ == "__main__":
    main()
