"""The core of the ONNX target, on one build after another. `make matrix` names each build."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.version import Version

import gdebug
from gdebug.backends.onnx.ort import installs
from gdebug.examples import faulty_fusion, hidden_nan
from scripts.matrix import RUNTIMES
from tests.models import LOOP_INPUTS, loop, normal, ops, parse, wiring

pytestmark = pytest.mark.slow
_ASKED = os.environ.get("GDEBUG_TEST_RUNTIME")
_MIDDLE = "1.26.0"  # its ModelCompiler leaves fusions out
X = normal(2, 3, 10, 10)


@pytest.fixture(
    scope="module", params=[_ASKED] if _ASKED else [RUNTIMES[0], _MIDDLE, installs.INSTALLED]
)
def runtime(request, gdebug_home):
    if request.param not in RUNTIMES:
        return request.param
    if request.param == RUNTIMES[0]:
        return request.getfixturevalue("old_runtime")
    return installs.add(f"cpu=={request.param}").name


def classifier(width):
    """It has a fusion of each level: basic, extended and layout."""
    return parse(
        f"""g (float[2,3,10,10] x) => (float[2,{width}] y) {{
            c = Conv(x, w)
            n = BatchNormalization(c, scale, bias, mean, var)
            r = Relu(n)
            f = Flatten(r)
            g = Gemm(f, matrix)
            y = Relu(g)
        }}""",
        w=normal(16, 3, 3, 3),
        matrix=normal(1024, width) / 32,
        **{
            name: np.abs(normal(16, seed=at)) + 0.5
            for at, name in enumerate(("scale", "bias", "mean", "var"))
        },
    )


@pytest.fixture(scope="module", params=[8, 4300], ids=["small", "over 16 MiB"])
def opened(request, runtime):
    model = classifier(request.param)
    with gdebug.debug(model, X, runtime=runtime) as session:
        yield session, model


def plain(model, runtime, folder, *disabled):
    """The graph and the output that this build gives without gdebug."""
    build = installs.choose(runtime)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", x=X)
    version = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("plain.py"), folder, *disabled],
        env=os.environ | {"PYTHONPATH": str(build.folder or "")},
        text=True,
    )
    assert version.strip() == build.version
    return onnx.load(folder / "plain.onnx"), np.load(folder / "y.npy")


def test_the_graph_and_its_steps_are_those_of_a_plain_session(opened, runtime, tmp_path):
    session, model = opened
    graph, y = plain(model, runtime, tmp_path)
    assert wiring(session.optimized) == wiring(graph)
    assert "FusedGemm" in ops(session.optimized)
    assert session.passes["GemmActivationFusion"].fired
    for side in ("exported", "optimized"):
        np.testing.assert_allclose(session.run(side).resume().value("y"), y, 1e-4, 1e-4)
    assert session.compare().ok
    session.save_model(tmp_path / "saved.onnx")
    assert wiring(onnx.load(tmp_path / "saved.onnx")) == wiring(graph)


def test_a_rule_and_a_transformer_are_switched_off(opened, runtime, tmp_path):
    (session, model), off = opened, ("ConvBNFusion", "GemmActivationFusion")
    session.passes.disable(*off)
    found = session.optimized
    session.passes.reset()
    assert "Gemm" in ops(found)
    assert wiring(found) == wiring(plain(model, runtime, tmp_path, *off)[0])


def test_every_node_is_timed_and_memory_is_measured_where_it_can_be(opened, runtime):
    session, _ = opened
    timed = {sample.node for sample in session.profile(repeats=2).samples}
    assert timed == {node.name for node in session.optimized.nodes}
    memory = session.memory()
    if Version(installs.choose(runtime).version) < Version("1.28"):  # its profiler counts no bytes
        assert memory.measured() is None
    else:
        assert memory.measured().peak_bytes == memory.peak_bytes


def test_the_matrix_has_every_minor_release_that_is_allowed():
    project = Path(__file__).parents[2]
    (allowed,) = set(re.findall(r"onnxruntime>=1\.(\d+)", (project / "pyproject.toml").read_text()))
    (pinned,) = re.findall(
        r"onnxruntime==1\.(\d+)", (project / "requirements/demo.txt").read_text()
    )
    assert [Version(v).minor for v in RUNTIMES] == list(range(int(allowed), int(pinned) + 1))


def test_a_loop_is_stepped_into(debug, runtime):
    run, moves = debug(loop(), LOOP_INPUTS, runtime=runtime).run("exported"), 0
    while not run.done:
        run.step_into()
        moves += 1
    assert moves > 15
    assert run.value("all").tolist() == [[-3, 2], [-5, 6], [-9, 14]]


def test_a_run_stops_at_the_first_nan(debug, runtime):
    run = debug(hidden_nan(), runtime=runtime).run("exported").break_on(nonfinite=True).resume()
    assert np.isnan(run.value("layer.1.norm.sqrt")).any()
    assert not run.done


def test_a_fault_is_blamed_saved_and_shown(debug, runtime, tmp_path):
    session = debug(faulty_fusion(), runtime=runtime)
    session.passes.enable("onnxscript")
    assert session.blame().passes == ["add_0_rule"]
    session.save(tmp_path / "a.gdebug")
    assert gdebug.load(tmp_path / "a.gdebug").blame().passes == ["add_0_rule"]
    session.to_html(tmp_path / "a.html")
    assert "add_0_rule" in (tmp_path / "a.html").read_text(encoding="utf-8")
