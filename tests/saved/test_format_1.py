"""Files that the first release wrote, against what that release said of them."""

import gzip
import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from torch import nn

import gdebug
from tests.saved.v1 import models
from tests.saved.v1.answers import SIDES, answers, choices

pytestmark = pytest.mark.filterwarnings("ignore:A CPU session", "ignore:The runtime runs")
FOLDER = Path(__file__).with_name("v1")
NAMES = ["onnx", "resaved", "resized", "module", "pair", "aten", "aten_training", "onnx_training"]
FILES = [*NAMES, "aten_dropout"]
LIVE_MARKS = dict.fromkeys(("module", "aten_training", "onnx_training"), pytest.mark.slow)
PROSE = {("compare", "headline"), ("compare", "export", "text")}
PROSE |= {("blame", "headline"), ("blame", "detail")}


def differences(old, new, path=()):
    """Where `new` no longer gives what `old` did. It may have more keys, and other prose."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], (*path, key))
            else:
                yield f"{(*path, key)} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, at))
    elif old != new and not (path in PROSE and new):
        yield f"{path} was {old!r:.200} and is {new!r:.200}"


def released(name):
    said = json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
    if name == "pair":  # it reported "all" for a second model that it did not optimize
        said["choices"]["settings"]["level"] = "disable"
    return said


def changes(name, path):
    said = released(name)
    with gdebug.load(path) as session:
        assert not session.live
        return list(differences(said, answers(session, said["switched"])))


def test_only_new_keys_and_new_prose_pass():
    old = {"compare": {"ok": False, "headline": "a", "rows": [{"absolute": 1.0}]}}
    same = old["compare"]
    assert not list(differences(old, {"compare": same | {"headline": "b", "more": 1}}))
    for change in ({"ok": True}, {"headline": ""}, {"rows": []}, {"rows": [{"absolute": 2.0}]}):
        assert list(differences(old, {"compare": same | change}))
    assert list(differences(old, {"compare": {"ok": False, "headline": "a"}}))


@pytest.mark.parametrize("name", FILES)
def test_it_opens_whole(name):
    assert changes(name, FOLDER / f"{name}.gdebug") == []


@pytest.mark.parametrize("name", FILES)
def test_it_saves_again_and_loses_nothing(name, tmp_path):
    with gdebug.load(FOLDER / f"{name}.gdebug") as session:
        session.save(tmp_path / "again.gdebug")
    assert changes(name, tmp_path / "again.gdebug") == []


@pytest.mark.parametrize("name", FILES)
def test_it_becomes_a_page(name, tmp_path):
    with gdebug.load(FOLDER / f"{name}.gdebug") as session:
        session.to_html(tmp_path / "a.html")
        names = [node.name for side in SIDES for node in getattr(session, side).nodes]
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert [name for name in names if json.dumps(name) not in page] == []


@pytest.mark.parametrize("name", [pytest.param(n, marks=LIVE_MARKS.get(n, ())) for n in NAMES])
def test_it_goes_live_with_its_model(name, request, tmp_path):
    if name == "onnx_training":
        request.getfixturevalue("training_runtime")
    said, (model, options) = released(name), models.arguments(name)
    expected = nullcontext()
    if name == "aten_training":  # its graphs have a marker node that a recording no longer has
        expected = pytest.warns(UserWarning, match=r"this is left out: memory\(\)\. ")
        for ops in said["choices"]["ops"].values():
            ops.remove("output_gradient float32")
    with expected:
        session = gdebug.load(FOLDER / f"{name}.gdebug", model, **options)
    with session:
        assert session.live
        assert list(differences(said["choices"], choices(session))) == []
        session.save(tmp_path / "live.gdebug")
        run = session.run()
        assert list(map(str, run.breakpoints)) == said["choices"]["breakpoints"]
        assert run.value("x")[:4].tolist() == models.numbers(9, 4, 8).tolist()
        comparison, blame = session.compare(), session.blame()
        assert (comparison.ok, comparison.first_bad, blame.symptom, blame.passes) == (
            *(said["compare"][key] for key in ("ok", "first_bad")),
            *(said["blame"][key] for key in ("symptom", "passes")),
        )
    with gdebug.load(tmp_path / "live.gdebug") as session:
        # Timings cannot be made again, so these are the ones that came from the first file.
        profiles = {side: {"profile": session.profile(side).to_dict()} for side in SIDES}
        assert "One run" in str(session.profile("exported"))
    kept = {side: {"profile": said[side]["profile"]} for side in SIDES}
    assert list(differences(kept, json.loads(json.dumps(profiles)))) == []


@pytest.mark.parametrize("name", ["onnx", "pair", "aten", "aten_training", "aten_dropout"])
def test_a_model_with_other_weights_is_refused(name):
    model, options = models.arguments(name, change=0.125)
    with pytest.raises(gdebug.ModelError, match="hash"):
        gdebug.load(FOLDER / f"{name}.gdebug", model, **options)


def test_a_plan_and_a_selection_follow_a_dropout_that_is_now_four_nodes():
    saved = released("aten_dropout")["choices"]
    assert {"native_dropout_out0", "native_dropout_out1"} <= set(saved["plan"])
    with gdebug.load(FOLDER / "aten_dropout.gdebug", models.dropping(), loss=models.loss) as live:
        repeated = [node.op for node in live.optimized.nodes if node.phase == "recompute"]
        assert {"bernoulli", "div", "mul"} <= set(repeated)
        assert (live.selection.op, live.selection.scope) == ("mul", ("2",))
        assert live.compare().ok


def test_the_saved_weights_in_other_code_are_said():
    model = models.dropping(activation=nn.Tanh)
    with pytest.warns(UserWarning, match="forward pass differs .* in gelu, tanh|left out") as said:
        gdebug.load(FOLDER / "aten_dropout.gdebug", model, loss=models.loss).close()
    assert "gelu, tanh" in str(said[0].message)
