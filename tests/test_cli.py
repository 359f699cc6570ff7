import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from gdebug.cli import main
from gdebug.examples import faulty_fusion, small_cnn
from scripts.lab import free_port
from tests.models import normal, parse, transposed_matvec


@pytest.fixture
def gdebug(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for make in (small_cnn, transposed_matvec, faulty_fusion):
        onnx.save(make(), f"{make.__name__}.onnx")
    onnx.save(parse("g (float x) => (float y) { y = local.Mystery(x) }"), "mystery.onnx")

    def run(line):
        with pytest.raises(SystemExit) as exited:
            main(line.split())
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ("small_cnn.onnx --dims batch=2", 0, "agrees"),
        ("transposed_matvec.onnx", 1, "MatmulTransposeFusion causes wrong values"),
        ("transposed_matvec.onnx --disable MatmulTransposeFusion", 0, "agrees"),
        ("faulty_fusion.onnx --enable onnxscript", 1, "add_0_rule"),
        ("mystery.onnx", 2, "already fails to load"),
        ("absent.onnx", 2, "no file absent.onnx"),
        ("small_cnn.onnx --against faulty_fusion.onnx", 2, "does not take the same inputs"),
        ("small_cnn.onnx --limits nodes=3", 2, "limit of 3 nodes"),
        ("small_cnn.onnx --custom-ops ops.so", 2, "no custom-op library ops.so"),
        ("small_cnn.onnx --inputs .", 2, "no test data"),
        ("small_cnn.onnx --bogus", 2, "No such option"),
    ],
)
@pytest.mark.slow
def test_check_exits_with_what_it_found(gdebug, arguments, code, text):
    found, out, err = gdebug(f"check {arguments}")
    assert found == code
    assert text in out + err


@pytest.mark.slow
def test_check_speaks_json_whatever_happens(gdebug, tmp_path):
    np.savez("in.npz", a=normal(5, 5), v=normal(5))
    code, out, _ = gdebug("check transposed_matvec.onnx --inputs in.npz --json --repro out")
    assert (code, json.loads(out)["passes"], json.loads(out)["value"]) == (
        1,
        ["MatmulTransposeFusion"],
        "p",
    )
    assert (tmp_path / "out" / "repro.py").exists()
    code, out, _ = gdebug("check small_cnn.onnx --inputs in.npz --json")
    assert code == 2
    assert '"x" is missing' in json.loads(out)["error"]


@pytest.mark.slow
def test_runtimes_are_listed_tried_and_removed(gdebug, old_runtime, tmp_path, monkeypatch):
    assert ["cpu-1.19.2", "onnxruntime", "1.19.2"] in [
        line.split()[:3] for line in gdebug("runtimes")[1].splitlines()
    ]
    code, out, _ = gdebug("doctor")
    assert (code, "onnxruntime 1.19.2" in out) == (0, True)
    monkeypatch.setenv("GDEBUG_HOME", str(tmp_path / "home"))
    assert gdebug("runtimes add cpu==0.0.0")[0] == gdebug("runtimes add cdua")[0] == 2
    assert gdebug("runtimes remove installed")[0] == 2
    from gdebug.backends.onnx.ort.installs import home

    assert not list(home().iterdir())
    (home() / "cpu-1" / "onnxruntime").mkdir(parents=True)
    assert gdebug("runtimes remove cpu-1")[:2] == (0, "Removed cpu-1.\n")
    assert not list(home().iterdir())


@pytest.mark.parametrize(
    ("arguments", "notebook"),
    [
        ([], "gdebug-tutorials/01-what-the-optimizer-did.ipynb"),
        (["small_cnn.onnx"], "small_cnn-gdebug.ipynb"),
    ],
)
@pytest.mark.slow
def test_jupyterlab_starts_with_no_display_and_prints_its_address(
    gdebug, tmp_path, arguments, notebook
):
    environment = {name: text for name, text in os.environ.items() if "DISPLAY" not in name}
    command = [sys.executable, "-m", "gdebug", *arguments, f"--port={free_port()}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as lab:
        address = next(line for line in lab.stderr if "?token=" in line)
        lab.terminate()
    assert f"/lab/tree/{notebook}?token=" in address
    assert "gdebug" in (tmp_path / notebook).read_text()


@pytest.fixture
def launched(monkeypatch):
    """The source of the notebook that JupyterLab would open, and its options."""
    found = []

    def launch(notebook, options):
        found.extend((json.loads(notebook.read_text())["cells"][0]["source"], options))

    monkeypatch.setattr("gdebug.cli.lab.launch", launch)
    return found


@pytest.mark.slow
def test_the_notebook_opens_the_model_with_the_options_wherever_they_stand(gdebug, launched):
    line = "--port 9 --no-browser small_cnn.onnx --dims batch=8 --ServerApp.token a --level basic"
    assert gdebug(f"{line} --disable ConvBNFusion")[0] == 0
    source, options = launched
    assert options == ["--port", "9", "--no-browser", "--ServerApp.token", "a"]
    names = {}
    exec(source, names)
    with names["s"] as s:
        assert (s.settings["dims"], s.settings["level"]) == ({"batch": 8}, "basic")
        assert not s.passes["ConvBNFusion"].enabled


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("chek small_cnn.onnx", 2, "Did you mean check"),
        ("help", 0, "Commands:"),
        ("help report", 0, "--no-source"),
        ("help reprot", 2, "Did you mean report"),
        ("small_cnn.onnx --dim batch=8", 2, "Did you mean --dims"),
        ("small_cnn.onnx --dims batch", 2, "is not a size"),
        ("small_cnn.onnx mystery.onnx", 2, "Give one model"),
        ("--dims batch=8", 2, "needs an ONNX model"),
    ],
)
def test_a_slip_gets_help_and_starts_nothing(gdebug, launched, line, code, text):
    found, out, err = gdebug(line)
    assert (found, launched) == (code, [])
    assert text in out + err
