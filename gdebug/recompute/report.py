"""A step's options and its plan, as plain data and as a table."""

from typing import Any

from gdebug.backend.planner import Plan
from gdebug.errors import SetupError
from gdebug.recompute.cards.iteration import present_footprint
from gdebug.recompute.options import config_text, options_of
from gdebug.recompute.step import PlannedStep
from gdebug.tables import Row, Table, format_bytes, format_flops


def figures(step: PlannedStep, with_peaks: bool) -> dict[str, Any]:
    """All that needs no further look at the model."""
    names = ("id", "count", "chosen", "enabled", "strategy", "saved_bytes", "stated_bytes", "flops")
    options = [
        {name: getattr(option, name) for name in names}
        | {
            "peak_change": option.peak_change if with_peaks else None,
            "occurrences": [
                {name: getattr(o, name) for name in ("name", "scope", "saved_bytes", "flops")}
                | {"enabled": o.name in step.plan}
                for o in option.occurrences
            ],
        }
        for option in options_of(lambda: step)
    ]
    price = step.planner.price(step.plan)
    return {
        "options": options,
        "plan": sorted(step.plan),
        "config": config_text(step),
        "level": step.level,
        "peak_bytes": price.peak_bytes,
        "unplanned_peak_bytes": step.planner.price(Plan()).peak_bytes,
        "extra_flops": price.extra_flops,
        "step_flops": sum(node.flops for node in step.under(Plan()).nodes),
        "footprint": present_footprint(step).to_dict(),
    }


def full_figures(step: PlannedStep) -> dict[str, Any]:
    """With each option's formula, which takes another recording."""
    try:
        found = figures(step, with_peaks=True)
    except SetupError:  # a file holds only the plans that had been built
        found = figures(step, with_peaks=False)
    for entry, option in zip(found["options"], options_of(lambda: step), strict=True):
        entry["formula"] = option.formula
    return found


def options_table(step: PlannedStep) -> Table:
    found, others = full_figures(step), ("saved_bytes", "flops", "peak_change", "formula")
    rows = [
        Row((o["id"], f"{o['chosen']} of {o['count']}", *(o[name] for name in others)))
        for o in found["options"]
    ]
    peak, before = (format_bytes(found[key]) for key in ("peak_bytes", "unplanned_peak_bytes"))
    share = found["extra_flops"] / max(found["step_flops"], 1)
    is_stated = any(option["stated_bytes"] is not None for option in found["options"])
    return Table(
        f"Predicted peak: {peak}"
        + (f", from {before}, for {share:.1%} more FLOPs" if step.plan else ""),
        (
            "option",
            "on",
            "saves",
            "costs",
            "peak",
            "runtime states" if is_stated else "bytes saved",
        ),
        rows,
        {"saves": format_bytes, "peak": format_bytes, "costs": format_flops},
        str(present_footprint(step)).splitlines(),
    )
