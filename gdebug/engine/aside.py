"""What another precision, card or number of ranks takes from the user, kept for their return."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gdebug.backend.config import Config, Mode
from gdebug.backend.planner import Plan


@dataclass(frozen=True)
class _Kept:
    options: Mapping[str, Any]
    plan: Plan
    level: int


def _variant(config: Config) -> tuple[Mode, Hashable]:
    return config.mode, config.options.variant()


class Aside:
    """`given` are the settings that the user names in a change. Those never come back."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Mode, Hashable], _Kept] = {}

    def brought_back(self, old: Config, new: Config, given: Collection[str]) -> Config:
        if (kept := self._kept.get(_variant(new))) is None or _variant(new) == _variant(old):
            return new
        options = replace(new.options, **_without(kept.options, given))
        return replace(new, options=options, recompute=kept.plan, recompute_level=kept.level)

    def note(self, old: Config, new: Config, given: Collection[str]) -> None:
        """Of a change that has taken effect."""
        reset = {
            name: getattr(old.options, name)
            for name, option in old.options.declared().items()
            if getattr(old.options, name) != getattr(new.options, name) and not option.is_for_device
        }
        kept = self._kept | {_variant(old): _Kept(reset, old.recompute, old.recompute_level)}
        self._kept = {
            variant: replace(each, options=_without(each.options, given))
            for variant, each in kept.items()
            if variant != _variant(new)
        }

    def has_plan_for(self, config: Config) -> bool:
        """Whether it has no recompute plan, but its mode had one."""
        plans = (each.plan for (mode, _), each in self._kept.items() if mode == config.mode)
        return not config.recompute and any(plans)


def _without(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
