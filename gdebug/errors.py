"""The errors that gdebug raises. Each says what was wrong, where, and what to try."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes for the characters that a terminal would obey, or could not encode."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class GdebugError(Exception):
    """The base of every error that gdebug raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(GdebugError):
    """The model cannot be read or exported."""


class InputError(GdebugError):
    """The inputs do not fit the model."""


class UsageError(GdebugError):
    """An argument, a name or a call is not valid here."""


class BudgetError(UsageError):
    """No recompute plan fits. `lowest_bytes` is the lowest peak that one reaches."""

    def __init__(self, message: str, lowest_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_bytes = lowest_bytes


class SetupError(GdebugError):
    """A runtime, a device or a program is not installed."""


class StorageError(GdebugError):
    """A file cannot be written."""


class OptimizerError(GdebugError):
    """The optimizer or the runtime refused the model."""


class RunError(GdebugError):
    """A kernel failed while the model ran."""


class SavedTensorError(RunError, RuntimeError):
    """Under a recompute plan, a tensor that the backward pass needs was written to or freed."""


class CrashError(GdebugError):
    """The runtime's process died. The next call starts a new one."""


class KilledError(CrashError):
    """The runtime's process was ended from outside, which says nothing about the model."""


class Cancelled(GdebugError):
    """The work was stopped before it finished."""


CLOSED = "This session is closed. Call gdebug.debug again to open a new one."


def suggestion(name: object, known: Iterable[str]) -> str:
    """' Did you mean …?' with the known names nearest to `name`, or '' if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    wanted = str(name).casefold()
    near = get_close_matches(wanted, by_folded, n=3, cutoff=0.65)
    near = near or [folded for folded in by_folded if wanted and wanted in folded][:3]
    return f" Did you mean {' or '.join(by_folded[n] for n in near)}?" if near else ""
