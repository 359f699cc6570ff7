"""The page's fields that name the notebook's variables."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import gdebug
from tests.ui.test_presenter import Page

_OPEN = """import gdebug, numpy as np, torch
from tests.models import normal, parse, transposed_matvec
good, bad = ({"a": a, "v": normal(5)} for a in (np.eye(5, dtype="f"), normal(5, 5)))
data = [good, bad, good]
s = gdebug.debug(transposed_matvec(), good)
"""
_FIELDS = {"samples": "", "sweep": "", "steps": "", "metric": "", "limit": ""}


def test_variables_are_offered_by_their_type_and_none_of_them_is_run(run):
    names = run(f"{_OPEN}s.widget;")
    run("""
class Guarded(torch.utils.data.Dataset):
    def __getattr__(self, name): raise AssertionError(name)
    def __getitem__(self, at): raise AssertionError(at)
guarded, words, empty, _private = Guarded(), ["a", "b"], [], [good]
loader = torch.utils.data.DataLoader(data)
def gap(expected, actual, scale=1): ...
def cosine(a, b): ...
total = lambda outputs: outputs.sum()
""")
    with names["s"] as s:
        assert json.loads(s.widget.variables) == {
            "samples": ["loader", "guarded", "data"],
            "metrics": ["gap"],
            "losses": ["total"],
        }
        s.to_html("page.html")
    with open("page.html", encoding="utf-8") as page:
        assert '"guarded"' not in page.read()


def test_a_field_is_looked_up_and_never_evaluated(run):
    with run(f"{_OPEN}nothing = None\ndef half(expected, actual): return 0.5")["s"] as s:
        page = Page(s)

        def check(**typed):
            return page.ask("check", **_FIELDS | typed).get("error")

        assert check(samples=" data ") is None
        assert [row["ok"] for row in page["check"]["optimized"]["rows"]] == [True, False, True]
        assert check(samples="data", metric="half") is None
        assert {row["error"] for row in page["check"]["optimized"]["rows"]} == {0.5}
        assert "Did you mean data" in check(samples="dta")
        assert "is None" in check(samples="nothing")
        assert "no function" in check(metric="data")
        assert check(samples="data.pop()")
        assert len(run("")["data"]) == 3


def test_compare_takes_a_metric_as_its_cell_now_has_it(run):
    with run(f"{_OPEN}def gap(expected, actual): return 0.0")["s"] as s:
        page = Page(s)
        page.ask("check", **_FIELDS | {"metric": "gap", "limit": "0.1"})
        run("def gap(expected, actual): return 0.5")
        page.ask("analyze", name="compare")
        assert page["compare"]["optimized"]["ok"] is False


@pytest.mark.slow
def test_calibration_takes_a_variable(run):
    names = run("""import gdebug
from tests.models import normal, parse
model = parse("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
data = [normal(2, 8, seed=at) for at in range(3)]
s = gdebug.debug(model, data[0])""")
    with names["s"] as s:
        page = Page(s)
        page.ask("configure", settings={"precision": "int8-static"})
        assert "error" not in page.ask("configure", settings={"calibration": "data"})
        assert str(s.settings["calibration"]) == "3 samples"


@pytest.mark.slow
def test_a_loss_can_be_given_until_a_step_is_recorded(run, debug):
    run("def squares(y): return (y * y).sum()\ndef no_scalar(y): return y")
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    s = debug(model, x, target="torch")
    page = Page(s)
    assert "needs a loss" in page.ask("train")["error"]
    assert "must be a scalar" in page.ask("train", loss="no_scalar")["error"]
    assert "needs a loss" in page.ask("train")["error"]
    assert page["state"]["canChooseLoss"]
    assert "error" not in page.ask("train", loss="squares")
    (expected,) = torch.autograd.grad((model(x) ** 2).sum(), model.weight)
    np.testing.assert_allclose(s.run().resume().gradients["weight"], expected, rtol=1e-5)
    s.configure(train=False)
    assert not page["state"]["canChooseLoss"]
    with pytest.raises(gdebug.UsageError, match="loss is fixed"):
        s.configure(train=True, loss=torch.sum)


@pytest.mark.slow
def test_a_stand_in_for_the_loss_is_said_on_the_page_and_in_a_file(debug, tmp_path):
    s = debug(nn.Linear(4, 3), torch.ones(2, 4), target="torch")
    page = Page(s)
    page.ask("train", stand_in=True)
    np.testing.assert_allclose(s.run().resume().gradients["bias"], np.full(3, 1 / 3), rtol=1e-6)
    s.save(tmp_path / "step.gdebug")
    with gdebug.load(tmp_path / "step.gdebug") as loaded:
        for shown in page, Page(loaded):
            assert ["stand-in" in notice for notice in shown["state"]["notices"]] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "axes"),
    [
        (nn.Embedding(9, 4), torch.ones(2, 5, dtype=torch.long), {"batch": 2, "seq": 5}),
        (nn.Conv2d(3, 2, 1), torch.ones(2, 3, 8, 6), {"batch": 2, "height": 8, "width": 6}),
    ],
    ids=["tokens", "images"],
)
def test_each_offered_axis_opens_at_its_size_and_can_be_resized(debug, model, x, axes):
    s = debug(model, x, target="torch")
    page = Page(s)
    assert page["state"]["fixedAxes"] == axes
    for name, size in axes.items():
        page.ask("configure", settings={"dims": {name: size}})
    assert (page["state"]["dims"], page["state"]["fixedAxes"]) == (axes, {})
    page.ask("configure", settings={"dims": {list(axes)[-1]: 7}})
    given = [value for value in s.exported.values.values() if value.kind == "input"]
    assert [value.sizes for value in given] == [(*x.shape[:-1], 7)]
