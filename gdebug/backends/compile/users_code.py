"""Telling the user's own code from that of installed libraries."""

import site
import sys
import sysconfig
import types
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _library_folders() -> tuple[Path, ...]:
    named = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    folders = *named, *site.getsitepackages(), site.getusersitepackages()
    return (*(Path(folder).resolve() for folder in folders), Path(__file__).resolve().parents[2])


@cache
def _is_users_file(file: str) -> bool:
    path = Path(file).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_installed |= any(path.is_relative_to(folder) for folder in _library_folders())
    return path.suffix == ".py" and not is_installed


def is_users(name: Any) -> bool:
    if not isinstance(name, str) or name.partition(".")[0] in ("torch", "numpy"):
        return False
    if (module := sys.modules.get(name)) is None or name == "__main__":
        return True
    file = vars(module).get("__file__")
    if file is None:  # a builtin module has a spec, and one that was made by hand has none
        return type(module) is types.ModuleType and module.__spec__ is None and "." not in name
    return _is_users_file(file)
