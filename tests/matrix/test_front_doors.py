"""The widget and the command, which rest on the other dependencies."""

import json
import subprocess
import sys

import onnx
import pytest

from gdebug.examples import small_cnn

pytestmark = pytest.mark.slow


def test_the_widget_holds_both_graphs_and_they_can_be_drawn(debug):
    session = debug(small_cnn())
    bundle, _ = session._repr_mimebundle_()
    assert bundle["application/vnd.jupyter.widget-view+json"]["model_id"] == session.widget.model_id
    state = session.widget.get_state()
    assert "export" in state["_esm"]
    assert json.loads(state["right"])["count"] == len(session.optimized.nodes)
    assert session.to_dot().startswith("digraph")
    assert "Conv" in str(session.diff())


def test_the_command_checks_a_file(tmp_path):
    onnx.save(small_cnn(), tmp_path / "model.onnx")

    def command(*arguments):
        line = [sys.executable, "-m", "gdebug", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=False)

    done = command("check", tmp_path / "model.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "installed" in command("runtimes").stdout
    missing = command("check", tmp_path / "other.onnx")
    assert (missing.returncode, "other.onnx" in missing.stderr) == (2, True)
