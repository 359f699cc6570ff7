"""Making the code that the page offers use the notebook's own names, so that it runs as pasted.

That code is written for a `session`, a `model`, and a file "model.onnx" or "lowered.onnx".
"""

import ast
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from IPython.core.getipython import get_ipython

from gdebug.backend.request import OpenRequest
from gdebug.ui.protocol.messages import Documents
from gdebug.ui.protocol.state import VariablesDoc
from gdebug.ui.variables import variables_document

_FILE = '"model.onnx"'
_EXPORTED_FILE = '"gdebug-exported.onnx"'
_LOWERED = re.compile(r"^# This file is from (save_model\(.*\))\.$", re.MULTILINE)
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Names:
    variables: Mapping[str, str] = field(default_factory=dict)
    """The role, session or model → what the notebook calls it"""
    file: str | None = None
    """The model's path, if it has one."""
    offered: VariablesDoc | None = None

    def in_code(self, code: str) -> str:
        if self.variables and _LOWERED.search(code):
            session = self.variables["session"]
            code = self._renamed(code).replace('"lowered.onnx"', '"gdebug-lowered.onnx"')
            return _LOWERED.sub(lambda found: f"{session}.{found[1]}", code)
        if _FILE in code and self.file is None and self.variables:
            saving = f'session.save_model({_EXPORTED_FILE}, "exported")'
            return f"{self._renamed(saving)}\n{self._renamed(code).replace(_FILE, _EXPORTED_FILE)}"
        return self._renamed(code).replace(_FILE, repr(self.file) if self.file else _FILE)

    def _renamed(self, code: str) -> str:
        """The code's own variables make way where they would hide or overwrite the notebook's."""
        try:
            found = list(_globals_in(ast.parse(code)))
        except SyntaxError:  # it is for a shell
            return code
        own = {node.id for node in found if isinstance(node.ctx, ast.Store)}
        new = {name: f"{name}_" for name in own & set(self.variables.values())}
        new |= {role: name for role, name in self.variables.items() if role not in own}
        lines = code.encode().split(b"\n")
        for node in sorted(found, key=lambda node: -node.col_offset):
            line, name = lines[node.lineno - 1], new.get(node.id, node.id).encode()
            lines[node.lineno - 1] = line[: node.col_offset] + name + line[node.end_col_offset :]
        return b"\n".join(lines).decode().replace("`model`", f"`{new.get('model', 'model')}`")

    def in_documents(self, documents: Documents) -> Documents:
        named = documents.copy()
        if plan := documents.get("recompute"):
            code = {title: self.in_code(text) for title, text in plan["code"].items()}
            named["recompute"] = plan | {"code": code}
        if blames := documents.get("blame"):
            named["blame"] = {
                graph: blame | {"workaround": self.in_code(blame["workaround"])}
                for graph, blame in blames.items()
            }
        if choices := documents.get("faster"):
            named["faster"] = {
                graph: choice | {"code": self.in_code(choice["code"])}
                for graph, choice in choices.items()
            }
        return named


def _globals_in(node: ast.AST) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name):
        yield node
    elif not isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _globals_in(child)


class NameWatcher:
    """Finds the names anew after each cell. What has none gets one, hidden from `%who`."""

    def __init__(
        self, session: object, request: OpenRequest, tell: Callable[[Names], None]
    ) -> None:
        self._shell: Any = get_ipython()
        self._tell, self._file = tell, str(request.path) if request.path else None
        self._objects = {"session": session}
        if request.is_pytorch:
            self._objects["model"] = request.model
        number = next(_numbers)
        self._spare = {role: f"gdebug_{role}_{number}" for role in self._objects}
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._look)
            self._look()

    def _look(self, _result: object = None) -> None:
        variables = list(self._shell.user_ns.items())
        hidden, names = self._shell.user_ns_hidden, {}
        for role, wanted in self._objects.items():
            own = [
                name
                for name, value in variables
                if value is wanted and name not in hidden and not name.startswith("_")
            ]
            names[role] = own[0] if own else self._spare[role]
            if not own:
                self._shell.push({names[role]: wanted}, interactive=False)
        self._tell(Names(names, self._file, variables_document()))

    def stop(self) -> None:
        if self._shell is not None and self._objects:
            self._shell.events.unregister("post_run_cell", self._look)
            self._shell.drop_by_id({self._spare[role]: it for role, it in self._objects.items()})
        self._objects = {}
