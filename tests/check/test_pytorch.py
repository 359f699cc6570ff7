from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import gdebug
from gdebug.backends.onnx.model import torch_export
from tests.check.models import Echo, LongOnesDiffer, TinyDecoder, decoder_inputs, exported_decoder
from tests.check.test_samples import verdicts

pytestmark = pytest.mark.slow


@pytest.fixture
def exports(monkeypatch):
    calls, export = [], torch_export._export
    monkeypatch.setattr(torch_export, "_export", lambda *given: calls.append(1) or export(*given))
    return calls


def test_many_lengths_share_one_more_export(debug, exports):
    session = debug(torch.nn.Linear(4, 3), torch.ones(2, 5, 4))
    graph, name = session.exported, session.exported.outputs[0]
    samples = (torch.ones(2, length, 4) for length in range(2, 40))
    report = session.check(samples, metric=lambda a, b: abs(a[name] - b[name]).max(), limit=1e-5)
    assert report.ok and len(exports) == 2 and "eager PyTorch" in report.headline
    assert [row.name for row in report.rows if not row.notes] == ["sample 3"]
    assert "another export" in report.rows[0].notes[0]
    assert session.exported is graph


def test_many_lengths_share_an_export_on_the_torch_target_too(debug, monkeypatch):
    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: calls.append(1) or export(*a, **k))
    session = debug(LongOnesDiffer(), torch.ones(2, 2), target="torch")
    report = session.check(torch.ones(2, length) for length in range(2, 40))
    assert report.ok and not report.skipped and len(calls) == 6  # four, and one for each branch


def test_a_fault_of_another_export_is_found_again_by_compare(debug):
    def wrong_when_open(x):
        return x * (2 if isinstance(x.shape[1], int) else 3)

    session = debug(wrong_when_open, torch.ones(2, 4))
    report = session.check([torch.ones(2, 4), torch.ones(2, 9)])
    assert verdicts(report) == [True, False]
    session.configure(inputs=report.worst.inputs)
    assert not session.compare().ok


def test_a_size_outside_the_constraints_is_said_to_be(debug):
    session = debug(LongOnesDiffer(), torch.ones(2, 8), dims={"seq": 8})
    report = session.check(dims={"seq": [1, 16, 32]})
    assert verdicts(report) == [True, True, False] and report.worst.error == pytest.approx(0.5)
    assert "seq = 32 is outside the export's constraints, which need seq <= 16" in str(report)
    session.configure(dims={"seq": 32})
    assert not session.compare().ok and "constraints" in str(session.compare())
    assert verdicts(session.check([torch.ones(3, 4), torch.ones(3, 20)])) == [True, False]


@pytest.mark.parametrize("route", ["program", "onnx program", "program on torch"])
def test_a_program_is_its_own_reference_within_its_constraints(debug, route):
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    model = torch.export.export(LongOnesDiffer(), (torch.ones(2, 8),), dynamic_shapes=shapes)
    model = torch.onnx.export(model, verbose=False) if route == "onnx program" else model
    session = debug(model, target="torch" if route == "program on torch" else "onnx")
    assert session.compare().export.ok
    report = session.check([torch.ones(2, 5), torch.ones(2, 32)])
    assert verdicts(report) == [True, False] and "eager PyTorch" in report.headline
    assert any("outside the export's constraints" in sentence for sentence in report.skipped)
    assert verdicts(session.check(dims={"seq": [3, 17]})) == [True, False]


def test_an_onnx_program_that_was_tampered_with_differs(debug):
    program = torch.onnx.export(LongOnesDiffer().eval(), (torch.ones(2, 8),), verbose=False)
    next(node for node in program.model.graph if node.op_type == "Sin").op_type = "Cos"
    session = debug(program)
    assert not session.compare().ok and not session.check().ok


@pytest.mark.parametrize(("target", "second"), [("onnx", False), ("torch", True)])
def test_buffers_are_carried_along_and_the_model_is_left_alone(debug, target, second):
    model = Echo()
    version, state = model.last._version, torch.get_rng_state()
    report = debug(model, torch.ones(4), target=target).check(steps=2)
    assert verdicts(report) == [True, second] and bool(report.skipped) != second
    assert not model.last.any() and model.last._version == version and model.training
    assert torch.equal(state, torch.get_rng_state())


