"""A tuning, and the nodes that stay in float32, as the page reads them."""

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.optimized import PRECISION
from gdebug.engine.snapshot import Snapshot
from gdebug.tuning.result import Tuning, words_for
from gdebug.ui.protocol.state import LoweringDoc
from gdebug.ui.protocol.tuning import TuneDoc


def tune_document(found: Tuning) -> TuneDoc:
    return {
        "ok": found.ok,
        "finding": found.finding,
        "warnings": list(found.warnings),
        "precision": found.precision,
        "metric": found.metric,
        "limit": found.limit,
        "floatSeconds": found.float_seconds,
        "floatBytes": found.float_bytes,
        "plans": [
            {
                "error": plan.error,
                "seconds": plan.seconds,
                "bytes": plan.nbytes,
                "kept": len(plan.block),
                "settings": words_for(plan),
                "isChecked": plan.is_checked,
                "isChosen": found.ok and plan == found.plan,
            }
            for plan in found.frontier
        ],
        "layerMetric": found.layer_metric,
        "layers": [
            {"name": layer.name, "op": layer.op, "effect": layer.effect, "nodes": list(layer.nodes)}
            for layer in found.layers
        ],
        "overflows": [
            {"value": each.value, "node": each.node, "largest": each.largest}
            for each in found.overflows
        ],
        "code": found.code,
    }


def lowering_document(now: Snapshot) -> LoweringDoc | None:
    """None unless the precision stage is on."""
    if not any(stage.name == PRECISION for stage in now.subject.stages):
        return None
    options, can = now.base.options.to_dict(), now.can.tune
    if isinstance(can, Unavailable):  # a saved session knows only the nodes that were named
        blocked = frozenset(options["block"]).intersection(now.exported.graph.by_name)
    else:
        blocked = can.blocked(now.base)
    stored = now.results.latest(now.config).get(("tune", "optimized"))
    plans = stored.value.frontier if stored else ()
    applied = (at for at, plan in enumerate(plans) if plan.options.items() <= options.items())
    return {"blocked": sorted(blocked), "plan": next(applied, None)}
