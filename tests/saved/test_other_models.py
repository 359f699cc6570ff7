"""A saved verdict never comes back beside a model or weights that it was not found on."""

import numpy as np
import pytest
import torch
from torch import nn

import gdebug
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from tests.models import chain, normal, parse


class Scaled(nn.Linear):
    def __init__(self, factor=2.0, dim=1, last=1.0):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.factor, self.dim, self.last = factor, dim, last

    def forward(self, x):
        x = x * torch.tensor([1, 1, 1, self.last])
        return (super().forward(x) * self.factor).softmax(self.dim).square().mean()


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.slow
def test_a_model_with_other_constants_is_refused(debug, tmp_path, train):
    debug(Scaled(), torch.ones(3, 4), target="torch", train=train).save(path := tmp_path / "a")
    gdebug.load(path, Scaled()).close()
    gdebug.load(path, Scaled(), inputs=torch.ones(5, 4)).close()
    for other in (Scaled(factor=1e6), Scaled(dim=0), Scaled(last=0.0)):
        with pytest.raises(gdebug.ModelError, match="not the model that was saved"):
            gdebug.load(path, other)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.slow
def test_a_verdict_on_earlier_weights_is_left_out(debug, tmp_path, train):
    session = debug(model := Scaled(), torch.randn(3, 4), target="torch", train=train)
    assert session.compare().ok
    session.save(path := tmp_path / "a")
    assert gdebug.load(path).compare().ok
    model.weight.data.fill_(torch.nan)
    for write in (session.to_html, session.save):
        with pytest.warns(UserWarning, match=r"compare\(\) .* weights"):
            write(path)
    with pytest.raises(gdebug.GdebugError, match="no such result"):
        gdebug.load(path).compare()


@pytest.mark.filterwarnings("ignore:.*no calibration samples")
@pytest.mark.slow
def test_ranges_from_an_earlier_input_are_not_made_anew_from_the_saved_one(debug, tmp_path):
    model = parse("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=normal(32, 32))
    session = debug(model, normal(4, 32), precision="int8-static")
    session.save(path := tmp_path / "a")
    with gdebug.load(path, model) as live:
        assert live.compare().error == session.compare().error
    session.configure(inputs=normal(4, 32) * np.float32(50))
    assert not session.compare().ok
    with pytest.warns(UserWarning, match="left out"):
        session.save(path)
    with gdebug.load(path, model) as live, pytest.raises(gdebug.GdebugError, match="an earlier"):
        live.save_model(tmp_path / "low.onnx", graph="precision")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The saved session had passes")
def test_a_verdict_of_one_runtime_is_not_saved_as_anothers(debug, old_runtime, tmp_path):
    session = debug(chain(2))
    session.compare(), session.save(path := tmp_path / "s.gdebug")
    with pytest.warns(UserWarning, match=r"this is 1\.19\.2, so its compare\(\) is left out"):
        live = gdebug.load(path, chain(2), runtime=old_runtime)
    with live:
        live.save(tmp_path / "again.gdebug")
    assert gdebug.load(path).compare().ok
    with pytest.raises(gdebug.GdebugError, match="model"):
        gdebug.load(tmp_path / "again.gdebug").compare()


@pytest.mark.slow
def test_a_refusal_names_the_torch_that_exported_the_saved_model(debug, tmp_path, monkeypatch):
    debug(torch.nn.Linear(2, 2), torch.ones(1, 2)).save(path := tmp_path / "s.gdebug")
    saved, versions = str(torch.__version__), OnnxRuntime.versions
    monkeypatch.setattr(OnnxRuntime, "versions", lambda *a: versions(*a) | {"torch": "9.0"})
    with pytest.raises(gdebug.ModelError, match="hash") as refusal:
        gdebug.load(path, torch.nn.Linear(2, 2))
    assert f"from torch {saved}, and this is 9.0" in str(refusal.value)
