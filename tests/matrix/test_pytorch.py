"""The core of each way in for a PyTorch model, against eager PyTorch."""

import copy
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gdebug
from gdebug.examples.training import small_language_model
from gdebug.examples.transformer import small_transformer
from tests.training.oracles import assert_same, autograd, gradients_of

pytestmark = pytest.mark.slow


def convolutions():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    return model.eval(), torch.randn(2, 3, 8, 8)


@pytest.mark.parametrize("target", ["onnx", "torch"])
@pytest.mark.parametrize(
    "example", [lambda: small_transformer(1), convolutions], ids=["text", "cnn"]
)
def test_inference_steps_to_eagers_output(debug, target, example):
    model, x = example()
    session = debug(model, x, target=target)
    (found,) = session.run().resume().outputs.values()
    np.testing.assert_allclose(found, model(x).detach(), 1e-4, 1e-5)
    comparison = session.compare()
    assert comparison.ok
    assert comparison.export.ok
    assert len(session.optimized.nodes) < len(session.exported.nodes) or example is convolutions
    assert all(node.scope for node in session.exported.nodes)
    assert any(node.source for node in session.exported.nodes) or example is convolutions
    assert session.profile(repeats=1).seconds > 0


def test_mixed_precision_and_measured_memory(debug):
    session = debug(*small_transformer(1), target="torch")
    memory = session.memory()
    assert memory.measured().peak_bytes == pytest.approx(memory.peak_bytes, rel=0.1)
    session.configure(precision="bf16")
    assert "bfloat16" in {value.dtype for value in session.optimized.values.values()}
    assert session.compare().ok


def test_a_plan_lowers_the_peak_and_trains_to_autograds_gradients(debug):
    model, inputs = small_language_model(2)
    session, expected = debug(model, inputs, train=True), autograd(model, inputs)
    budget = int(0.8 * session.memory().peak_bytes)
    planned = session.recompute.fit(budget).apply()
    assert session.memory().measured().peak_bytes <= 1.05 * budget
    torch.manual_seed(1)
    assert_same(session.run().resume().gradients, expected)
    torch.manual_seed(1)
    planned.train()(*inputs).backward()
    assert_same(gradients_of(model), expected)


class Grouped(nn.Linear):
    def forward(self, x):
        query = super().forward(x)
        return functional.scaled_dot_product_attention(
            query, query[:, :2], query[:, 2:], enable_gqa=True
        ).sum()


def test_attention_with_grouped_heads_is_counted_as_its_products(debug):
    graph = debug(Grouped(8, 8), torch.randn(3, 4, 5, 8), train=True).exported
    product, fused = 2 * 3 * 4 * 5 * 5 * 8, [n.flops for n in graph.nodes if "attention" in n.op]
    assert fused == ([2 * product, 5 * product] if torch.__version__ >= "2.9" else [])


class Counting(nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked += 1
        return x.sin() if x.sum() > 0 else x


def test_a_failed_export_leaves_buffers_assignable(debug):
    model = Counting(2)
    with suppress(gdebug.ModelError):  # PyTorch 2.8's exporter falls back to a trace
        debug(model, torch.ones(2))
    with pytest.warns(UserWarning, match="trace of one run"):
        debug(model, torch.ones(2), target="torch")
    model(torch.ones(2))
    assert model.num_batches_tracked == 1


@pytest.mark.skipif(torch.__version__.startswith("2.13."), reason="tests/compile has this release")
def test_the_compile_target_names_the_release_that_it_needs(debug):
    with pytest.raises(gdebug.SetupError, match=r"tested with PyTorch 2\.13 only"):
        debug(nn.ReLU(), torch.ones(2), target="compile")


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(8, 8), reentrant
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 8))

    def forward(self, x):
        h = self.first(x)
        if self.reentrant is None:
            return self.block(h).sum()
        return checkpoint(self.block, h, use_reentrant=self.reentrant).sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_gives_the_plain_models_step(debug, reentrant):
    model, x = Checkpointed(reentrant), torch.randn(4, 8)
    with pytest.warns(UserWarning, match="checkpoint calls are left out"):
        session = debug(model, x, train=True)
    plain = debug(Checkpointed(None), x, train=True)
    assert [node.op for node in session.exported.nodes] == [n.op for n in plain.exported.nodes]
    expected = autograd(model, (x,))
    torch.manual_seed(1)
    assert_same(session.run().resume().gradients, expected)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no torch.fx.traceback.annotate")
def test_an_installed_plan_holds_under_torch_compile(debug):
    model, inputs = small_language_model(1, dropout=0.0)
    expected, plain = autograd(model, inputs), copy.deepcopy(model)
    debug(model, inputs, train=True).recompute.configure(level=1).install()

    def kept_bytes(module):
        sizes = []
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        compiled(*inputs)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            compiled(*inputs).backward()
        return sum(sizes)

    assert kept_bytes(model) < 0.8 * kept_bytes(plain)
    assert_same(gradients_of(model), expected)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no torch.fx.traceback.annotate")
def test_a_graph_break_under_a_plan_is_told_of(debug):
    model, inputs = small_language_model(2, dropout=0.0)
    expected = autograd(model, inputs)
    debug(model, inputs, train=True).recompute.configure(level=1).install()
    for layer in model.layer:
        layer.attention.register_forward_hook(torch.compiler.disable(lambda *_: None))
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="graph break"):
        torch.compile(model, backend="eager")(*inputs).backward()
    assert_same(gradients_of(model), expected)
