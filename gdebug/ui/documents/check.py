"""A report on many inputs, as its panel reads it."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from gdebug.check.report import CheckReport, CheckRow
from gdebug.ui.protocol.check import CheckDoc, SpreadBarDoc

_MOST_ROWS = 500
_BARS = 24


def check_document(report: CheckReport) -> CheckDoc:
    rows = report.rows
    worst = sorted(range(len(rows)), key=lambda at: rows[at].rank, reverse=True)[:_MOST_ROWS]
    finite = [row.error for row in rows if math.isfinite(row.error)]
    return {
        "ok": report.ok,
        "isSure": not (report.skipped or report.warnings),
        "headline": report.headline,
        "metric": report.metric,
        "limit": report.limit,
        "skipped": report.skipped,
        "notes": [*report.warnings[2:], *report.notes],
        "count": len(rows),
        "rows": [
            {
                "index": at,
                "name": row.name,
                "ok": row.ok,
                "checked": row.checked,
                "error": row.error if row.checked else None,
                "cause": row.cause,
                "notes": list(row.notes),
                "hasInputs": row.has_inputs,
            }
            for at in sorted(worst)
            for row in [rows[at]]
        ],
        "spread": _spread(
            [row for row in rows if row.verdict in ("agrees", "wrong")], report.limit
        ),
        "median": statistics.median(finite) if finite else None,
    }


def _spread(rows: Sequence[CheckRow], limit: float | None) -> list[SpreadBarDoc]:
    def bar(low: float, high: float, inside: Sequence[CheckRow]) -> SpreadBarDoc:
        right = sum(row.ok for row in inside)
        return {"low": low, "high": high, "right": right, "wrong": len(inside) - right}

    exact = [row for row in rows if row.error <= 0]
    endless = [row for row in rows if not row.error < math.inf]
    scaled = [row for row in rows if 0 < row.error < math.inf]
    bars = []
    if scaled:
        ends = [row.error for row in scaled] + ([limit] if limit and limit < math.inf else [])
        low, high = (max(-300, min(300, math.log10(end))) for end in (min(ends), max(ends)))
        edges = np.logspace(math.floor(low), math.floor(high) + 1, _BARS + 1).tolist()
        places = np.searchsorted(edges[1:-1], [row.error for row in scaled], "right")
        bars = [
            bar(edges[at], edges[at + 1], [scaled[i] for i in np.flatnonzero(places == at)])
            for at in range(_BARS)
        ]
    before = [bar(0.0, 0.0, exact)] if exact else []
    return [*before, *bars, *([bar(math.inf, math.inf, endless)] if endless else [])]