def test_a_weight_that_a_call_writes_is_put_back(debug):
    model = torch.nn.Embedding(5, 4, max_norm=0.1)
    before = model.weight.detach().clone()
    report = debug(model, torch.tensor([1]), target="torch").check([torch.tensor([2])], steps=2)
    assert report.ok and not report.skipped and torch.equal(model.weight, before)


@pytest.mark.parametrize("kind", ["buffer", "input", "functional program"])
def test_a_pass_that_drops_a_write_is_caught_in_one_call(debug, kind):
    def drop_writes(module):
        for node in module.graph.find_nodes(
            op="call_function", target=torch.ops.aten.copy_.default
        ):
            module.graph.erase_node(node)
        return True

    def overwrite(x):
        y = x * 2
        x.copy_(y)
        return y

    model, x = overwrite if kind == "input" else Echo(), torch.ones(4)
    if kind == "functional program":
        model = torch.export.export(model, (x,)).run_decompositions()
    session = debug(model, x, target="torch")
    assert session.check().ok and not session.check().skipped
    session.passes.register(drop_writes)
    assert not session.check().ok and session.blame().passes == ["drop_writes"]
    assert (x == 1).all()


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_a_loader_and_files_fit_a_module(debug, target, tmp_path):
    model, data = torch.nn.Linear(4, 3), torch.linspace(0, 1, 20).reshape(5, 4)
    session = debug(model, data[:2], target=target)
    report = session.check(DataLoader(TensorDataset(data, torch.zeros(5)), batch_size=2))
    assert report.ok and [bool(row.notes) for row in report.rows] == [False, False, True]
    np.savez(tmp_path / "named.npz", input=data[:2].numpy())
    np.savez(tmp_path / "unnamed.npz", data[:2].numpy().astype(">f8"))
    np.save(tmp_path / "wrong.npy", np.ones((2, 5), np.float32))
    report = session.check(tmp_path)
    assert [(row.ok, row.notes) for row in report.rows] == [(True, ()), (True, ()), (False, ())]
    assert "fails on these inputs in PyTorch" in report.worst.cause
    session.configure(inputs=report.rows[1].inputs)
    assert session.compare().ok


def test_a_tokenizer_may_give_lists(debug):
    from transformers import BatchEncoding

    def model(input_ids, attention_mask):
        return input_ids * attention_mask * 0.5

    ones = torch.ones(1, 2, dtype=torch.int64)
    session = debug(model, {"input_ids": ones, "attention_mask": ones}, target="torch")
    lists = {"attention_mask": [1, 0], "input_ids": [3, 4], "labels": 1}
    report = session.check([BatchEncoding(lists), BatchEncoding({"input_ids": [[1], [2, 3]]})])
    assert [(row.ok, row.notes) for row in report.rows] == [(True, ()), (False, ())]
    assert "padding=True" in report.worst.cause


def test_a_training_step_is_checked_on_each_batch(debug):
    model = torch.nn.Linear(4, 3)
    session = debug(model, torch.ones(2, 4), train=True, loss=lambda y: y.square().mean())
    report = session.check([torch.ones(2, 4) * 3, torch.ones(5, 4)])
    assert report.ok and "eager PyTorch" in report.headline


def test_a_baked_cache_length_shows_at_the_second_step(debug):
    model, right = TinyDecoder().eval(), exported_decoder()
    session = debug(model, decoder_inputs(), against=right)
    report = session.check(steps=6)
    assert report.ok and not report.skipped
    ids, mask, past = decoder_inputs()
    for row in report.rows:  # greedy decoding by hand
        assert all(map(torch.allclose, row.inputs, (ids, mask, past)))
        logits, past = model(ids, mask, past)
        ids, mask = logits[:, -1:].argmax(-1), torch.ones(1, past.shape[1] + 1, dtype=torch.int64)
    session = debug(right, decoder_inputs(), against=exported_decoder(baked=2))
    report = session.check(steps=3)
    assert verdicts(report) == [True, False, False]
    session.configure(inputs=report.worst.inputs)
    assert session.blame().node is not None


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_another_value_of_a_built_in_argument_is_said_to_be_unchecked(debug, target):
    def soften(x, temperature):
        return (x / temperature).softmax(-1)

    x = torch.randn(1, 4)
    s = debug(soften, {"x": x, "temperature": 1.0}, target=target)
    assert s.check([{"x": -x, "temperature": 1.0}]).skipped == []
    (sentence,) = s.check([{"x": x, "temperature": 0.1}]).skipped
    assert "temperature=1.0 built in" in sentence


