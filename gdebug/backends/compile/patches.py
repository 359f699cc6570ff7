"""What the user's process has changed in libraries and in Dynamo's rules, which the worker's own
imports would not have: replaced functions, hooks on all modules, `allow_in_graph` and the like."""

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from gdebug.backends.compile.private import state
from gdebug.backends.compile.users_code import is_users

_ALWAYS = (torch, torch.nn.functional, torch.Tensor)
_ABSENT = object()
_disabled = cache(state.disabled)
"""Another wrapper in each call would fail Dynamo's guards."""


@dataclass(frozen=True)
class Patches:
    replaced: list[tuple[Any, str, Any]] = field(default_factory=list)
    """A library's class or module, a name in it, and what is there."""
    disabled: list[tuple[Any, str, bool]] = field(default_factory=list)
    """A library's own function under `torch.compiler.disable`, and whether that is recursive."""
    rules: list[tuple[Any, str]] = field(default_factory=list)

    @staticmethod
    def around(
        modules: Iterable[torch.nn.Module], imported: Iterable[Any], own: Iterable[Any]
    ) -> "Patches":
        """Of the libraries that a model uses. `own` are the user's functions and classes."""
        classes = dict.fromkeys(base for part in modules for base in type(part).__mro__)
        homes = [sys.modules.get(kind.__module__) for kind in classes]
        found = Patches(state.global_hooks(), [], state.rules_for(own))
        owners: list[Any] = [*classes, *filter(None, homes), *imported, *_ALWAYS]
        for owner in dict.fromkeys(owners):
            home = owner.__module__ if isinstance(owner, type) else owner.__name__
            if not is_users(home) and _package(home) not in sys.stdlib_module_names:
                found._search(owner, _package(home))
        return found

    def _search(self, owner: Any, package: str) -> None:
        members = dict(vars(owner))
        self.rules.extend(state.rules_for(members.values()))
        for name, item in members.items():
            inner, is_recursive = state.under_disable(item)
            if _is_foreign(inner, package, isinstance(owner, type)):
                self.replaced.append((owner, name, item))
            elif inner is not item:
                self.disabled.append((owner, name, is_recursive))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.ruled(self.rules))
            for owner, name, item in self.replaced:
                stack.enter_context(_replacing(owner, name, item))
            for owner, name, is_recursive in self.disabled:
                item = vars(owner).get(name)
                if item and state.under_disable(item)[0] is item:
                    stack.enter_context(_replacing(owner, name, _disabled(item, is_recursive)))
            yield


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


def _is_foreign(item: Any, package: str, is_method: bool) -> bool:
    """Whether it is the user's function or, as a method, one that another library defines."""
    item = item.__func__ if type(item) in (staticmethod, classmethod) else item
    if type(item) is not types.FunctionType:
        return False
    if is_written_by_user(item):
        return True
    is_named = getattr(sys.modules.get(item.__module__), item.__qualname__, None) is item
    return is_method and is_named and _package(item.__module__) not in (package, "torch", "gdebug")


def is_written_by_user(function: types.FunctionType) -> bool:
    """`functools.wraps` gives it the module of what it wraps, so its globals tell."""
    home = sys.modules.get(name := function.__globals__.get("__name__", ""))
    return is_users(name) and (home is not None or is_users(function.__module__))


@contextlib.contextmanager
def _replacing(owner: Any, name: str, item: Any) -> Iterator[None]:
    old = vars(owner).get(name, _ABSENT)
    setattr(owner, name, item)
    try:
        yield
    finally:
        delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
