import numpy as np
import onnx
import pytest

from gdebug.backends.onnx.graph.inferable import inferable_part
from tests.models import normal, parse

TAIL = " ".join(f"t{at + 1} = Sin(t{at})" for at in range(30))


def inferred(model):
    return {
        info.name: info.type for info in onnx.shape_inference.infer_shapes(model).graph.value_info
    }


@pytest.mark.parametrize(
    ("stated", "nodes"),
    [
        ("", "a = Add(x, t3) b = Add(t3, x) c = Add(w, t3) d = Neg(a)"),
        ("", "a = Cast<to = 1>(t3) b = Reshape(a, size) c = Shape(t4) d = Gather(c, size)"),
        ("", "a = Greater(t3, x) b = Where(t4, x, x) c = Not(t5) d, e = TopK(t6, size)"),
        ("<float[n,4] t27>", "a = MatMul(t28, w) b = Softmax(a) c, d = Dropout(t2)"),
    ],
)
def test_leaving_nodes_out_changes_nothing_that_onnx_infers(stated, nodes):
    text = f"""g (float[n,4] x) => (float y) {stated} {{
        r = Relu(x) t0 = com.microsoft.Gelu(r) {TAIL} {nodes} y = Neg(t30)
    }}"""
    model = parse(text, w=normal(4, 4), size=np.array([8]))
    part = inferable_part(model)
    assert len(part.graph.node) < len(model.graph.node) / 2
    assert inferred(part) == inferred(model) and len(inferred(model)) > 2
