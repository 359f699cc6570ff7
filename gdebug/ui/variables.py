"""The notebook's variables that the page's fields can name: samples and functions.

They are told by their types alone, so listing them runs none of the user's code. A field's text is
looked up, and never evaluated.
"""

import os
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from IPython.core.getipython import get_ipython

from gdebug.errors import UsageError, suggestion
from gdebug.flags import unquoted
from gdebug.ui.protocol.state import VariablesDoc
from gdebug.verdicts.criterion import METRICS

_MOST_NAMES, _MOST_ITEMS = 50, 16
_ARRAYS = {"Tensor", "ndarray"}
_SOURCES = {"DataLoader", "Dataset", "IterableDataset"}


def _variables() -> dict[str, Any]:
    shell: Any = get_ipython()
    if shell is None:
        return {}
    items, hidden = list(shell.user_ns.items()), shell.user_ns_hidden
    return {n: it for n, it in items if not n.startswith("_") and hidden.get(n, hidden) is not it}


def _is_a(value: Any, kinds: set[str]) -> bool:
    return any(kind.__name__ in kinds for kind in type(value).__mro__)


def _is_input(value: Any, depth: int = 2) -> bool:
    if _is_a(value, _ARRAYS | {"BatchEncoding", "BatchFeature"}):
        return True
    if type(value) is dict:
        value = tuple(value.values()) if len(value) <= 16 * _MOST_ITEMS else ()
    is_nest = depth > 0 and type(value) in (tuple, list)
    return is_nest and any(_is_input(item, depth - 1) for item in value[:_MOST_ITEMS])


def _is_samples(value: Any) -> bool:
    return _is_a(value, _SOURCES) or (type(value) is list and _is_input(value[:1], depth=3))


def _takes(value: Any, count: int) -> bool:
    """Whether it is a function of the notebook's own that needs this many arguments."""
    if type(value) is not FunctionType or value.__module__ != "__main__":
        return False
    return bool(value.__code__.co_argcount - len(value.__defaults__ or ()) == count)


def variables_document() -> VariablesDoc:
    """Of each kind, the latest first."""
    variables = _variables()

    def names(fits: Callable[[Any], bool]) -> list[str]:
        return [name for name, value in reversed(variables.items()) if fits(value)][:_MOST_NAMES]

    return {
        "samples": names(_is_samples),
        "metrics": [name for name in names(lambda it: _takes(it, 2)) if name not in METRICS],
        "losses": names(lambda value: _takes(value, 1)),
    }


def samples_named(text: str) -> Any:
    """A variable's value, or else the text as a path. None for no text."""
    text, variables = text.strip(), _variables()
    if not text.isidentifier():
        return unquoted(text) or None
    if not os.path.exists(text):
        return _value_of(text, variables, ", and there is no such file or folder")
    return variables[text] if _is_samples(variables.get(text)) else text


def metric_named(text: str) -> Any:
    """One of gdebug's own, or else a function of the notebook. None for no text."""
    return function_named(text) if text and text not in METRICS else text or None


def function_named(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = _value_of(name, _variables())
    if not callable(found):
        raise UsageError(f'"{name}" is no function any more, but {type(found).__name__}.')
    return found


def redefined(function: Any) -> Any:
    """What a function of the notebook is now, since its cell may have run again."""
    now = _variables().get(function.__name__) if _takes(function, 2) else None
    return now if _takes(now, 2) and "<locals>" not in function.__qualname__ else function


def _value_of(name: str, variables: Mapping[str, Any], besides: str = "") -> Any:
    if name not in variables:
        raise UsageError(
            f'"{name}" is not a name in this notebook{besides}.{suggestion(name, variables)}'
        )
    if variables[name] is None:
        raise UsageError(f'"{name}" is None.')
    return variables[name]
