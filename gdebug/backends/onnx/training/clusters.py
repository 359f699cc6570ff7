"""The memory optimizer's offers, and the plan that ORTModule would read from the environment."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from gdebug.backend.planner import Cluster
from gdebug.errors import UsageError
from gdebug.graph.sizes import evaluate
from gdebug.recompute.ortmodule import CONFIG_VARIABLE as CONFIG
from gdebug.recompute.ortmodule import LEVEL_VARIABLE as LEVEL


def read_clusters(found: Mapping[str, tuple[str, int]], dims: Mapping[str, int]) -> list[Cluster]:
    """A key lists the plans that save something only together. Each is an option of its own."""
    clusters: dict[tuple[str, int], Cluster] = {}
    for plans, (expression, count) in sorted(found.items(), key=lambda pair: pair[0].count(",")):
        size, formula = _saving(expression, dims) if "," not in plans else (0, "0")
        for name, strategy, _ in (plan.split(":") for plan in plans.split(",")):
            cluster = Cluster(name, int(strategy), count, size, formula)
            clusters.setdefault((name, cluster.strategy), cluster)
    return list(clusters.values())


def _saving(expression: str, dims: Mapping[str, int]) -> tuple[int | None, str]:
    """From terms such as `((batch)*(32)) * 4 * 0.500000`: a shape, an item size and a share."""
    terms: Counter[tuple[str, ...]] = Counter()
    total: int | None = 0
    for shape, size, share in re.findall(r"\(+(?!0\))(.*?)\)+ \* (\d+) \* ([\d.]+)", expression):
        factor, symbols = int(size) * float(share), []
        for dim in shape.rpartition("+ (")[2].lstrip("(").split(")*("):
            factor *= int(dim) if dim.isdigit() else 1
            symbols += [] if dim.isdigit() else [dim]
        terms[tuple(symbols)] += round(factor)
    for names, factor in terms.items():
        count = evaluate("*".join(f"({name})" for name in names) or "1", dims)
        total = None if total is None or count is None else total + count * factor
    return total, " + ".join(" × ".join([*s, str(factor)]) for s, factor in terms.items()) or "0"


def plan_from_environment() -> tuple[str, int, str]:
    return *_read_variables(), f"{LEVEL} or {CONFIG}"


def _read_variables() -> tuple[str, int]:
    """The configuration and the level. The first is a JSON file, or the text itself."""
    level, config = os.environ.get(LEVEL, "").strip() or "0", os.environ.get(CONFIG, "").strip()
    if level not in ("0", "1", "2"):
        raise UsageError(f'{LEVEL} is "{level}". It is 0, 1 or 2.')
    if level != "0" or not config:
        return "", int(level)
    if not os.path.isfile(config) and "+" in config:
        return config, 0
    try:
        return ",".join(json.loads(Path(config).read_bytes())), 0
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f'{CONFIG} names {config}, which is no JSON list such as ["Gelu+:1:-1"]: {error}'
        ) from None
