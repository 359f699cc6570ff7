import ast
import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import gdebug
from gdebug.cli import main
from gdebug.examples import faulty_fusion, small_cnn
from gdebug.examples.training import small_language_model
from tests.models import parse

HERE = Path(__file__).parent


def everything(session):
    """All that a user can read of a session without running it."""
    return {
        "graphs": [graph.to_dict() for graph in (session.exported, session.optimized)],
        "makers": [node.created_by for node in session.optimized.nodes],
        "diff": session.diff().to_dict(),
        "passes": session.passes.to_dict(),
        "settings": session.settings,
        "selection": session.selection and session.selection.name,
        "breakpoints": list(map(str, session.breakpoints)),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "faulty é.gdebug"
    x = np.random.default_rng(1).standard_normal((4, 16), np.float32)
    with gdebug.debug(faulty_fusion(), x) as session:
        session.passes.enable("onnxscript")
        session.passes.disable("MatMulAddFusion")
        session.selection = session.optimized.nodes[1]
        session.run().break_on(nonfinite=True).break_on(op="Tanh")
        memory = session.memory()
        memory.measured()
        results = [session.compare(), session.blame(), session.profile("exported"), memory]
        session.save(path)
        return path, everything(session), [result.to_dict() for result in results]


def results_of(session):
    found = [session.compare(), session.blame(), session.profile("exported"), session.memory()]
    return [result.to_dict() for result in found]


@pytest.mark.slow
def test_it_reopens_whole_without_the_model(saved):
    path, state, results = saved
    with gdebug.load(path) as session:
        assert not session.live
        assert everything(session) == state
        found = results_of(session)
        reasons = found[3]["unmeasured"]
        assert reasons.keys() == results[3]["unmeasured"].keys()
        assert all("needs the model" in reason for reason in reasons.values())
        assert found == [
            results[0],
            results[1] | {"reproducible": False},
            results[2],
            results[3] | {"unmeasured": reasons},
        ]
        assert session.blame().node is session.optimized.node(results[1]["node"])
        session.passes.disable(*session.blame().passes)
        assert "Add" in [node.op for node in session.optimized.nodes]


def test_what_the_file_cannot_do_asks_for_the_model(saved, tmp_path):
    session = gdebug.load(saved[0])
    for ask in (
        session.run,
        session.profile,
        lambda: session.save_model(tmp_path / "model.onnx"),
        lambda: session.configure(level="basic"),
        lambda: (session.passes.disable("ConstantFolding", "GeluFusionL2"), session.optimized),
    ):
        with pytest.raises(gdebug.SetupError, match=r"needs the model.*gdebug.load\(path, model\)"):
            ask()


@pytest.mark.slow
def test_a_loaded_session_saves_again(saved, tmp_path):
    gdebug.load(saved[0]).save(tmp_path / "again.gdebug")
    assert everything(gdebug.load(tmp_path / "again.gdebug")) == saved[1]
    gdebug.load(tmp_path / "again.gdebug", faulty_fusion()).close()


@pytest.mark.slow
def test_with_the_model_it_is_live_on_the_saved_inputs(saved, tmp_path):
    onnx.save(faulty_fusion(), tmp_path / "copy.onnx", save_as_external_data=True)
    with gdebug.load(saved[0], tmp_path / "copy.onnx") as session:
        assert json.dumps(everything(session)).replace("copy.onnx", "faulty_fusion") == json.dumps(
            saved[1]
        )
        run = session.run().resume()
        assert run.node.op == "Div"
        assert np.array_equal(
            run.value("x"), np.random.default_rng(1).standard_normal((4, 16), np.float32)
        )
        assert session.blame().passes == saved[2][1]["passes"]


def test_another_model_is_refused(saved):
    changed = faulty_fusion()
    changed.graph.initializer[0].raw_data = bytes(4) + changed.graph.initializer[0].raw_data[4:]
    with pytest.raises(gdebug.ModelError, match=r"not the model that was saved.*hash"):
        gdebug.load(saved[0], changed)


def test_missing_weights_are_named_and_not_taken_for_another_model(debug, tmp_path):
    onnx.save(small_cnn(), model := tmp_path / "m.onnx", save_as_external_data=True, location="w")
    debug(model).save(tmp_path / "a.gdebug")
    (tmp_path / "w").unlink()
    with pytest.raises(gdebug.ModelError, match="weights are missing: cannot read"):
        gdebug.load(tmp_path / "a.gdebug", model)


def test_inputs_can_be_left_out(debug, tmp_path):
    x = np.random.default_rng(2).standard_normal((1, 3, 32, 32), np.float32)
    session = debug(small_cnn(), x)
    session.passes.disable("onnxruntime")
    for with_inputs in (True, False):
        session.save(tmp_path / "a.gdebug", inputs=with_inputs)
        with zipfile.ZipFile(tmp_path / "a.gdebug") as archive:
            assert any(x.tobytes() in archive.read(n) for n in archive.namelist()) == with_inputs


@pytest.mark.slow
def test_a_training_session_reopens_without_torch_and_still_plans(debug, tmp_path):
    model, batch = small_language_model(2)
    session = debug(model, batch, train=True)
    session.recompute.enable("Gelu+", 1)
    session.save(tmp_path / "a.gdebug")
    expected = [session.recompute.to_dict(), session.optimized.to_dict()]
    checked = session.recompute.fit("6 MiB").checkpoint_code()
    code = """
import json, sys
sys.modules.update(torch=None, onnx=None, onnxruntime=None)
import gdebug
s = gdebug.load("a.gdebug")
found = [s.recompute.to_dict(), s.optimized.to_dict(), s.recompute.fit("6 MiB").checkpoint_code()]
assert s.memory().peak_bytes <= 6 << 20
s.to_html("a.html")
print(json.dumps(found))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    *found, unchecked = json.loads(output)
    assert found == expected
    assert "# Checked against eager's" in checked and "# Not checked against eager's" in unchecked
    assert ast.dump(ast.parse(unchecked)) == ast.dump(ast.parse(checked))
    assert unchecked.partition("# Not checked")[0] == checked.partition("# Checked")[0]
    with gdebug.load(tmp_path / "a.gdebug", model) as live:
        assert live.recompute["Gelu+"].chosen == 1
        assert live.compare().ok
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(gdebug.ModelError, match="hash"):
        gdebug.load(tmp_path / "a.gdebug", model)


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda n, d: d.replace(b'"version":2,', b'"version":3,'),
            "format version 3, from a newer",
        ),
        (
            lambda n, d: None if n == "graphs/exported.json" else d,
            "damaged.*exported.json is missing",
        ),
        (lambda n, d: None if n == "manifest.json" else d, "not a saved session"),
        (lambda n, d: d[:-9] if n == "session.json" else d, "damaged.*session.json"),
        (lambda n, d: d.replace(b'"op":"Relu"', b'"op":7'), "damaged"),
        (lambda n, d: d[:5] if n.startswith("inputs") else d, "damaged.*inputs"),
    ],
)
def test_a_newer_or_altered_file_gets_a_clear_error(saved, tmp_path, change, message):
    with pytest.raises(gdebug.ModelError, match=message):
        gdebug.load(rewritten(saved[0], tmp_path / "a.gdebug", change))


@pytest.mark.slow
def test_any_damage_is_an_error_or_harmless(saved, tmp_path):
    whole, rng, refused = saved[0].read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = rng.choice([rng.randrange(len(whole)), len(whole) - rng.randrange(1, 900)])
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        (tmp_path / "a.gdebug").write_bytes(rng.choice([whole[:at], flipped]))
        try:
            assert gdebug.load(tmp_path / "a.gdebug").diff().to_dict() == saved[1]["diff"]
        except gdebug.ModelError:
            refused += 1
    assert refused > 75


@pytest.mark.slow
def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.gdebug").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(gdebug.StorageError, match="No space left"):
        gdebug.load(saved[0]).save(tmp_path / "a.gdebug")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_version_1_files_open():
    """These files are never written again. Every release must read them as they are."""
    session = gdebug.load(HERE / "v1-blame.gdebug")
    assert [len(graph.nodes) for graph in (session.exported, session.optimized)] == [6, 5]
    assert (session.blame().passes, session.blame().symptom) == (["add_0_rule"], "nonfinite")
    assert session.compare().first_bad == session.blame().value == "gate.div"
    assert session.passes["add_0_rule"].fired
    assert not session.passes["MatMulAddFusion"].enabled
    assert list(map(str, session.breakpoints)) == ["first NaN or Inf"]
    assert session.memory().measured().peak_bytes == session.memory().peak_bytes
    assert len(session.profile().nodes) == 5
    with gdebug.load(HERE / "v1-blame.gdebug", faulty_fusion()) as live:
        assert live.run().resume().node.name == session.selection.name
    step = gdebug.load(HERE / "v1-training.gdebug")
    assert step.recompute.config == "Gelu+:1:-1"
    assert step.recompute["Gelu+"].formula == "batch × 64"
    assert step.optimized.node("gelu_recompute").phase == "recompute"


@pytest.mark.parametrize("other", [("d", "a, b"), ("y", "b, a")], ids=["output", "inputs"])
def test_a_model_with_the_same_nodes_and_other_ends_is_refused(debug, tmp_path, other):
    text = "g (float[3] a, float[3] b) => (float[3] %s) { d = Sub(%s) y = Softmax(d) }"
    good, bad = (parse(text % ends) for ends in (("y", "a, b"), other))
    debug(good, against=good).save(tmp_path / "a.gdebug")
    gdebug.load(tmp_path / "a.gdebug", good, against=good).close()
    for first, second in ((good, bad), (bad, good)):
        with pytest.raises(gdebug.ModelError, match="not the model that was saved"):
            gdebug.load(tmp_path / "a.gdebug", first, against=second)


def test_a_saved_finding_is_not_reduced_and_its_report_takes_no_settings(debug, tmp_path, capsys):
    session = debug(faulty_fusion())
    session.passes.enable("onnxscript")
    session.blame()
    session.save(path := tmp_path / "a.gdebug")
    with pytest.raises(gdebug.UsageError, match="with its model"):
        gdebug.load(path).blame().save_repro(tmp_path / "repro")
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(path), "-o", str(tmp_path / "a.html"), "--precision", "int8"])
    assert "--precision cannot apply" in capsys.readouterr().err
