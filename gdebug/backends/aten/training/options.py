"""The settings of a training step on the torch target. It casts as autocast does."""

from dataclasses import dataclass
from typing import Any

from gdebug.backend.options import option
from gdebug.backends.aten.options import AtenOptions
from gdebug.errors import UsageError

_MOST_RANKS = 1 << 16


def _card(given: Any) -> str | None:
    if str(given) not in ("None", "device", "cuda"):
        raise UsageError(f'plan_for= is "cuda" or None, not {given!r}.')
    return "cuda" if str(given) == "cuda" else None


def _ranks(given: Any) -> int:
    text = "1" if given is None else str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 0 < int(text) <= _MOST_RANKS):
        raise UsageError(f"world_size= is a whole number from 1 to {_MOST_RANKS}, not {given!r}.")
    return int(text)


@dataclass(frozen=True)
class AtenTrainingOptions(AtenOptions):
    plan_for: str | None = option(
        None,
        "Plan for",
        "cuda: predict the step of a card that this machine need not have",
        choices=("device", "cuda"),
        parse=_card,
        none_is="device",
        drops_plan=True,
    )
    world_size: int = option(
        1,
        "Ranks",
        "shard the model over this many ranks, and show the step of one",
        choices=tuple(str(1 << power) for power in range(9)),
        parse=_ranks,
        drops_plan=True,
    )


OPTIONS = AtenTrainingOptions
