"""On random graphs, a fault of a known size is red at its node, and its healthy control green."""

import copy

import numpy as np
import pytest
from onnx import numpy_helper

from tests.models import normal, parse
from tests.verdicts.copies import in_float16, in_int8, named, plain_error

WIDTH = 16
FEED = {"v0": normal(32, WIDTH)}
KINDS = {
    "float32": (copy.deepcopy, 0.01, 1e-6),
    "float16": (in_float16, 0.6, 0.005),
    "dynamic int8": (in_int8, 0.6, 0.05),
    "static int8": (lambda model: in_int8(model, FEED, ["MatMul"]), 0.6, 0.05),
}
"""How a copy is made, the size of the fault, and the most error that a healthy copy has."""


def random_graph(random):
    """Its products keep the norm, so a fault in any of them reaches the output."""
    lines, weights = [], {}
    count = random.integers(5, 12)
    products = 1 + random.choice(count, 3, replace=False)
    for at in range(1, count + 1):
        op = "MatMul" if at in products else random.choice(["Tanh", "Neg", "Add", "Sub", "Mul"])
        reads = [f"v{at - 1}"]
        if op == "MatMul":
            weights[f"w{at}"] = np.linalg.qr(random.standard_normal((WIDTH, WIDTH), "f4"))[0]
        elif op == "Mul":
            weights[f"w{at}"] = random.uniform(0.7, 1.3, WIDTH).astype("f4")
        elif op in ("Add", "Sub"):
            weights[f"share{at}"] = np.float32(0.3)
            lines.append(f"side{at} = Mul(v{random.integers(at)}, share{at})")
            reads.append(f"side{at}")
        reads += [f"w{at}"] if f"w{at}" in weights else []
        lines.append(f"v{at} = {op}({', '.join(reads)})")
    ends = f"(float[32,{WIDTH}] v0) => (float[32,{WIDTH}] v{count})"
    return named(parse(f"g {ends} {{ {' '.join(lines)} }}", **weights)), random.choice(products)


def with_fault(model, weight, size, random):
    faulty = copy.deepcopy(model)
    tensor = next(tensor for tensor in faulty.graph.initializer if tensor.name == weight)
    data = numpy_helper.to_array(tensor)
    noise = random.standard_normal(data.shape, "f4")
    noise *= size * np.linalg.norm(data) / np.linalg.norm(noise)
    tensor.CopyFrom(numpy_helper.from_array(data + noise, weight))
    return faulty


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_planted_fault_is_red_at_its_node_and_its_control_green(debug, kind, seed):
    convert, size, healthy = KINDS[kind]
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    model, spot = random_graph(random)

    control = convert(model)
    s = debug(model, FEED, against=control)
    comparison, blame = s.compare(), s.blame()
    assert comparison.error == pytest.approx(plain_error(model, control, FEED), abs=1e-7)
    assert comparison.error <= healthy
    assert (comparison.ok, blame.symptom, blame.stage, blame.skipped) == (True, "none", None, [])
    assert all(row.ok for row in comparison.rows)

    faulty = convert(with_fault(model, f"w{spot}", size, random))
    s = debug(model, FEED, against=faulty)
    comparison, blame = s.compare(), s.blame()
    assert comparison.error == blame.error == pytest.approx(plain_error(model, faulty, FEED), 1e-4)
    assert size / 3 < comparison.error < 3 * size
    assert (comparison.ok, blame.symptom, blame.stage) == (False, "values", "against")
    assert comparison.first_bad == blame.value == f"v{spot}"
    assert blame.node.name == comparison.layers[0].name == f"v{spot}_node"
