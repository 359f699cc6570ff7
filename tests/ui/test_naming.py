"""The code that the page offers, pasted into the notebook that it came from."""

import json

import onnx
import pytest

from gdebug.session import engine_of
from tests.models import transposed_matvec
from tests.ui.test_presenter import Page

TRAINING = """import gdebug, torch
from torch import nn
build = lambda: nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(8, 8), nn.GELU())))
opened = lambda m: gdebug.debug(m, torch.ones(4, 8), train=True, loss=torch.sum)
model = session = "something else"
"""


def offered(session, document):
    session.widget._presenter.jobs.wait()
    return json.loads(getattr(session.widget, document))


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "net = build(); held = [net]; s = opened(net); s.widget",
        "handle = build(); held = [handle]; s = opened(handle); s.widget",
        "held = [build()]; s = opened(held[0]); s.widget",
        "net = build(); held = [net]; s = opened(net); s.widget; net = build()",
    ],
    ids=["named", "named as the code's own", "unnamed", "name taken by another"],
)
def test_the_code_for_a_plan_goes_to_the_model_that_is_shown(run, cell):
    names = run(f"{TRAINING}{cell};")
    with names["s"] as s:
        s.recompute.enable("Gelu+")
        [model], before = names["held"], dict(names)
        (code,) = offered(s, "recompute")["code"].values()
        run(code)
        assert any("_recompute" in vars(module) for module in model.modules())
        model(names["torch"].ones(4, 8)).sum().backward()
        assert all(names[name] is before[name] for name in before if before[name] is model)
    assert not [name for name in names if name.startswith("gdebug_")]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["'it is.onnx'", "onnx.load('it is.onnx')"])
def test_the_workaround_opens_the_model_and_spares_the_session(run, given):
    onnx.save(transposed_matvec(), "it is.onnx")
    names = run(f"import gdebug, onnx\nsession = gdebug.debug({given}); session.widget;")
    with names["session"] as s:
        s.blame()
        run(offered(s, "blame")["optimized"]["workaround"])
        assert names["session"] is s
        assert [given.name for given in names["session_"].get_inputs()] == ["a", "v"]


@pytest.mark.slow
def test_the_code_for_a_precision_writes_the_export_that_it_needs(run):
    onnx.save(transposed_matvec(), "m.onnx")
    names = run("import gdebug, onnx\ns = gdebug.debug(onnx.load('m.onnx'), precision='fp16');")
    with names["s"] as s:
        page = Page(s)
        page.presenter.rename(s.widget._presenter.names)
        run(page.ask("code")["result"])
    assert "Cast" in {node.op_type for node in onnx.load("model.fp16.onnx").graph.node}


@pytest.mark.slow
def test_the_code_of_a_lowered_setting_writes_the_file_that_it_opens(run):
    onnx.save(transposed_matvec(), "m.onnx")
    names = run("import gdebug\ns = gdebug.debug('m.onnx', precision='fp16'); s.widget;")
    with names["s"] as s:
        now = engine_of(s).snapshot()
        run(s.widget._presenter.names.in_code(now.can.deployment(now.config)))
    assert [given.name for given in names["session"].get_inputs()] == ["a", "v"]
    assert "Cast" in {node.op_type for node in onnx.load("gdebug-lowered.onnx").graph.node}
