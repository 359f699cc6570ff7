"""The stages that call a build's own Python tools, which move from release to release."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper
from packaging.version import Version

import gdebug
from gdebug.backends.onnx.ort import installs
from tests.models import normal, ops, parse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*calibrat")]
X, W = normal(4, 64), normal(64, 32, seed=1) / 8
MARKS = {
    "int8": "MatMulInteger",
    "int8-static": "QuantizeLinear",
    "int4": "MatMulNBits",
    "fp16": "Cast",
}
RUNTIME = os.environ.get("GDEBUG_TEST_RUNTIME", installs.INSTALLED)


@pytest.fixture(scope="module")
def product():
    """A Linear as PyTorch exports it, which states the weight's shape."""
    model = parse("g (float[4,64] x) => (float[4,32] y) { y = Gemm<transB=1>(x, w) }", w=W.T)
    model.graph.value_info.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.T.shape))
    with gdebug.debug(model, X, runtime=RUNTIME) as session:
        yield session


@pytest.mark.parametrize("precision", MARKS)
def test_each_precision_gives_its_ops_and_about_the_same_product(product, precision):
    product.configure(precision=precision)
    if precision == "int4" and Version(installs.choose(RUNTIME).version) < Version("1.22"):
        with pytest.raises(gdebug.SetupError, match="add a newer build"):
            product.diff()
        return
    assert MARKS[precision] in ops(product.graphs["precision"])
    y = product.run().resume().value("y")
    assert 0 < np.linalg.norm(y - X @ W) / np.linalg.norm(X @ W) < 0.15


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_weight_that_two_products_share_is_transposed_once(debug, precision):
    if precision == "int4" and Version(installs.choose(RUNTIME).version) < Version("1.22"):
        pytest.skip("this build has no quantizer for int4")
    body, w = "h = Gemm<transB=1>(x, w) y = Gemm<transB=1>(h, w)", normal(64, 64, seed=1) / 8
    model = parse(f"g (float[4,64] x) => (float[4,64] y) {{ {body} }}", w=w)
    y = debug(model, X, runtime=RUNTIME, precision=precision).run().resume().value("y")
    assert 0 < np.linalg.norm(y - X @ w.T @ w.T) / np.linalg.norm(y) < 0.2


def test_each_fusion_stage_fuses_a_gelu(debug):
    body = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) e = Mul(d, half) y = Neg(e)"
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = parse(f"g (float[4,64] x) => (float[4,64] y) {{ {body} }}", **constants)
    session = debug(model, X, runtime=RUNTIME)
    session.passes.enable("transformers")
    assert "Gelu" in ops(session.graphs["transformers"])
    assert session.compare().ok
    session.passes.enable("ort_fusions")
    assert "Erf" not in ops(session.graphs["ort_fusions"])
    assert session.compare().ok
