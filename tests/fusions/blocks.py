"""A BERT block as PyTorch exports it, and the two tools called directly."""

import json
import subprocess
import sys

import numpy as np
import onnx

from tests.models import normal, parse

GUARD = """[is_nan] bad = IsNaN(p)
    [guard] weights = Where(bad, zero, p)"""
"""What the exporter puts behind the Softmax of scaled_dot_product_attention."""
_MASK = """m1 = Unsqueeze(mask, first) m2 = Unsqueeze(m1, second) m3 = Cast<to = 1>(m2)
    m4 = Sub(one, m3) m5 = Mul(m4, lowest) masked = Add(scaled, m5)"""
INPUTS = {"x": normal(2, 5, 16, seed=99)}


def attention_block(after_softmax=None, root_of_two=2**0.5, masked=False):
    """`after_softmax` is a line that makes `weights` of `p`."""
    projections = "".join(
        f"""[{it}_matmul] {it}1 = MatMul(h, w_{it})
        [{it}_add] {it}2 = Add({it}1, b_{it})
        [{it}_reshape] {it}3 = Reshape({it}2, heads)
        [{it}_transpose] {it} = Transpose<perm = {perm}>({it}3)
        """
        for it, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    weights = {f"w_{it}": normal(16, 16, seed=at) / 4 for at, it in enumerate("qkvof")}
    weights |= {f"b_{it}": normal(16, seed=at) for at, it in enumerate("qkvofgs")}
    constants = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "root": root_of_two}
    model = parse(
        f"""g (float[2,5,16] x{", int64[2,5] mask" * masked}) => (float[2,5,16] y) {{
            [first_norm] h = LayerNormalization<axis = -1, epsilon = 1e-5>(x, b_g, b_s)
            {projections}
            [scores] s = MatMul(q, k)
            [scale] scaled = Div(s, two)
            {_MASK * masked}
            [softmax] p = Softmax<axis = -1>({"masked" if masked else "scaled"})
            {after_softmax or ""}
            [mix] m = MatMul({"weights" if after_softmax else "p"}, v)
            [back] t = Transpose<perm = [0, 2, 1, 3]>(m)
            [merge] c = Reshape(t, whole)
            [o_matmul] o1 = MatMul(c, w_o)
            [o_add] o = Add(o1, b_o)
            [residual] r = Add(o, h)
            [norm] n = LayerNormalization<axis = -1, epsilon = 1e-5>(r, b_g, b_s)
            [f_matmul] f1 = MatMul(n, w_f)
            [f_add] f = Add(f1, b_f)
            [div] d = Div(f, root)
            [erf] e = Erf(d)
            [plus_one] e1 = Add(e, one)
            [times] g = Mul(f, e1)
            [halve] y = Mul(g, half)
        }}""",
        heads=np.array([2, 5, 4, 4]),
        first=np.array([1]),
        second=np.array([2]),
        lowest=np.float32(-10000),
        whole=np.array([2, 5, 16]),
        **weights,
        **{name: np.float32(number) for name, number in constants.items()},
    )
    read = {name for node in model.graph.node for name in node.input}
    for unused in [tensor for tensor in model.graph.initializer if tensor.name not in read]:
        model.graph.initializer.remove(unused)
    return model


def run_alone(code, folder, model):
    """The ops of `model` after `code`, in a process that cannot import gdebug."""
    onnx.save(model, folder / "model.onnx")
    first = "import json, sys, onnx; sys.modules['gdebug'] = None; model = onnx.load('model.onnx')"
    last = "print(json.dumps([node.op_type for node in model.graph.node]))"
    command = [sys.executable, "-c", "\n".join([first, code, last])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
