"""Starting JupyterLab on a tutorial or a model."""

import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from gdebug.errors import SetupError
from gdebug.files import writing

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


def notebook_for(model: Path) -> Path:
    """A notebook in the working folder that opens the model. No file is overwritten."""
    from gdebug.backends.onnx.model.normalize import read_model
    from gdebug.saved.archive import Archive

    is_saved = model.suffix.lower() == ".gdebug"
    (Archive if is_saved else read_model)(model.expanduser())
    _require_lab()
    source = f"import gdebug\n\ns = gdebug.{'load' if is_saved else 'debug'}({str(model)!r})\ns"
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
