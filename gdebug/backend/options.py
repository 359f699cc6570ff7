"""How a backend declares its settings.

A backend subclasses `Options` with one `option(...)` field for each. Validation, the session's
`settings`, the flags of the magic and the command, and the page's controls all come from those.
"""

import ast
import dataclasses
import json
import os
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Literal, Self, TypeVar

from gdebug.backend.request import OpenRequest
from gdebug.errors import UsageError

Setting = TypeVar("Setting")
_PRECISIONS = {
    **dict.fromkeys(("None", "fp32", "float32")),
    **dict.fromkeys(("fp16", "float16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


class Pairs(tuple[tuple[str, str], ...]):
    """A mapping from text to text that can be part of a key."""

    def __str__(self) -> str:
        text = ", ".join(f"{key}={value}" for key, value in self)
        with suppress(UsageError):
            if pairs_from("", text) == self:
                return text
        return json.dumps(dict(self))


@dataclass(frozen=True)
class Option:
    default: Any
    label: str
    help: str
    choices: tuple[str, ...] = ()
    """Where they are fixed. `BackendInfo.choices` has those that depend on the installation."""
    parse: Callable[[Any], Any] | None = None
    """From what a user gives, as a value or as text. The default goes by the type of `default`."""
    group: str | None = ""
    """The heading of its control beside the passes; '' for the header, None for no control."""
    none_is: str = ""
    """The choice that stands for None."""
    empty_is: str = "none"
    """What its box on the page reads while it is empty."""
    takes_samples: bool = False
    """Its box on the page takes the name of one of the notebook's variables too."""
    is_shared: bool = False
    """The other mode of the same target begins with its value."""
    advice: str = ""
    """For a user who gives it to a backend that lacks it."""
    drops_plan: bool = False
    """Another value gives a training step other ops, which the recompute plan does not name."""
    is_for_device: bool = False
    """Another device begins with its default again."""

    @property
    def kind(self) -> Literal["flag", "names", "pairs", "text", "choice"]:
        if isinstance(self.default, Pairs):
            return "pairs"
        if self.default is None and not self.choices:
            return "text"
        if isinstance(self.default, bool):
            return "flag"
        return "names" if isinstance(self.default, frozenset) else "choice"

    def read(self, name: str, given: Any) -> Any:
        """The value in the type that `Options` holds, or an error that lists the choices."""
        if self.parse is not None:
            return self.parse(given)
        if self.kind == "flag":
            return _flag(name, given)
        if self.kind == "pairs":
            return pairs_from(name, given)
        if self.kind == "names":
            return names_from(given)
        text = str(getattr(given, "name", given))
        found = next((c for c in self.choices if c.lower() == text.lower()), None)
        if self.choices and found is None:
            raise UsageError(f"{name} is one of {', '.join(self.choices)}, not {given!r}.")
        return type(self.default)(found or text)


def option(default: Setting, label: str, help: str, **more: Any) -> Setting:
    """A field of an `Options` class. `more` are the other fields of `Option`."""
    declared = Option(default, label, help, **more)
    return dataclasses.field(default=default, metadata={Option: declared})


@dataclass(frozen=True)
class Options:
    """The settings of one backend. Its module imports no framework, so any process can read it."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {field.name: field.metadata[Option] for field in dataclasses.fields(cls)}

    @classmethod
    def accepts(cls, request: OpenRequest) -> bool:
        """Whether the backend takes this kind of model, and so is offered for it."""
        return True

    @classmethod
    def defaults(cls, request: OpenRequest) -> Self:
        return cls()

    def for_attribution(self) -> Self:
        """The cheapest options that give the same nodes."""
        return self

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """With these values, which have been read."""
        return replace(self, **changes)

    def variant(self) -> Hashable:
        """Each has a recompute plan of its own, and the settings that `updated` resets."""
        return tuple(getattr(self, name) for name, o in self.declared().items() if o.drops_plan)

    def applies(self, name: str) -> bool:
        """Whether a setting means anything beside the others, and so gets a control."""
        return True

    def untuned(self) -> Self:
        """With the defaults for all that `tune` chooses."""
        return self

    def to_dict(self) -> dict[str, Any]:
        plain: dict[type, Any] = {frozenset: sorted, Pairs: dict}
        return {n: plain.get(type(v), lambda same: same)(v) for n, v in vars(self).items()}


def _flag(name: str, given: Any) -> bool:
    if isinstance(given, str) and given.lower() not in ("true", "false"):
        raise UsageError(f"{name} is True or False, not {given!r}.")
    return given.lower() == "true" if isinstance(given, str) else bool(given)


def names_from(given: Any) -> frozenset[str]:
    """From a collection of names, or from text that lists them with commas."""
    listed = given.split(",") if isinstance(given, str) else () if given is None else given
    if not isinstance(listed, Collection) and hasattr(listed, "__iter__"):
        listed = list(listed)
    if not isinstance(listed, Collection) or not all(isinstance(name, str) for name in listed):
        raise UsageError(f"Give names as text, or as a list of texts, not {given!r}.")
    return frozenset(filter(None, map(str.strip, listed)))


def pairs_from(name: str, given: Any) -> Pairs:
    """From a mapping, from its literal, or from texts such as `a=1,b=2`."""
    if given is None or isinstance(given, Pairs):
        return given or Pairs()
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
        given = {key: value for text in texts for key, value in _entries(name, text).items()}
    if not isinstance(given, Mapping) or not all(key and isinstance(key, str) for key in given):
        raise UsageError(f'{name} takes values by name, as {{"key": "value"}}, not {given!r}.')

    def text(value: Any) -> str:
        with suppress(TypeError, ValueError):
            if isinstance(value, Mapping):
                return json.dumps(value)
        if not isinstance(value, str | Number | os.PathLike):
            raise UsageError(f"A value of {name} is text, a number or a mapping, not {value!r}.")
        return str(value)

    return Pairs(sorted((key, text(value)) for key, value in given.items()))


def _entries(name: str, text: str) -> Mapping[str, Any]:
    """A value may hold commas, as long as no `key=` follows them."""
    for read in (json.loads, ast.literal_eval) if text.lstrip().startswith("{") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(found := read(text.strip()), dict):
                return found
    entries = [entry.partition("=") for entry in re.split(r",(?=\s*[\w.]+\s*=)", text)]
    if text.strip() and not all(
        sign and re.fullmatch(r"[\w.]+", k.strip()) for k, sign, _ in entries
    ):
        raise UsageError(f'"{text}" is no setting of {name}. Write it as key=value,key=value.')
    return {key.strip(): value.strip() for key, sign, value in entries if sign}


def float_precision(given: Any) -> str | None:
    text = str(given).removeprefix("torch.")
    if text not in _PRECISIONS:
        raise UsageError(f'precision= is "fp16", "bf16" or None, not {text!r}.')
    return _PRECISIONS[text]
