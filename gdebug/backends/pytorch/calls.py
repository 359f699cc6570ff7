"""The result of every torch call of one eager run, to find where an export first differs."""

import linecache
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gdebug.backend.reference import CallResult
from gdebug.backends.arrays import to_array
from gdebug.backends.frames import is_framework
from gdebug.backends.pytorch.modules import Call, borrowed, tensors_in
from gdebug.backends.pytorch.private import storage_id
from gdebug.backends.quiet import quiet
from gdebug.graph.model import Source
from gdebug.tensors.sketch import sketch

_PYTHON = -1
"""In place of a call, as the reader of a truth value."""
_TESTS, _SETTERS = ("__bool__", "item"), ("__setitem__", "__set__")


def trace_calls(module: torch.nn.Module, call: Call, outputs: Sequence[Any]) -> list[CallResult]:
    """Empty unless the run gives `outputs` again: the module may have trained on since, and being
    watched takes it off PyTorch's fast paths."""
    own, watcher = call.copy(), _Watcher()
    with borrowed(module, call), ExitStack() as hooks:
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_pre_hook(partial(watcher.enter, name)))
                hooks.enter_context(part.register_forward_hook(watcher.leave, always_call=True))
        try:
            with torch.no_grad(), quiet(), watcher:
                result = module(*own.args, **own.kwargs)
        except Exception:
            return []
        again = [to_array(tensor) for tensor in tensors_in(result)]
    is_same = len(again) == len(outputs) and all(map(_is_near, again, outputs))
    return watcher.results(tensors_in(result)) if is_same else []


def _is_near(first: Any, second: Any) -> bool:
    a, b = sketch(first), sketch(second)
    return bool(np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b))


def _source(lines: Iterable[tuple[str, int]]) -> Source | None:
    own = ((file, line) for file, line in lines if not is_framework(file))
    return next((Source(*at, linecache.getline(*at).strip()) for at in own), None)


def _is_readable(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _described(tensor: torch.Tensor) -> tuple[tuple[str, tuple[int, ...]], Any]:
    data = to_array(tensor)
    return (data.dtype.name, data.shape), sketch(data)


def _lines(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame is not None and frame.f_code is not trace_calls.__code__:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen: list[CallResult] = []
        self._places: Any = torch.utils.weak.WeakIdKeyDictionary()
        """tensor → its last place in `_seen`"""
        self._readers: dict[int, list[int]] = {}
        self._writers: dict[int, int] = {}
        """storage → the last call that wrote to it"""
        self._scopes = [""]

    def enter(self, scope: str, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # a branch of torch.cond may have no side effect
            self._scopes.append(scope)

    def leave(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._scopes.pop()

    def results(self, outputs: Sequence[torch.Tensor]) -> list[CallResult]:
        ends, tests = {self._places.get(tensor) for tensor in outputs}, {_PYTHON}
        for at in sorted(self._readers.keys() - ends, reverse=True):
            if tests.issuperset(self._readers[at]):
                tests.add(at)
        return [
            replace(call, is_returned=at in ends, only_decides=at in tests)
            for at, call in enumerate(self._seen)
        ]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        given, name = tensors_in((args, kwargs)), getattr(func, "__name__", str(func))
        reads = tuple(self._place_of(tensor) for tensor in given if tensor in self._places)
        first = given[0] if given and _is_readable(given[0]) and name != "__get__" else None
        before = first.clone() if first is not None and name.endswith("_") else first  # in place
        result = func(*args, **(kwargs or {}))
        made = tensors_in(args[0] if name in _SETTERS else result)
        for at in reads if made or name in _TESTS else ():
            self._readers.setdefault(at, []).append(len(self._seen) if made else _PYTHON)
        for tensor in () if "empty" in name else filter(_is_readable, made):
            (kind, own), lines = _described(tensor), list(_lines(sys._getframe()))
            is_alike = before is not None and before.shape == tensor.shape
            alters = is_alike and not np.array_equal(sketch(to_array(before)), own)
            place, writes = (self._scopes[-1], frozenset(lines)), alters and tensor is first
            if writes:
                self._writers[storage_id(tensor)] = len(self._seen)
            self._places[tensor] = len(self._seen)
            self._seen.append(
                CallResult(
                    name.strip("_"), *place, kind, own, _source(lines), reads, alters, writes
                )
            )
        return result

    def _place_of(self, tensor: torch.Tensor) -> int:
        """One that was written to through a view counts as another result of that write."""
        own: int = self._places[tensor]
        if (writer := self._writers.get(storage_id(tensor), -1)) <= own:
            return own
        kind, now = _described(tensor)
        self._places[tensor] = at = len(self._seen)
        is_changed = not np.array_equal(now, self._seen[own].sketch)
        call = self._seen[writer if is_changed else own]
        self._seen.append(replace(call, kind=kind, sketch=now, reads=(own, writer)))
        for read in (own, writer):
            self._readers.setdefault(read, []).append(at)
        return at
