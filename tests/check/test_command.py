import json

import numpy as np
import onnx
import pytest

from gdebug.cli import main
from tests.check.models import clipped, filled, scaled
from tests.models import normal, transposed_matvec

PAIR = "scaled.onnx --against clipped.onnx"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for make in (scaled, clipped, transposed_matvec):
        onnx.save(make(), f"{make.__name__}.onnx")
    (tmp_path / "data").mkdir()
    for value in (1, 2, 6):
        np.savez(f"data/{value}.npz", x=filled(value))
    np.savez("empty.npz", x=filled(1)[:0])
    np.savez("wide.npz", x=np.ones((1, 5), np.float32))

    def run(line):
        with pytest.raises(SystemExit) as exited:
            main(["check", *line.split(), "--json"])
        return exited.value.code, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("line", "code", "rows"),
    [
        (f"{PAIR} --inputs data", 1, [True, True, False]),
        (f"{PAIR} --inputs data/6.npz --inputs data/1.npz", 1, [False, True]),
        (f"--inputs data/1.npz data/6.npz {PAIR} --limit 0.6", 0, [True, True]),
        (f"{PAIR} --inputs wide.npz data/1.npz", 2, [False, True]),
        ("scaled.onnx --sweep batch=1,7", 0, [True, True]),
        ("scaled.onnx --inputs empty.npz", 2, [True]),
        ("scaled.onnx --steps 2 --strict", 2, [True, True]),
    ],
)
def test_the_command_has_a_row_for_each_input(check, line, code, rows):
    found, data = check(line)
    assert (found, [row["ok"] for row in data["rows"]], data["ok"]) == (code, rows, code == 0)
    assert bool(data["skipped"]) == (code == 2) and "error" not in data


@pytest.mark.slow
def test_the_pass_is_named_on_the_worst_sample(check):
    np.savez("symmetric.npz", a=np.eye(5, dtype=np.float32), v=normal(5))
    np.savez("other.npz", a=normal(5, 5), v=normal(5))
    code, data = check("transposed_matvec.onnx --inputs symmetric.npz other.npz symmetric.npz")
    assert (code, data["passes"]) == (1, ["MatmulTransposeFusion"])
    assert data["worst"]["name"] == "other.npz" and data["worst"]["error"] > 0.1


@pytest.mark.parametrize(
    ("line", "text"),
    [("--inputs gone.npz --inputs data", "gone.npz"), ("--sweep 1,2", "not a sweep")],
)
def test_bad_flags_are_errors(check, line, text):
    code, data = check(f"scaled.onnx {line}")
    assert code == 2 and text in data["error"]


def test_a_finding_that_cannot_be_reproduced_keeps_its_exit_code(check):
    model = "transposed_matvec.onnx"
    code, data = check(f"{model} --against {model} --level all --repro folder")
    assert (code, data["passes"]) == (1, ["MatmulTransposeFusion"])


def test_a_second_against_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "a.onnx", "--against", "b.onnx", "--against=c.onnx"])
    assert "takes one model" in capsys.readouterr().err
