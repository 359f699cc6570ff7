"""What differs on Windows, as far as it can be simulated: encodings and the clock."""

import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch

from tests.models import parse


@pytest.mark.slow
def test_names_in_any_script_survive_a_legacy_code_page(tmp_path):
    model = parse('g (float[2] x) => (float[2] y) { ["波"] y = Sin(x) }')
    onnx.save(model, tmp_path / "model.onnx")
    legacy = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    def python(*arguments):
        environment = os.environ | legacy | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.check_output([sys.executable, *arguments], env=environment)

    listed = python("-m", "gdebug", "runtimes").decode("cp1252")
    assert "installed" in listed
    assert "-----" in listed
    script = """import gdebug, sys
s = gdebug.debug(sys.argv[1] + "/model.onnx")
print(ascii([sample.node for sample in s.profile(repeats=1).samples]))
s.to_html(sys.argv[1] + "/a.html"), s.draw(sys.argv[1] + "/a.dot")"""
    assert python("-c", script, tmp_path).strip() == ascii(["波"]).encode()
    assert "波" in (tmp_path / "a.dot").read_text("utf-8")


def test_random_nodes_differ_within_one_tick_of_the_clock(debug, monkeypatch):
    session = debug(
        lambda x: (torch.rand_like(x), torch.rand_like(x)), torch.ones(8), target="torch"
    )
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    first, second = session.run("exported").resume().outputs.values()
    assert not np.array_equal(first, second)
