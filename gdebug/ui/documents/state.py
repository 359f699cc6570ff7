"""The documents of the header, the pass list and the cursor."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gdebug.backend.optimized import Effect, NearMiss
from gdebug.backend.options import Option, pairs_from
from gdebug.engine.cursor import ActiveRun, Cursor, Selection
from gdebug.engine.engine import Engine
from gdebug.engine.near_misses import without_reason
from gdebug.engine.optimizer import Optimization
from gdebug.engine.snapshot import Snapshot
from gdebug.graph.model import Graph
from gdebug.ui.documents.tracing import tracing_document
from gdebug.ui.documents.tuning import lowering_document
from gdebug.ui.protocol.state import (
    AttributionDoc,
    BreakpointDoc,
    ControlDoc,
    EffectDoc,
    NearMissDoc,
    PassDoc,
    RewriteDoc,
    RunDoc,
    SelectionDoc,
    StateDoc,
)

OUTDATED = (
    "The model's weights have changed. These graphs and results are of the earlier ones: open the "
    "model again for the new."
)
_PLAN_ASIDE = (
    'This step has other ops, and no recompute plan yet. Yours comes back with its "Plan for" and '
    '"Ranks".'
)


def early_state(engine: Engine, now: Snapshot) -> StateDoc:
    """What is known without waiting for the runtime to start."""
    graph, is_module = now.exported.graph, callable(engine.request.model)
    dims = dict(now.base.dims if is_module else ()) | dict(graph.dims)
    axes = _usual_axes(graph) if is_module and engine.request.against is None else {}
    return {
        "title": now.backend.info.title,
        "isPair": engine.request.against is not None,
        "train": now.base.train,
        "canTrain": any(train for _, train in engine.modes),
        "canChooseLoss": is_module and engine.request.loss is None and not engine.has_trained,
        "dims": dims,
        "fixedAxes": {name: size for name, size in axes.items() if name not in dims},
        "controls": [],
        "graphs": ["exported", "optimized"],
        "notices": engine.notices(now)
        + [_PLAN_ASIDE] * engine.aside.has_plan_for(now.base)
        + [OUTDATED] * now.exported.is_outdated(),
        "passes": [],
        "tracing": tracing_document(graph),
        "unavailable": now.can.missing(),
        "needs": None if engine.is_live else "model",
    }


def _usual_axes(graph: Graph) -> dict[str, int]:
    """Told by the first input: token ids, a sequence of vectors, or images."""
    values = (graph.values[name] for name in graph.inputs)
    first = next((value for value in values if value.kind == "input" and value.shape), None)
    if first is None or first.shape is None:
        return {}
    is_float = "float" in (first.dtype or "")
    usual = {3: {"seq": 1}, 4: {"height": 2, "width": 3}} if is_float else {2: {"seq": 1}}
    places = {"batch": 0, **usual.get(len(first.shape), {})}
    return {name: size for name, at in places.items() if isinstance(size := first.shape[at], int)}


def state_document(engine: Engine, now: Snapshot, graphs: Sequence[str]) -> StateDoc:
    state = early_state(engine, now)
    state["isPair"] = any(stage.replaces_model for stage in now.subject.stages)
    state["controls"], state["graphs"] = _controls(engine, now), list(graphs)
    passes = now.passes
    state["lowering"] = lowering_document(now)
    state["passes"] = [
        PassDoc(
            name=info.name,
            stage=info.stage,
            description=info.description,
            inside=info.inside,
            required=info.required,
            enabled=info.name not in now.disabled,
            noReason=without_reason(info, passes),
        )
        for info in passes
    ]
    return state


def _controls(engine: Engine, now: Snapshot) -> list[ControlDoc]:
    config, choices = now.base, dict(now.backend.info.choices())
    choices["target"] = [target for target, train in engine.modes if train == config.train]
    declared = {
        "target": Option("", "Target", "whose graphs are shown"),
        "device": Option("", "Device", "where the model runs"),
        **{name: o for name, o in config.options.declared().items() if o.is_for_device},
        **config.options.declared(),
    }
    if len(choices["target"]) < 2:
        del declared["target"]
    if engine.request.against is not None:
        declared.pop("precision", None)
    values = {"target": config.target, "device": config.device, **config.options.to_dict()}
    return [
        _control(name, option, values[name], choices.get(name, option.choices))
        for name, option in declared.items()
        if option.group is not None and config.options.applies(name)
        if not (option.is_for_device and config.device == "cpu")
    ]


def _control(name: str, option: Option, value: Any, choices: Sequence[str]) -> ControlDoc:
    is_number = type(option.default) is int and not choices
    if option.kind == "pairs":
        value = str(pairs_from(name, value))
    elif isinstance(value, Mapping):
        value = json.dumps(value)
    elif option.kind != "flag":
        value = (
            ", ".join(value)
            if option.kind == "names"
            else option.none_is
            if value is None
            else str(value)
        )
    kind = "names" if option.kind in ("pairs", "text") or is_number else option.kind
    return {
        "name": name,
        "label": option.label,
        "help": option.help,
        "kind": "samples" if option.takes_samples else kind,
        "value": value,
        "placeholder": option.empty_is,
        "choices": list(dict.fromkeys([*choices, value])) if option.kind == "choice" else [],
        "group": option.group or "",
    }


def selection_document(selection: Selection | None) -> SelectionDoc | None:
    if selection is None:
        return None
    return {"graph": selection.graph, "name": selection.name, "origin": selection.origin}


def run_document(active: ActiveRun, now: Snapshot, kept: Iterable[ActiveRun] = ()) -> RunDoc:
    graph = active.graph if active.is_of(now) else None
    others = [run_document(it, now) for it in kept if it is not active and it.is_of(now)]
    return msgspec.convert(active.run.to_dict() | {"graph": graph, "others": others}, RunDoc)


def breakpoints_document(cursor: Cursor, now: Snapshot) -> dict[str, list[BreakpointDoc]] | None:
    """Of the graphs that exist so far. It never waits for the optimizer."""
    if cursor.active is None and not cursor.next_breakpoints:
        return None
    optimized = now.opened.optimizer.peek(now.config)
    graphs = {**(optimized.graphs if optimized else {}), "exported": now.exported.graph}
    found = {}
    for name, graph in graphs.items():
        absent = {str(it): it.placed is None for it in cursor.breakpoints_in(name, graph)}
        found[name] = [BreakpointDoc(text=text, isAbsent=it) for text, it in absent.items()]
    return found


def _effect(effect: Effect | None) -> EffectDoc | None:
    return {"nodes": effect.nodes, "text": str(effect)} if effect else None


def _miss(miss: NearMiss) -> NearMissDoc:
    nodes = [miss.node, *miss.others] if miss.node else []
    return {
        "nodes": nodes,
        "reason": miss.reason,
        "matched": miss.matched,
        "isClose": miss.is_close,
    }


def _rewrites(
    now: Optimization, makers: Mapping[str, str], removers: Mapping[str, str]
) -> list[RewriteDoc]:
    return [
        {
            "pattern": rewrite.pattern,
            "passes": list(rewrite.passes),
            "nodes": rewrite.nodes,
            "occurrences": [
                {"before": list(each.before), "after": list(each.after)}
                for each in rewrite.occurrences
            ],
        }
        for rewrite in now.rewrites(makers.get, removers.get)
    ]


def early_attribution(now: Optimization) -> AttributionDoc:
    """What the optimizer itself told."""
    result = now.result
    return {
        "effects": {n: _effect(result.effects.get(n)) for n in result.fired + (result.rules or ())},
        "makers": dict(result.makers),
        "removers": dict(result.removers),
        "rewrites": _rewrites(now, result.makers, result.removers),
        "nearMisses": {name: list(map(_miss, found)) for name, found in result.near_misses.items()},
        "done": False,
    }


def attribute(now: Optimization, document: AttributionDoc) -> Iterator[None]:
    """Fill in the rest of `early_attribution`, pausing after each pass."""
    attribution = now.attribution
    for name in attribution.all_fired():
        document["effects"][name] = _effect(attribution.effect(name))
        yield
    removed = (name for name, state in now.diff.left.items() if state == "removed")
    document["makers"] |= {n: by for n in now.result.rewritten if (by := attribution.maker(n))}
    document["removers"] |= {n: by for n in removed if (by := attribution.remover(n))}
    document["rewrites"] = _rewrites(now, document["makers"], document["removers"])
    document["done"] = True
