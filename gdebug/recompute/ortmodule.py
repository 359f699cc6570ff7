"""Handing a plan to ORTModule, which builds its own graph with settings of its own."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gdebug.backend.planner import Plan
from gdebug.recompute.runtime_planner import WITHIN_LAYERS
from gdebug.recompute.step import PlannedStep

LEVEL_VARIABLE, CONFIG_VARIABLE = "ORTMODULE_MEMORY_OPT_LEVEL", "ORTMODULE_MEMORY_OPT_CONFIG"
_SETTINGS = {"shapes": "dynamic", "level": "all", "order": "memory_efficient"}
_CAST_SETTINGS = {"cast_strategy": "FLOOD_FILL", "cast_level": 1}
"""As onnxruntime-training 1.19.2 has them. No variable changes any of these."""


class Environment(dict[str, str]):
    """Environment variables. `caveats` say why ORTModule may not arrive at the same plan."""

    def __init__(self, variables: Mapping[str, str], caveats: Sequence[str]) -> None:
        super().__init__(variables)
        self.caveats = caveats

    def comments(self) -> list[str]:
        return [f"# {line}" for caveat in self.caveats for line in textwrap.wrap(caveat, 90)]

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.comments()])


def environment(step: PlannedStep, level: int, path: str) -> Environment:
    variables = {LEVEL_VARIABLE: str(level)} | ({} if level else {CONFIG_VARIABLE: path})
    caveats = list(_other_settings(step)) if step.plan else []
    if caveats and not level:
        caveats.append("Its graph may then lack an id of this plan, which it skips without a word.")
    return Environment(variables, caveats if level else [*caveats, *_lost_in_a_list(step.plan)])


def _other_settings(step: PlannedStep) -> Iterator[str]:
    ours = step.config.options.to_dict()
    theirs = _SETTINGS | (_CAST_SETTINGS if ours["precision"] else {})
    for name, value in theirs.items():
        if ours[name] != value:
            yield f"ORTModule has {name}={value!r}, and this plan is for {name}={ours[name]!r}."
    if ours["shapes"] == "dynamic" and not step.under(Plan()).dims:
        yield "ORTModule makes every axis of the inputs dynamic, and here none is: give dims=."
    if "ComputeOptimizer" in step.config.disabled:
        yield (
            "ORTModule runs the pass ComputeOptimizer, which is off here: enable it, or set "
            "ORTMODULE_ENABLE_COMPUTE_OPTIMIZER=0 there."
        )


def _lost_in_a_list(plan: Plan) -> Iterator[str]:
    if WITHIN_LAYERS in plan:
        yield "This plan ends at the bounds of each layer. A list for ORTModule reaches past them."
    ids = Counter(entry.rpartition(":")[0] for entry in plan - {WITHIN_LAYERS})
    for id in sorted(id for id, count in ids.items() if count > 1):
        yield f'ORTModule takes one strategy for "{id}", the last in the list. This plan has two.'
