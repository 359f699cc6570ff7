import inspect
import json
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import gdebug

ROOT = Path(__file__).parents[1]


def test_every_public_name_has_a_docstring():
    public = {name: getattr(gdebug, name) for name in gdebug.__all__}
    public |= {
        f"{name}.{member}": item
        for name, kind in public.items()
        if isinstance(kind, type)
        for member, item in vars(kind).items()
        if not member.startswith("_")
        and (inspect.isfunction(item) or hasattr(item, "__get__"))
        and not inspect.ismemberdescriptor(item)
    }
    assert [name for name, item in public.items() if not inspect.getdoc(item)] == []


def test_the_notice_names_all_that_the_bundle_holds():
    bundled = json.loads((ROOT / "widgets" / "package.json").read_text())["dependencies"]
    assert [name for name in bundled if name not in (ROOT / "NOTICE").read_text()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/*.md")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_examples_in_the_docs_run(path, tmp_path, monkeypatch, request):
    if "onnx" in path.stem:
        request.getfixturevalue("training_runtime")
    monkeypatch.chdir(tmp_path)
    text, names = path.read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    for session in (item for item in names.values() if isinstance(item, gdebug.Session)):
        session.close()
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text)
    assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.slow
def test_the_wheel_runs_alone_with_no_torch_and_no_runtime(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    held = zipfile.ZipFile(wheel).namelist()
    tutorials = {f"gdebug/notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb")}
    assert {"gdebug/ui/static/loader.js", "gdebug/ui/static/widget.js", *tutorials} <= set(held)
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", wheel], check=True)
    code = """
import importlib.util, gdebug, gdebug.examples
assert not importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("torch")
s = gdebug.debug(gdebug.examples.small_cnn())
assert "BatchNormalization" not in [node.op for node in s.optimized.nodes]
assert "gdebug runtimes add cpu" in s.widget.state and s.memory().peak_bytes
s.save_model("out.onnx")
s.save("a.gdebug")
gdebug.load("a.gdebug").to_html("a.html")
s.run()
"""
    environment = {"GDEBUG_HOME": str(tmp_path)}
    done = subprocess.run(
        [python, "-c", code],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stderr.splitlines()[-1].startswith(
        "gdebug.errors.SetupError: ONNX Runtime is not installed"
    )
    assert (tmp_path / "out.onnx").exists()
