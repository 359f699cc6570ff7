"""Starting JupyterLab on a tutorial or a model."""

import importlib.util
import itertools
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gdebug.errors import SetupError, UsageError, suggestion
from gdebug.files import writing
from gdebug.limits import limits_from

_PACKAGE = Path(__file__).parents[1]


def _require_lab() -> None:
    if importlib.util.find_spec("jupyterlab") is None:
        raise SetupError("JupyterLab is not installed: `pip install jupyterlab`.")


def copy_tutorials() -> Path:
    """Copy the tutorials into the working folder, keeping any that are there. Returns the first."""
    _require_lab()
    shipped = next(p for p in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks") if p.is_dir())
    folder, notebooks = Path("gdebug-tutorials"), sorted(shipped.glob("*.ipynb"))
    with writing(folder.absolute()):
        folder.mkdir(exist_ok=True)
        for notebook in notebooks:
            if not (folder / notebook.name).exists():
                shutil.copyfile(notebook, folder / notebook.name)
    return folder / notebooks[0].name


def split_arguments(arguments: Sequence[str], own: Sequence[str]) -> tuple[list[str], list[str]]:
    """The plain words, and JupyterLab's options with their values. `own` are gdebug's options."""
    words, options, rest = list[str](), list[str](), iter(arguments)
    for word in rest:
        if not word.startswith("-"):
            words.append(word)
            continue
        flags, valued = _jupyter_options()
        option, equals, _ = word.partition("=")
        name = option.lstrip("-")
        if name not in flags | valued and "." not in name:  # JupyterLab would only warn
            known = [*own, *(f"--{other}" for other in sorted(flags | valued))]
            raise UsageError(f"There is no option {option}.{suggestion(option, known)}")
        options += [word] if equals or name in flags else [word, *itertools.islice(rest, 1)]
    return words, options


def _jupyter_options() -> tuple[set[str], set[str]]:
    """Those without a value, and those with one."""
    _require_lab()
    apps = (
        pkgutil.resolve_name("jupyterlab.labapp:LabApp")(),
        pkgutil.resolve_name("jupyter_server.serverapp:ServerApp")(),
    )

    def names(kind: str) -> set[str]:
        keys = (key for app in apps for key in getattr(app, kind))
        return {name for key in keys for name in ([key] if isinstance(key, str) else key)}

    return names("flags") | {"help-all"}, names("aliases")


def notebook_for(
    model: Path, keywords: Mapping[str, Any], switches: Mapping[str, Sequence[str]]
) -> Path:
    """A notebook in the working folder that opens the model. No file is overwritten.

    `keywords` are for `debug`, and `switches` are the passes to enable and to disable."""
    from gdebug.backends.onnx.model.normalize import check_file
    from gdebug.saved.archive import Archive

    is_saved = model.suffix.lower() == ".gdebug"
    if is_saved:
        Archive(model.expanduser())
    else:
        check_file(model.expanduser(), limits_from(keywords.get("limits")))
    _require_lab()
    given = "".join(f", {name}={value!r}" for name, value in keywords.items())
    lines = [f"s = gdebug.{'load' if is_saved else 'debug'}({str(model)!r}{given})"]
    lines += [f"s.passes.{how}({', '.join(map(repr, on))})" for how, on in switches.items() if on]
    source = "\n".join(["import gdebug", "", *lines, "s"])
    cell: dict[str, object] = {
        "cell_type": "code",
        "id": "open",
        "metadata": {},
        "execution_count": None,
        "outputs": [],
    }
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}}
    text = json.dumps(notebook | {"cells": [cell | {"source": source}]}, indent=1)
    names = (Path(f"{model.stem}-gdebug{n or ''}.ipynb") for n in itertools.count())
    path = next(path for path in names if not path.exists() or path.read_bytes() == text.encode())
    with writing(path.absolute()):
        path.write_text(text, encoding="utf-8")
    return path


def launch(notebook: Path, options: Sequence[str]) -> None:
    """Hand this process over to JupyterLab, which prints its address."""
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        f"--LabApp.default_url=/lab/tree/{quote(notebook.as_posix())}",
    ]
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        command.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    print(f"Opening {notebook}. Run its cells with Shift+Enter.", flush=True)
    if sys.platform == "win32":
        sys.exit(subprocess.call([*command, *options]))
    os.execv(sys.executable, [*command, *options])
