"""The recompute plan, as the page reads it."""

import json
import textwrap

import msgspec

from gdebug.backend.planner import Plan
from gdebug.errors import UsageError
from gdebug.recompute.api import Recompute, view_of
from gdebug.recompute.budget_planner import BudgetPlanner
from gdebug.recompute.cards.iteration import OPTIMIZERS, present_footprint
from gdebug.recompute.report import figures
from gdebug.recompute.step import PlannedStep
from gdebug.tables import plain
from gdebug.ui.protocol.recompute import RecomputeDoc


def recompute_document(step: PlannedStep) -> RecomputeDoc:
    planner, recompute = step.planner, view_of(step)
    document = figures(step, with_peaks=planner.is_quick)
    for entry, option in zip(document["options"], recompute, strict=True):
        entry |= {} if planner.can_pick else {"formula": option.formula}
    graph = step.under(Plan() if planner.can_pick else recompute.plan)
    makers, curve = graph.producers, planner.curve(recompute.plan)
    for occurrence in (o for option in document["options"] for o in option["occurrences"]):
        occurrence["node"] = maker.name if (maker := makers.get(occurrence["name"])) else None
    document["isPlanned"] = bool(document.pop("plan"))
    document |= {
        "levels": list(planner.strategies),
        "canPick": planner.can_pick,
        "optimizers": [
            n for n, states in OPTIMIZERS.items() if states is not None or planner.can_pick
        ],
        "iteration": vars(present_footprint(step).curve),
        "sizes": dict(step.config.dims),
        "curve": vars(curve),
        "baseline": vars(planner.curve(Plan())),
        "code": _code(step, recompute),
    }
    return msgspec.convert(plain(document), RecomputeDoc)


def _code(step: PlannedStep, recompute: Recompute) -> dict[str, str]:
    if not (step.planner.can_pick or isinstance(step.planner, BudgetPlanner)):
        variables = recompute.environment()
        exports = (f"export {name}={text}" for name, text in variables.items())
        return {
            "For ORTModule": "\n".join([*variables.comments(), *exports]),
            "recompute.json": json.dumps(list(filter(None, recompute.config.split(",")))),
        }
    try:
        return {"Train with this plan": recompute.code()}
    except UsageError as error:
        return {"Train with this plan": textwrap.indent(textwrap.fill(str(error)), "# ")}
