import gc
import json
import weakref

import numpy as np
import onnx
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import gdebug
from gdebug.check import kept
from tests.check.models import clipped, filled, scaled
from tests.models import normal, plain_run


@pytest.fixture(scope="module")
def opened():
    with gdebug.debug(scaled(), filled(1), against=clipped()) as session:
        yield session


@pytest.fixture
def pair(opened):
    opened.configure(inputs=filled(1))
    return opened


def verdicts(report):
    return [row.ok for row in report.rows]


def test_rows_have_the_errors_of_plain_onnx_runtime(pair):
    samples = [normal(3, 4, seed=seed) * (seed + 0.5) for seed in range(5)]
    report = pair.check(samples)
    runs = [[plain_run(model, {"x": x})["y"] for model in (scaled(), clipped())] for x in samples]
    errors = [np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in runs]
    assert [row.error for row in report.rows] == pytest.approx(errors, abs=1e-6)
    assert verdicts(report) == [error == 0 for error in errors]
    assert {True, False} == set(verdicts(report)) and not report.ok
    assert report.worst.inputs is samples[np.argmax(errors)]
    assert f"{max(errors):.3g}" in report.headline and "5 samples" in report.headline


def test_the_worst_row_leads_to_its_node_and_the_report_stays(pair, tmp_path):
    assert pair.check().ok
    report = pair.check(filled(value) for value in (1, 9, 4))
    pair.configure(inputs=report.worst.inputs)
    assert pair.compare().error == pytest.approx(report.worst.error)
    assert pair.blame().symptom == "values"
    pair.save(tmp_path / "s.gdebug")
    loaded = gdebug.load(tmp_path / "s.gdebug")
    assert loaded.check().to_dict() == report.to_dict()
    with pytest.raises(gdebug.UsageError, match="holds no samples"):
        _ = loaded.check().worst.inputs
    with pytest.raises(gdebug.SetupError, match="needs the model"):
        loaded.check([filled(1)])


def test_a_shared_page_holds_the_report_and_no_sample(pair, tmp_path):
    report = pair.check([filled(1), filled(1234.5)])
    pair.configure(inputs=report.worst.inputs)
    pair.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "1 of 2 rows is wrong" in page and "1234.5" not in page


def test_an_empty_batch_is_said_to_check_nothing(pair):
    report = pair.check([filled(1, batch=0)])
    assert "no number" in report.skipped[0] and "agree" not in report.headline


def test_outputs_of_nan_alone_do_not_read_as_agreement(pair):
    report = pair.check([filled(np.nan), filled(1)])
    assert [row.verdict for row in report.rows] == ["not checked", "agrees"] and not report.ok
    assert "agree" not in report.headline and "NaN" in report.headline and report.skipped


def test_a_limit_and_a_metric_decide(pair):
    samples = [filled(3.3), filled(6)]
    assert verdicts(pair.check(samples, limit=0.1)) == [True, False]
    assert pair.check(samples, metric="cosine", limit=1e-6).ok
    report = pair.check(samples, metric=lambda a, b: abs(a["y"] - b["y"]).max(), limit=1)
    assert [row.error for row in report.rows] == pytest.approx([0.6, 6], rel=1e-5)
    with pytest.raises(gdebug.UsageError, match="KeyError"):
        pair.check(samples, metric=lambda a, b: a["logits"])


def test_a_bad_sample_is_a_failed_row_and_the_rest_run(pair):
    bad = [np.ones((2, 5), np.float32), None, "some words", {"z": filled(1)}, object(), "gone.npz"]
    report = pair.check([*bad, filled(1)])
    assert verdicts(report) == [False] * 6 + [True]
    words = ["[2, 5]", "None", "Tokenize", '"x" is missing', "not an array", "gone.npz"]
    assert [word in row.cause for word, row in zip(words, report.rows, strict=False)] == [True] * 6
    assert len(report.skipped) == 6 and "6 of 7 rows could not be checked" in report.headline
    assert "some words" not in json.dumps(report.to_dict())


def test_a_source_that_fails_keeps_the_rows_so_far(pair):
    def broken():
        yield filled(1)
        raise OSError("the disk is gone")

    report = pair.check(broken())
    assert verdicts(report) == [True, False] and "disk is gone" in report.worst.cause