def replacing(x, cache):
    y, cache["t"] = x + cache["t"], x.sin()
    return y


def keeping(x, cache):
    y, cache["t"] = x + cache["t"], x
    return y


def writing(x, cache):
    y = x + cache["t"]
    cache["t"].copy_(x.sin())
    return y


@pytest.mark.parametrize(
    ("model", "target"),
    [(replacing, "onnx"), (replacing, "torch"), (keeping, "torch"), (writing, "onnx")],
)
def test_state_in_a_dict_that_the_export_loses_shows_at_the_second_step(debug, model, target):
    x, cache = torch.arange(4.0), {"t": torch.ones(4)}
    s = debug(model, (x, cache), target=target)
    assert '"cache_t"' in s.compare().skipped[0]
    report = s.check(steps=2)
    first, second = (model(x, cache) for _ in range(2))
    assert verdicts(report) == [True, False] and not report.notes
    assert report.rows[1].error == pytest.approx(float((first - second).norm() / second.norm()))


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_a_state_that_is_returned_is_fed_back_though_the_model_wrote_to_the_old_one(debug, target):
    def model(x, state):
        new = state.mul_(0.5) + x
        return new.sum(), new

    report = debug(model, (torch.ones(4), torch.ones(4)), target=target).check(steps=3)
    assert report.ok and report.rows[2].inputs[1].tolist() == [1.75] * 4
    assert "Steps that keep the write were not checked" in report.skipped[-1]


def test_a_result_does_not_replace_the_state_that_the_model_writes_in_place(debug):
    def model(x, state):
        y = (x * state).sigmoid()
        state.add_(1)
        return y

    report = debug(model, (torch.ones(4), torch.zeros(4)), target="torch").check(steps=3)
    assert report.ok and not report.notes and report.rows[2].inputs[1].tolist() == [2] * 4


def test_an_array_among_the_results_is_said_to_be_unchecked(debug):
    s = debug(lambda x: (x + 1, x.sin().numpy()), torch.ones(4), target="torch")
    assert "inside a ndarray" in s.compare().skipped[0]


def test_steps_that_are_all_alike_are_named_beside_an_output_that_was_not_compared(debug):
    def model(x):
        return x.sin().sum(), SimpleNamespace(y=x.cos())

    report = debug(model, torch.ones(4), target="torch").check(steps=2)
    assert any("inside a SimpleNamespace" in sentence for sentence in report.skipped)
    assert any("No step after the first" in sentence for sentence in report.skipped)


def test_tensors_that_no_graph_gives_back_are_said_to_be_unchecked(debug):
    def model(x, seen):
        seen.append(x.sin())
        return x * 2, SimpleNamespace(boxes=x.cos())

    stored, returned = debug(model, (torch.ones(4), []), target="torch").compare().skipped
    assert "adds a tensor to a list" in stored and "inside a SimpleNamespace" in returned


def test_a_counter_in_an_argument_is_said_to_be_lost(debug):
    def model(x, state):
        state["calls"] += 1
        return x * state["calls"]

    s = debug(model, (torch.ones(4), {"calls": 0}), target="torch")
    assert "sets a number" in s.compare().skipped[0]


def test_a_model_with_no_output_that_a_graph_can_give_is_not_ok(debug):
    def model(x):
        return SimpleNamespace(y=x.cos())

    s = debug(model, torch.ones(4), target="torch")
    assert not s.compare().ok and not s.check().ok and "no tensor" in s.compare().headline
    with pytest.raises(gdebug.ModelError, match="returns no tensor"):
        debug(model, torch.ones(4))
