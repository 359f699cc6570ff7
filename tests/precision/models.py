"""Small models with a planted weakness, and judges that share no code with gdebug."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.models import normal, parse, plain_run

WIDTH = 32


def samples(count, seed=0):
    return [{"x": normal(6, WIDTH, seed=100 * seed + at)} for at in range(count)]


def fragile():
    """Four products. The third reads one huge channel that it ignores, which takes all of int8."""
    weights = {f"w{at}": normal(WIDTH, WIDTH, seed=at) / 4 for at in range(4)}
    weights["w2"][0] = 0
    offset = np.zeros(WIDTH, np.float32)
    offset[0] = 400
    return parse(
        f"""g (float[b,{WIDTH}] x) => (float[b,{WIDTH}] y) {{
            ["/a/MatMul"] h0 = MatMul(x, w0)  ["/a/Relu"] r0 = Relu(h0)
            ["/b/Gemm"] h1 = Gemm<transB=1>(r0, w1, bias)  ["/b/Tanh"] r1 = Tanh(h1)
            ["/c/Sum"] shifted = Sum(r1, offset)  ["/c/MatMul"] h2 = MatMul(shifted, w2)
            r2 = Tanh(h2)  y = MatMul(r2, w3)
        }}""",
        bias=normal(WIDTH) / 9,
        offset=offset,
        **weights,
    )


def overflowing():
    """Two RMS norms in a row whose squares leave float16. They share their constants."""

    def norm(at, x):
        return f"""["/n{at}/Mul"] big{at} = Mul({x}, gain)
            ["/n{at}/Cast"] c{at} = Cast<to=1>(big{at})
            ["/n{at}/Pow"] p{at} = Pow(c{at}, two)  ["/n{at}/Mean"] m{at} = ReduceMean(p{at}, last)
            ["/n{at}/Sqrt"] s{at} = Sqrt(m{at})  ["/n{at}/Div"] d{at} = Div(big{at}, s{at})"""

    return parse(
        f"""g (float[b,{WIDTH}] x) => (float[b,{WIDTH}] y) {{
            two = Constant<value_float=2.0>()  {norm(0, "x")}
            ["/fc/MatMul"] h = MatMul(d0, w)  {norm(1, "h")}  ["/out/Mul"] y = Mul(d1, two)
        }}""",
        gain=np.float32(900),
        last=np.array([-1]),
        w=normal(WIDTH, WIDTH) / 4,
    )


def relative(expected, actual):
    return float(np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected))


def plain_error(model, lowered, inputs):
    """The largest, by plain ONNX Runtime as it is deployed."""
    return max(
        relative(plain_run(model, each)["y"], plain_run(lowered, each, "ORT_ENABLE_ALL")["y"])
        for each in inputs
    )


def true_float16_error(model, path, inputs):
    """The largest, by onnx.reference, which stores each value in its stated type."""
    evaluator = ReferenceEvaluator(onnx.load(path))
    with np.errstate(all="ignore"):
        return max(
            relative(plain_run(model, each)["y"], evaluator.run(None, each)[0]) for each in inputs
        )