def test_no_samples_is_an_error(pair, tmp_path):
    for nothing in ([], iter(()), tmp_path, str(tmp_path / "*.npz"), tmp_path / "absent", 3):
        with pytest.raises(gdebug.InputError, match="samples"):
            pair.check(nothing)
    for wrong in ({"steps": 0}, {"dims": {"batch": []}}, {"dims": {"bach": [1]}}, {"limit": -1}):
        with pytest.raises(gdebug.GdebugError):
            pair.check(**wrong)


def test_a_generator_is_streamed_and_may_reuse_its_buffer(pair, monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 1000)
    made, alive = [], []

    def fresh():
        for value in range(30):
            gc.collect(0)
            alive.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref(sample := filled(value % 20)))
            yield sample

    report = pair.check(fresh())
    assert max(alive) <= 2 and (report.worst.inputs == 19).all()
    with pytest.raises(gdebug.UsageError, match="not kept"):
        _ = report.rows[1].inputs
    buffer = filled(0)
    report = pair.check(np.add(filled(0), value, out=buffer) for value in (8, 1))
    assert (report.worst.inputs == 8).all()


def test_a_loader_gives_batches_with_labels(pair):
    data = torch.arange(5.0)[:, None].expand(5, 4)
    report = pair.check(DataLoader(TensorDataset(data, torch.zeros(5)), batch_size=2))
    assert [(r.name, r.ok) for r in report.rows][1:] == [("batch 1", True), ("batch 2", False)]
    assert "the model got the first 1" in str(report)
    rows = [{"x": x, "labels": 1, "text": "private"} for x in data]
    assert verdicts(pair.check(DataLoader(rows, batch_size=2))) == [True, True, False]
    assert not pair.check([(filled(1), filled(1))]).ok


def test_files_are_read_as_people_save_them(pair, tmp_path):
    x = filled(5)
    np.savez(tmp_path / "s1.npz", x=x)
    np.savez_compressed(tmp_path / "s2.npz", x.astype(np.float64))
    np.save(tmp_path / "s10.npy", np.asfortranarray(x.astype(">f4")))
    (tmp_path / "s10.npy").rename(tmp_path / "s10.NPY")
    (tmp_path / "set").mkdir()
    for name in ("input_0.pb", "output_0.pb"):
        onnx.save_tensor(onnx.numpy_helper.from_array(x), tmp_path / "set" / name)
    for name in ("._s1.npz", ".DS_Store", "notes.txt"):
        (tmp_path / name).write_text("no arrays")
    report = pair.check(tmp_path)
    assert [row.name for row in report.rows] == ["s1.npz", "s2.npz", "s10.NPY", "set"]
    assert [row.error for row in report.rows] == pytest.approx([0.4] * 4)
    assert "notes.txt" in str(report) and not report.skipped
    assert len(pair.check(str(tmp_path / "s*.npz")).rows) == 2


def test_a_sweep_has_a_row_for_each_size_of_each_sample(pair):
    x = np.concatenate([filled(1), filled(7, batch=1)])
    report = pair.check([x], dims={"batch": [1, 2, 3, 5]})
    assert verdicts(report) == [True, True, False, False]
    assert report.rows[3].name == "sample 0, batch=5" and report.rows[3].inputs["x"].shape == (5, 4)


def test_progress_has_a_bar_and_steps_that_carry_nothing_say_so(pair):
    lines = []
    report = pair.check([filled(1)] * 2, steps=2, progress=lines.append)
    assert "░ row 1 of 4" in lines[0]
    assert report.ok and "No step after the first" in report.skipped[0]


def test_a_row_keeps_the_inputs_that_it_was_checked_on(pair, tmp_path):
    sample, path = filled(9), tmp_path / "sample.npz"
    np.savez(path, x=sample)
    in_memory, in_a_file = pair.check([sample, path]).rows
    assert in_memory.inputs is sample and in_a_file.inputs == path
    sample[:] = 1
    np.savez(path, x=sample[:1])
    np.testing.assert_array_equal(in_memory.inputs, filled(9))
    with pytest.raises(gdebug.UsageError, match="has changed since"):
        _ = in_a_file.inputs


def test_a_sweep_without_end_is_refused(pair):
    with pytest.raises(gdebug.InputError, match="over 1,000,000 combinations"):
        pair.check(dims={"batch": range(1, 10**12)})
