"""The keys by which an installed plan knows an op: its module, its name and its occurrence."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.aten.shapes import FORM, Form
from gdebug.backends.aten.training.runtime.repeats import _describe
from gdebug.graph.model import Graph

_KEY = "gdebug_key"


class KeyCounter:
    """Counts the ops of a recording as the tape counts them in training."""

    def __init__(self) -> None:
        self._modules: list[str] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._keyed: list[tuple[Any, str, str, int]] = []
        self._is_counting = True

    def follow(self, model: torch.nn.Module) -> None:
        """The model must be borrowed, so that it gets its own `forward` back."""
        for name, part in model.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                within = functools.partial(self._within, name, part.forward)
                part.forward = functools.update_wrapper(within, part.forward)

    def _within(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._modules.append(name)
        try:
            return forward(*args, **kwargs)
        finally:
            self._modules.pop()

    @property
    def is_inside(self) -> bool:
        """Whether a plan would see what runs now. It does not see the loss."""
        return bool(self._modules) and self._modules[0] == "" and self._is_counting

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_counting = self._is_counting, False
        try:
            yield
        finally:
            self._is_counting = before

    def count(self, op: Any, node: Any, can_repeat: bool) -> None:
        """The key goes into `node.meta` at the end."""
        if self.is_inside:
            place = self._modules[-1], _describe(op)[0]
            self._counts[place] += 1
            if can_repeat:
                self._keyed.append((node, *place, self._counts[place]))

    def end(self) -> None:
        for node, module, op, call in self._keyed:
            total = self._counts[module, op]
            node.meta[_KEY] = module, op, f":{call}/{total}" * (total > 1)


def _key(meta: Mapping[str, Any], result: int) -> tuple[str, str]:
    module, op, place = meta[_KEY]
    return module, f"{op}.{result}{place}" if result else f"{op}{place}"


def key_of(meta: Mapping[str, Any], result: int) -> tuple[str, str] | None:
    """None if a plan cannot name that op."""
    return _key(meta, result) if _KEY in meta else None


def keys_of(graph: Graph) -> dict[str, tuple[str, str]]:
    """value → its module and key"""
    program: AtenProgram = graph.program
    return {
        name: _key(step.meta, at)
        for step in (program.steps[node.name] for node in graph.nodes)
        if _KEY in step.meta
        for at, name in enumerate(step.results)
        if graph.bases[name] == name
    }


def bytes_by_key(graph: fx.Graph) -> dict[tuple[str, str], int]:
    found = {}
    for node in (node for node in graph.nodes if _KEY in node.meta):
        forms = node.meta[FORM]
        for at, form in enumerate(forms if isinstance(forms, tuple) else [forms]):
            if isinstance(form, Form):
                found[_key(node.meta, at)] = form.nbytes
    return found
