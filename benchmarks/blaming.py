"""Blame against `polygraphy debug reduce` on 64 nodes, and against a plain session on BERT-base."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import gdebug
from benchmarks.measure import plain_session, run_program, seconds, show
from benchmarks.models import example_inputs, exported

_BLAME = """
import gdebug
with gdebug.debug("model.onnx") as session:
    assert len(session.blame().save_repro("repro").nodes) == 2
"""
_CHECK = """
import sys, numpy as np, onnxruntime as ort
def run(level):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel(level)
    session = ort.InferenceSession("polygraphy_debug.onnx", options)
    random = np.random.default_rng(0)
    inputs = {i.name: random.standard_normal(i.shape, "f") for i in session.get_inputs()}
    return session.run(None, inputs)
sys.exit(not all(np.allclose(a, b, atol=1e-4) for a, b in zip(run(0), run(99))))
"""


def faulty(matrix: str, vector: str, result: str) -> list[onnx.NodeProto]:
    """ONNX Runtime 1.32 fuses these into a kernel that ignores the Transpose."""
    return [
        helper.make_node("Transpose", [matrix], ["flipped"], "flip", perm=[1, 0]),
        helper.make_node("MatMul", ["flipped", vector], [result], "product"),
    ]


def small_model() -> onnx.ModelProto:
    def waves(stem: str, count: int) -> list[onnx.NodeProto]:
        ops = ("Sin", "Neg")
        return [
            helper.make_node(ops[i % 2], [f"{stem}{i}"], [f"{stem}{i + 1}"], f"{stem}{i}")
            for i in range(count)
        ]

    nodes = [*waves("a", 40), *faulty("a40", "v", "b0"), *waves("b", 22)]
    a, v, y = (
        helper.make_tensor_value_info(n, 1, s)
        for n, s in (("a0", [8, 8]), ("v", [8]), ("b22", [8]))
    )
    graph = helper.make_graph(nodes, "waves", [a, v], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def planted_bert() -> onnx.ModelProto:
    """Layer 6's output is scaled, token by token, by a product that the fault gets wrong."""
    model = onnx.load(exported("bert"))
    nodes, graph = list(model.graph.node), model.graph
    at = [i for i, node in enumerate(nodes) if node.op_type == "LayerNormalization"][14]
    result, nodes[at].output[0] = nodes[at].output[0], "hidden"
    constants = {
        "square": [128, 128],
        "column": [1, 128, 1],
        "zero": [0],
        "width": [128],
        "last": [2],
    }
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(v), n) for n, v in constants.items()
    )
    graph.initializer.append(
        onnx.numpy_helper.from_array(np.linspace(-1, 1, 128, dtype="f"), "ramp")
    )
    nodes[at + 1 : at + 1] = [
        helper.make_node("Slice", ["hidden", "zero", "width", "last"], ["part"]),
        helper.make_node("Reshape", ["part", "square"], ["matrix"]),
        *faulty("matrix", "ramp", "gate"),
        helper.make_node("Sigmoid", ["gate"], ["soft"]),
        helper.make_node("Reshape", ["soft", "column"], ["scale"]),
        helper.make_node("Mul", ["hidden", "scale"], [result]),
    ]
    planted = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(planted.node)
    return model


def blame_and_reduce(folder: Path) -> None:
    with gdebug.debug(folder / "model.onnx") as session:
        assert len(session.blame().save_repro(folder / "repro").nodes) == 2


def polygraphy_seconds(folder: Path) -> dict[str, float]:
    """`debug reduce` with the check that Polygraphy's manual uses, and with a minimal script."""
    polygraphy = str(Path(sys.executable).with_name("polygraphy"))
    saving = "--onnx-outputs mark all --save-inputs inputs.json --save-outputs golden.json"
    run_program([polygraphy, "run", "model.onnx", "--onnxrt", *saving.split()], folder)
    run_program(
        [polygraphy, *["data", "merge", "inputs.json", "golden.json", "-o", "all.json"]], folder
    )
    (folder / "check.py").write_text(_CHECK)
    loading = "--load-inputs all.json --load-outputs golden.json --atol 1e-4"
    checks = {
        "polygraphy run": [
            polygraphy,
            "run",
            "polygraphy_debug.onnx",
            "--onnxrt",
            *loading.split(),
        ],
        "a minimal script": [sys.executable, "check.py"],
    }
    times = {}
    for name, check in checks.items():
        reduce = "debug reduce model.onnx -o reduced.onnx --load-inputs all.json --check"
        times[name], _ = run_program([polygraphy, *reduce.split(), *check], folder)
        print(f"Polygraphy leaves {len(onnx.load(folder / 'reduced.onnx').graph.node)} nodes")
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(small_model(), folder / "model.onnx")
        ours, _ = run_program([sys.executable, "-c", _BLAME], folder)
        working = seconds(lambda: blame_and_reduce(folder))
        for check, theirs in polygraphy_seconds(folder).items():
            goal = 0.1 if check == "polygraphy run" else None
            show(f"64 nodes, whole program, against a check by {check}", ours, theirs, goal)
            show("  the same, in a kernel that has imported gdebug", working, theirs, goal)

        path, inputs = folder / "bert.onnx", example_inputs("bert")
        onnx.save(planted_bert(), path, save_as_external_data=True)
        plain = seconds(lambda: plain_session(path).run(None, inputs), 5)
        found: list[gdebug.Blame] = []
        with gdebug.debug(path, inputs) as session:
            ours = seconds(lambda: found.append(session.blame()))
        assert (found[0].passes, found[0].value) == (["MatmulTransposeFusion"], "gate"), found
        show(f"a fault in BERT-base, in {found[0].trials} trials", ours, plain, 20)


if __name__ == "__main__":
    main()
