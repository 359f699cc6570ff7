"""Small models, and the plain ONNX Runtime calls that serve as oracles."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from gdebug.session import engine_of


def parse(text, opset=18, **weights):
    """A model from ONNX's text form. Keyword arguments become initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, data in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def _options(level, order="DEFAULT"):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.execution_order = getattr(ort.ExecutionOrder, order)
    return options


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)


def plain_run(model, inputs, level="ORT_DISABLE_ALL", disabled=()):
    session = ort.InferenceSession(_source(model), _options(level), disabled_optimizers=disabled)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def plain_saved(model, folder, level="ORT_ENABLE_ALL", disabled=()):
    options = _options(level)
    options.optimized_model_filepath = str(folder / "plain.onnx")
    ort.InferenceSession(_source(model), options, disabled_optimizers=disabled)
    return onnx.load(folder / "plain.onnx", load_external_data=False)


def plain_events(model, inputs, folder, order="DEFAULT"):
    """The profiler's record of each kernel of one run, with no reuse of buffers."""

    options = _options("ORT_ENABLE_ALL", order)
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "plain")
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = ort.InferenceSession(_source(model), options)
    session.run(None, inputs)
    with open(session.end_profiling()) as file:
        return [event for event in json.load(file) if event["name"].endswith("_kernel_time")]


def wiring(graph):
    """What a gdebug graph or a ModelProto computes, in order."""
    if isinstance(graph, onnx.ModelProto):
        return [(n.op_type, n.domain, tuple(n.input), tuple(n.output)) for n in graph.graph.node]
    return [(node.op, node.domain, node.inputs, node.outputs) for node in graph.nodes]


def ops(graph):
    return [node.op for node in graph.nodes]


def bound_inputs(session):
    """As the backend holds them, without starting a worker."""
    return engine_of(session).snapshot().exported.inputs.values


def inputs_of(session):
    run = session.run("exported")
    return {name: run.value(name) for name in session.exported.inputs}


def conv_bn_relu():
    return parse(
        """g (float[1,3,8,8] x) => (float[1,4,6,6] y) {
            [conv] c = Conv(x, w)
            [norm] n = BatchNormalization(c, scale, bias, mean, var)
            [relu] y = Relu(n)
        }""",
        w=normal(4, 3, 3, 3),
        **{
            name: np.abs(normal(4, seed=at)) + 0.5
            for at, name in enumerate(("scale", "bias", "mean", "var"))
        },
    )


def chain(length, width=8):
    lines = "\n".join(
        f"[n{i}] v{i + 1} = {('Sin', 'Cos', 'Neg')[i % 3]}(v{i})" for i in range(length)
    )
    return parse(f"g (float[{width}] v0) => (float[{width}] v{length}) {{ {lines} }}")


def loop():
    """Doubles x while adding the captured `step`, three times; the body holds an If."""
    return parse(
        """g (float[2] x, int64 n) => (float[2] y, float[?,2] all) {
            [outer] step = Abs(x)
            [loop] y, all = Loop<body = b (int64 i, bool go, float[2] s)
                    => (bool on, float[2] t, float[2] row) {
                [keep] on = Identity(go)
                [twice] d = Add(s, s)
                [first] is_first = Less(i, one)
                [pick] t = If<
                    then_branch = a () => (float[2] p) { [plus] p = Add(d, step) },
                    else_branch = b () => (float[2] q) { [minus] q = Sub(d, step) }
                >(is_first)
                [note] row = Neg(t)
            }>(n, , x)
        }""",
        one=np.int64(1),
    )


LOOP_INPUTS = {"x": np.array([1, -2], np.float32), "n": np.array(3)}


def transposed_matvec():
    """ONNX Runtime 1.32 drops the Dropout, then fuses the Transpose and ignores it."""
    return parse(
        """g (float[5,5] a, float[5] v) => (float[5] y) {
            [warm] w = Tanh(a)
            [flip] t = Transpose(w)
            [same] u = Dropout(t)
            [product] p = MatMul(u, v)
            [end] y = Sin(p)
        }"""
    )
