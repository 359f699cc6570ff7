"""The settings of the compile target."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gdebug.backend.options import Options, option
from gdebug.backend.request import OpenRequest
from gdebug.errors import UsageError

_ARGUMENTS = ("mode", "dynamic", "fullgraph")


@dataclass(frozen=True)
class CompileArguments:
    """What `torch.compile` is given. Two are equal if they print the same."""

    text: str
    given: Mapping[str, Any] = field(compare=False)

    @property
    def inductor(self) -> dict[str, Any]:
        return {name: it for name, it in self.given.items() if name not in _ARGUMENTS}


def inheriting(own: CompileArguments | None, earlier: Mapping[str, Any]) -> CompileArguments | None:
    """`earlier` are those that the model was compiled with. A `mode` takes its options' place."""
    given = own.given if own else {}
    kept = {n: it for n, it in earlier.items() if n in _ARGUMENTS or "mode" not in given}
    return _arguments({**kept, **given})


def _arguments(given: Any) -> CompileArguments | None:
    example = '{"cpp.simdlen": 1, "dynamic": true}'
    if isinstance(given, str):
        try:
            given = None if given.strip() in ("", "None") else json.loads(given)
        except ValueError:
            raise UsageError(f"As text, compile_options is JSON, such as {example}.") from None
    if given is None or isinstance(given, CompileArguments):
        return given
    if isinstance(given, Mapping) and isinstance(inner := given.get("options"), Mapping):
        given = {**{name: it for name, it in given.items() if name != "options"}, **inner}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"compile_options takes a dict of options by name, not {given!r}.")
    flat = dict(sorted(given.items()))
    return CompileArguments(repr(flat), flat) if flat else None


@dataclass(frozen=True)
class CompileOptions(Options):
    compile_options: CompileArguments | None = option(  # noqa: RUF009
        None,
        "Options",
        "torch.compile's options=, with its mode, dynamic and fullgraph, as JSON",
        parse=_arguments,
        group="torch.compile",
        empty_is="JSON",
        is_shared=True,
    )

    @classmethod
    def accepts(cls, request: OpenRequest) -> bool:
        is_program = hasattr(request.model, "graph_signature")
        return request.is_pytorch and request.against is None and not is_program

    def to_dict(self) -> dict[str, Any]:
        """An option that is no plain data, such as a pass of the user's, goes by its text."""
        given = self.compile_options and dict(self.compile_options.given)
        return {"compile_options": json.loads(json.dumps(given, default=repr))}


OPTIONS = CompileOptions
