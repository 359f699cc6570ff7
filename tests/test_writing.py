"""No write destroys a user's file, and what is saved is what the results came from."""

import os
import re
import runpy
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

import gdebug
from gdebug.examples import faulty_fusion, small_cnn
from tests.models import inputs_of, normal, parse


def writers(session):
    trace = session.profile(warmup=0, repeats=1).save_trace
    return session.save, session.to_html, session.save_model, trace


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_source_of_a_module_is_not_replaced(debug, tmp_path):
    (path := tmp_path / "mine.py").write_text(code := "def model(x):\n    return x.sin()\n")
    session = debug(runpy.run_path(str(path))["model"], torch.ones(2), target="torch")
    with pytest.raises(gdebug.UsageError, match="is being debugged"):
        session.to_html(path)
    assert path.read_text() == code


def test_no_file_that_the_session_read_is_replaced_by_any_name(debug, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(faulty_fusion(), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    onnx.save(faulty_fusion(), "second.onnx")
    np.savez("first.npz", x=normal(4, 16))
    onnx.save_tensor(onnx.numpy_helper.from_array(normal(4, 16)), "input_0.pb")
    session = debug("m.onnx", "first.npz", against="second.onnx")
    session.configure(inputs=".")
    os.link("w", "hard")
    os.symlink("m.onnx", "soft")
    os.rename("second.onnx", "renamed")
    before, all_writers = contents(tmp_path), writers(session)
    monkeypatch.chdir(tmp_path.parent)
    for write in all_writers:
        for name in before:
            with pytest.raises(gdebug.UsageError, match="is being debugged"):
                write(f"{tmp_path.name}/../{tmp_path.name}/{name}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("options", [{}, {"target": "torch"}])
def test_the_file_behind_a_mapped_array_or_an_open_npz_is_spared(debug, tmp_path, options):
    np.save(tmp_path / "x.npy", normal(8, 16))
    np.savez(tmp_path / "x.npz", x=normal(4, 16))
    model = (lambda x: x + 1) if options else faulty_fusion()
    session = debug(model, np.asarray(np.load(tmp_path / "x.npy", mmap_mode="r")[:4]), **options)
    with np.load(tmp_path / "x.npz") as opened:
        session.configure(inputs=opened)
    for name in ("x.npy", "x.npz"):
        with pytest.raises(gdebug.UsageError, match="is being debugged"):
            session.save(tmp_path / name)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_saved_model_has_the_form_that_its_suffix_names(debug, tmp_path):
    session = debug(faulty_fusion())
    for name in ("m.json", "m.textproto", "m.onnxtxt", "m.onnx", "m.other"):
        session.save_model(tmp_path / name, "exported")
        assert len(onnx.load(tmp_path / name).graph.node) == len(faulty_fusion().graph.node)
    with pytest.raises(gdebug.UsageError, match=r"Save it as \.onnx"):
        session.save_model(tmp_path / "m.ort")


def test_the_side_file_of_a_large_model_spares_the_originals_weights(debug, tmp_path, monkeypatch):
    monkeypatch.setattr("gdebug.backends.onnx.model.save._LARGEST_SINGLE_FILE", 1000)
    onnx.save(small_cnn(), tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    session = debug((tmp_path / "m.onnx").rename(tmp_path / "original.onnx"))
    before = contents(tmp_path)
    with pytest.raises(gdebug.UsageError, match=r"m\.onnx\.data"):
        session.save_model(tmp_path / "m.onnx")
    assert contents(tmp_path) == before


def test_a_loaded_session_goes_back_to_its_own_file_only_as_a_session(fake, tmp_path):
    fake.save(path := tmp_path / "a.gdebug")
    loaded = gdebug.load(path)
    for _ in range(2):
        loaded.save(path)
        with pytest.raises(gdebug.UsageError, match="is being debugged"):
            loaded.to_html(path)
    assert len(gdebug.load(path).exported.nodes) == 4


def test_a_loaded_session_spares_the_files_that_it_came_from(debug, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(faulty_fusion(), "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    np.savez("x.npz", x=normal(4, 16))
    before, session = contents(tmp_path), debug("m.onnx", "x.npz")
    session.profile(warmup=0, repeats=1)
    session.save("a.gdebug")
    gdebug.load("a.gdebug").save("a.gdebug")
    loaded = gdebug.load("a.gdebug")
    with gdebug.load("a.gdebug", onnx.load("m.onnx")) as live:
        for write in (loaded.save, loaded.to_html, loaded.profile().save_trace, live.save_model):
            for name in before:
                with pytest.raises(gdebug.UsageError, match="the saved session came from"):
                    write(name)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_version_1_session_replaces_its_outputs_but_no_model_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "m.onnx", save_as_external_data=True, location="w")
    for name in ("m.json", "m.textproto", "m.onnxtxt"):
        onnx.save(faulty_fusion(), name)
    np.savez("x.npz", x=normal(4, 16))
    torch.save(nn.Linear(2, 2).state_dict(), "m.pt")
    before = contents(tmp_path)
    loaded = gdebug.load(Path(__file__).parent / "saved/v1/onnx.gdebug")
    for name in before:
        with pytest.raises(gdebug.UsageError, match="may be the model"):
            loaded.save(name)
    assert contents(tmp_path) == before
    Path("out.dot").touch()
    for write in (loaded.draw, loaded.to_html, loaded.save, loaded.draw):
        write("out.dot")
    assert Path("out.dot").read_text().startswith("digraph")


@pytest.mark.slow
def test_permissions_stay_and_a_path_that_cannot_be_used_says_why(debug, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    odd = ["pipe", "loop", "x" * 300, "no/folder", "nul\0", "."]
    for write in writers(debug(faulty_fusion())):
        (private := tmp_path / "private").touch(0o600)
        write(private)
        assert (private.stat().st_mode & 0o777, private.stat().st_size > 0) == (0o600, True)
        for path in (
            *(tmp_path / name for name in odd),
            f"{tmp_path}/new/",
            "~no_such_user_here/a",
            None,
        ):
            with pytest.raises(gdebug.GdebugError, match="write to"):
                write(path)
    assert (tmp_path / "pipe").is_fifo()
    assert sorted(os.listdir(tmp_path)) == ["loop", "pipe", "private"]


@pytest.mark.parametrize("form", ["array", "npz", "pb"])
@pytest.mark.slow
def test_the_saved_inputs_are_those_that_were_used(debug, tmp_path, form):
    def give(x):
        np.savez(tmp_path / "in.npz", x)
        onnx.save_tensor(onnx.numpy_helper.from_array(x), tmp_path / "input_0.pb")
        return {"array": x, "npz": tmp_path / "in.npz", "pb": tmp_path}[form]

    x = normal(4, 16)
    session = debug(faulty_fusion(), give(x))
    session.compare()
    x *= 7
    give(x)
    session.save(tmp_path / "a.gdebug")
    with gdebug.load(tmp_path / "a.gdebug", faulty_fusion()) as live:
        np.testing.assert_array_equal(inputs_of(live)["x"], normal(4, 16))
        live.save(tmp_path / "b.gdebug")
    assert gdebug.load(tmp_path / "b.gdebug").compare().ok


def test_a_tensor_is_saved_as_it_was_given_and_in_its_layout(debug, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    session, given = debug(model, x, train=True, loss=torch.sum), x.clone()
    x.zero_()
    session.save(tmp_path / "a.gdebug")
    with gdebug.load(tmp_path / "a.gdebug", model, loss=torch.sum) as live:
        np.testing.assert_array_equal(live.run().value(live.exported.inputs[0]), given)


@pytest.mark.slow
def test_results_on_withheld_inputs_are_not_taken_for_those_of_synthetic_ones(debug, tmp_path):
    session, path = debug(faulty_fusion(), normal(4, 16)), tmp_path / "a.gdebug"
    session.compare()
    session.save(path, inputs=False)
    gdebug.load(path).save(path)
    with pytest.warns(UserWarning, match="does not hold the inputs"):
        live = gdebug.load(path, faulty_fusion())
    with live:
        live.save(path)
    with pytest.raises(gdebug.SetupError, match="no such result"):
        gdebug.load(path).compare()


def test_escape_codes_in_names_never_reach_a_terminal(debug):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.name = model.graph.node[0].name = "a\x1b[2J\u202e"
    session = debug(model)
    with pytest.raises(gdebug.UsageError) as caught:
        session.exported.node("a\x1b[2K")
    for shown in (session, session.exported, session.exported.nodes[0], caught.value):
        assert "a\\x1b[2J\\u202e" in str(shown) and "\x1b" not in str(shown)


@pytest.mark.slow
def test_a_reproduction_replaces_only_its_own_files_and_keeps_names_as_text(debug, tmp_path):
    model, mark = faulty_fusion(), "<b id=mark>[a](b)\n```\n<i>"
    for node in model.graph.node:
        node.input[:], node.output[:] = ([n + mark for n in ns] for ns in (node.input, node.output))
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name += mark
    session = debug(model)
    session.passes.enable("onnxscript")
    found = session.blame()
    for _ in range(2):
        found.save_repro(tmp_path)
    html = MarkdownIt().render((tmp_path / "report.md").read_text())
    assert ("&lt;b id=mark&gt;" in html, re.findall("<b |<i>|<a ", html)) == (True, [])
    for name in ("repro.py", "report.md"):
        kept = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(kept + b"# mine")
        before = contents(tmp_path)
        with pytest.raises(gdebug.StorageError, match="not as gdebug wrote it"):
            found.save_repro(tmp_path)
        assert contents(tmp_path) == before
        (tmp_path / name).write_bytes(kept)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mapped files")
def test_the_file_behind_a_mapped_tensor_or_weight_is_spared(debug, tmp_path):
    model, weights, sample = nn.Linear(4, 2), tmp_path / "w.pt", tmp_path / "x.npy"
    torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights, mmap=True), assign=True)
    np.save(sample, normal(3, 4))
    session = debug(model, torch.from_numpy(np.load(sample, mmap_mode="c")), target="torch")
    for path in (weights, sample):
        with pytest.raises(gdebug.UsageError, match="being debugged"):
            session.save_model(path)


def test_a_named_tuple_goes_live_again(debug, tmp_path):
    class Model(nn.Module):
        def forward(self, pair):
            return pair.first * 2 + pair.second

    pair = namedtuple("Pair", "first second")(torch.ones(2), torch.full((2,), 5.0))
    debug(Model(), (pair,), target="torch").save(tmp_path / "s.gdebug")
    with gdebug.load(tmp_path / "s.gdebug", Model()) as loaded:
        np.testing.assert_array_equal(*loaded.run().resume().outputs.values(), [7, 7])


def test_a_string_is_saved_whole(debug, tmp_path):
    model = parse("g (string[1] x) => (string[1] y) { y = Identity(x) }")
    debug(model, np.array(["a\0"], object)).save(tmp_path / "s.gdebug")
    with gdebug.load(tmp_path / "s.gdebug", model) as loaded:
        assert inputs_of(loaded)["x"].tolist() == ["a\0"]


@pytest.mark.slow
def test_control_characters_in_names_stay_out_of_headlines_and_reproductions(debug, tmp_path):
    model, suffix = faulty_fusion(), "\x1b[31m\0z"
    graph = model.graph
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [name + suffix for name in names]
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name += suffix
    session = debug(model)
    session.passes.enable("onnxscript")
    blame = session.blame()
    blame.save_repro(tmp_path)
    command = [sys.executable, tmp_path / "repro.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "The optimized model is wrong." in done.stdout
    for text in (done.stdout, blame.headline, session.compare().headline, session.check().headline):
        assert "\x1b" not in text and "\0" not in text
