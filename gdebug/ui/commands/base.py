"""How a command is declared, and what all groups of them share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

import msgspec

from gdebug.errors import UsageError
from gdebug.ui.presenter import Presenter
from gdebug.ui.variables import metric_named, samples_named

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Command:
    arguments: type[msgspec.Struct]
    result: Any
    label: str | None = None
    """What the page shows while it runs."""
    is_queued: bool = True
    cancel_on_change: bool = False
    changes_config: bool = False
    """It cancels the jobs that a change would, without waiting for its turn."""
    touches_model: bool = True
    may_export: bool = False


COMMANDS: dict[str, Command] = {}


def command(label: str | None = None, **traits: bool) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        hints, (_, *parameters) = (
            get_type_hints(method),
            inspect.signature(method).parameters.values(),
        )
        fields: list[Any] = [
            (p.name, hints[p.name], *([] if p.default is p.empty else [p.default]))
            for p in parameters
        ]
        name = f"{method.__name__.capitalize()}Arguments"
        arguments = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        COMMANDS[method.__name__] = Command(arguments, hints["return"], label, **traits)
        return method

    return register


class CommandGroup:
    def __init__(self, presenter: Presenter) -> None:
        self._page, self._engine = presenter, presenter.engine

    def _stored(self, name: str, graph: str) -> Any:
        found = self._engine.results.latest(self._engine.snapshot().config).get((name, graph))
        if found is None:
            raise UsageError(f"There is no {name} result for this setting yet.")
        return found.value

    def _change(self, change: Callable[[], object]) -> None:
        """Asking for it has cancelled a redraw, which a refusal must not leave undone."""
        try:
            change()
        except Exception:
            if (status := self._page.documents.get("status")) and status.get("stopped"):
                self._page.refresh()
            raise


def judged_by(samples: str, metric: str, limit: str) -> dict[str, Any]:
    """The arguments that these fields of the page stand for."""
    try:
        bound = float(limit) if limit.strip() else None
    except ValueError:
        raise UsageError("A limit is a number such as 0.05.") from None
    return {"samples": samples_named(samples), "metric": metric_named(metric), "limit": bound}
