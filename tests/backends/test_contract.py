"""What every backend must do."""

import json

import msgspec
import numpy as np
import pytest
import torch

import gdebug
from gdebug.backend.capabilities import Pipeline, Unavailable
from gdebug.backends import registry
from gdebug.session import engine_of
from gdebug.ui.presenter import Presenter
from gdebug.ui.protocol.messages import DOCUMENT_TYPES
from tests.models import normal, parse

WEIGHT = normal(4, 4, seed=9)
X, OTHER = normal(2, 4), normal(2, 4, seed=1)


def onnx_model():
    text = """g (float[2,4] x) => (float loss) {
        a = Identity(x) b = MatMul(a, w) c = Tanh(b) loss = ReduceSum<keepdims=0>(c) }"""
    return parse(text, opset=17, w=WEIGHT)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(WEIGHT))

    def forward(self, x):
        return (x @ self.w).tanh().sum()


def loss(x):
    return np.tanh(x @ WEIGHT).sum()


CASES = {
    "onnx": (onnx_model, {}, loss),
    "against": (onnx_model, {"against": onnx_model()}, loss),
    "onnx-training": (onnx_model, {"train": True}, loss),
    "torch": (Net, {"target": "torch"}, loss),
    "torch-training": (Net, {"train": True}, loss),
    "compile": (Net, {"target": "compile"}, loss),
    "compile-training": (Net, {"target": "compile", "train": True}, loss),
    "fake": (lambda: ("sin", "negative", "negative", "exp"), {}, lambda x: np.exp(np.sin(x))),
}
_NAMES = [
    pytest.param(n, marks=[pytest.mark.slow] * (n.startswith(("onnx-", "compile")))) for n in CASES
]


@pytest.fixture(scope="module", params=_NAMES)
def live(request):
    model, options, oracle = CASES[request.param]
    if request.param == "onnx-training":
        request.getfixturevalue("training_runtime")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.BACKENDS, ("fake", False), "tests.fake")
        with gdebug.debug(model(), X, **options) as session:
            yield session, oracle


@pytest.fixture(params=["live", "saved"])
def session(request, live, tmp_path):
    if request.param == "live":
        return live[0]
    live[0].save(tmp_path / "a.gdebug")
    return gdebug.load(tmp_path / "a.gdebug")


def test_every_registered_backend_is_a_case():
    opened = {
        (o.get("target", "torch" if m is Net else "onnx"), "train" in o)
        for m, o, _ in CASES.values()
    }
    assert opened >= registry.BACKENDS.keys() - {("fake", False)}


def test_resolving_twice_changes_nothing_and_the_export_is_cached(session):
    now = engine_of(session).snapshot()
    assert now.backend.resolve(now.config) == now.config
    assert now.backend.export(now.config).graph is session.exported
    assert now.exported.digest() == now.exported.digest() != ""


def test_each_graph_is_whole_and_leads_back_to_the_export(session):
    names, graphs = list(session.graphs), session.graphs.values()
    stages = engine_of(session).snapshot().subject.stages
    between = [stage.name for stage in stages if stage.is_on(session.passes.disabled)]
    if session.settings["target"] == "compile":  # its last three stages make one graph together
        between = ["aten", "post_grad", between[-1]]
    assert names == ["exported", *between, "optimized"]
    assert all(info.stage == stage.name for stage in stages for info in stage.passes)
    for graph in graphs:
        known = graph.values.keys() - graph.producers.keys()
        for node in graph.nodes:
            assert known >= set(node.reads) and set(node.origins) <= session.exported.by_name.keys()
            known |= set(node.writes)
    diff = session.diff()
    assert {*diff.kept, *diff.changed, *diff.added} == session.optimized.by_name.keys()


def test_equal_fingerprints_mean_equal_graphs(live):
    now = engine_of(live[0]).snapshot()
    all_off = now.under(frozenset(info.name for info in now.passes))
    on, off = now.optimize().result, all_off.optimize().result
    is_same = [node.op for node in on.graph.nodes] == [node.op for node in off.graph.nodes]
    assert is_same or on.fingerprint is None or on.fingerprint != off.fingerprint


def test_a_capability_works_or_says_why_not(session, tmp_path):
    calls = {
        "step": lambda: session.run().resume(),
        "run": session.compare,
        "profile": lambda: session.profile(warmup=0, repeats=1),
        "arena": lambda: session.memory().check(),
        "save_model": lambda: session.save_model(tmp_path / "model"),
        "recompute": lambda: session.recompute.peak_bytes,
    }
    can = engine_of(session).snapshot().can
    for name, call in calls.items():
        is_stored = not session.live and name in ("run", "profile")
        if isinstance(lack := getattr(can, name), Unavailable) and not is_stored:
            with pytest.raises(lack.error) as caught:
                call()
            assert lack.reason in str(caught.value)
        elif not is_stored:
            call()


def test_one_runner_and_the_stepper_take_any_input(live):
    session, oracle = live
    engine = engine_of(session)
    first, graph, (output,) = engine.snapshot(), session.exported, session.exported.outputs[:1]
    with first.can.run(Pipeline(first.config)) as run:
        session.configure(inputs=OTHER)
        for snapshot, x in ((first, X), (engine.snapshot(), OTHER)):
            np.testing.assert_allclose(run(snapshot.exported.inputs)[output], oracle(x), 1e-5)
    assert session.exported is graph
    np.testing.assert_allclose(session.run("exported").resume().value(output), oracle(OTHER), 1e-5)
    assert session.compare().ok and session.blame().symptom == "none"
    engine.results.clear()
    session.configure(inputs=X)


def test_its_documents_have_the_declared_types_and_nothing_else(session):
    page = Presenter(engine_of(session))
    page.start()
    session.memory()
    page.jobs.wait()
    page.stop()
    assert json.loads(page.texts["status"]) == {"busy": False}
    for name, text in page.texts.items():
        assert msgspec.json.decode(text, type=DOCUMENT_TYPES[name]) == json.loads(text), name
