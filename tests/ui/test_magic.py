import contextlib
import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import gdebug
from gdebug.examples import small_cnn
from gdebug.magic import debug_arguments

NAMES = {"m": "model", "x": 1, "batch": {"ids": 2}}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m x", {"model": "model", "inputs": 1}),
        ("m x, batch['ids']  # two", {"inputs": (1, 2)}),
        ("m a=x b=max(x, 3)", {"inputs": {"a": 1, "b": 3}}),
        ("m **batch", {"inputs": {"ids": 2}}),
        ('"my models/é.ONNX" in.npz', {"model": "my models/é.ONNX", "inputs": "in.npz"}),
        (
            "m --device cuda x --dims batch=8,seq=4",
            {"device": "cuda", "inputs": 1, "dims": {"batch": 8, "seq": 4}},
        ),
        ("a.onnx --against b.onnx", {"inputs": None, "against": "b.onnx"}),
    ],
)
def test_a_line_stands_for_a_call(line, expected):
    assert expected.items() <= debug_arguments(line, NAMES).items()


FRAGMENTS = [
    *("--dims", "--limits", "--custom-ops", "--device", "--against", "--runtime", "--", "-h"),
    *("nodes=", "a=", "**", "a.onnx", "exit()", "~", "\0", "\\", "²", "9" * 5000, "é", "/"),
    *"mx =,-'\"([)]#.d1 ",
]


@settings(max_examples=500)
@given(st.sampled_from(["", "m "]), st.lists(st.sampled_from([*FRAGMENTS, *" " * 12])))
@pytest.mark.slow
def test_any_line_gives_arguments_or_a_clear_error(start, fragments):
    with contextlib.suppress(gdebug.UsageError):
        arguments = debug_arguments(start + "".join(fragments), NAMES)
        assert inspect.signature(gdebug.debug).bind(**arguments)
        assert all(type(size) is int for size in arguments["dims"].values())


@pytest.mark.parametrize("name", ["my models/l'été (2).ONNX", "a#b.onnx", "plain.model"])
def test_a_path_needs_no_quotes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for folder in ("my models", "test_data_set_0"):
        (tmp_path / folder).mkdir()
    (tmp_path / name).touch()
    found = debug_arguments(f"{name} test_data_set_0 --limits depth=3 --custom-ops o.so", NAMES)
    assert (found["model"], found["inputs"]) == (name, "test_data_set_0")
    assert (found["limits"].depth, found["custom_ops"]) == (3, ["o.so"])


def test_the_magic_returns_a_session_shows_no_traceback_and_unloads():
    shell = InteractiveShell(user_ns={"model": small_cnn()})
    shell.run_line_magic("load_ext", "gdebug")
    with shell.run_line_magic("gdebug", "model --dims batch=3") as session:
        assert session.settings["dims"] == {"batch": 3}
    for line, message in (
        ("modle", "Did you mean model"),
        ("no.onnx", "no file"),
        ("", "required"),
    ):
        with pytest.raises(UsageError, match=message):
            shell.run_line_magic("gdebug", line)
    shell.run_line_magic("unload_ext", "gdebug")
    assert shell.find_line_magic("gdebug") is None
