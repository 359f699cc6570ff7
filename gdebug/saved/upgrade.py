"""The members of an older file, as the present format holds them."""

from typing import Any

import msgspec

from gdebug.saved import v1

_OPTIONS_V1 = {
    ("onnx", False): "level order",
    ("torch", False): "precision allow block",
    ("torch", True): "precision",
    ("onnx", True): "level order precision allow block cast_strategy cast_level layer_norm_fp32 "
    "shapes trainable",
}


def from_v1(member: str, data: Any) -> Any:
    """Raises ValueError if the data is not what version 1 held in that member."""
    if member == "session.json":
        return _contents(msgspec.convert(data, v1.ContentsV1))
    if member == "graphs/exported.json":
        return _plain(msgspec.convert(data, v1.GraphV1))
    optimized = msgspec.convert(data, v1.OptimizedV1)
    return _plain(optimized) | {"fingerprint": optimized.fingerprint or None}


def _plain(record: Any) -> Any:
    return msgspec.to_builtins(record)


def _contents(old: v1.ContentsV1) -> dict[str, Any]:
    spec = old.spec
    options = {name: getattr(spec, name) for name in _OPTIONS_V1[spec.target, spec.train].split()}
    if old.is_pair:  # it said "all", and optimized nothing
        options["level"] = "disable"
    settings = [
        {"disabled": s.disabled, "recompute": s.recompute, "member": s.member, "error": s.error}
        | {"results": _results(s.findings, "optimized")}
        for s in old.settings
    ]
    for first in settings[:1]:
        first["results"] = [*_results(old.exported_findings, "exported"), *first["results"]]  # type: ignore[misc]
    same = ("title", "model_digest", "versions", "notices", "breakpoints", "recompute", "inputs")
    return {name: _plain(getattr(old, name)) for name in (*same, "inputs_digest")} | {
        "config": {"target": spec.target, "train": spec.train, "device": spec.device}
        | {"dims": dict(spec.dims), "options": options, "recompute": spec.recompute},
        "stages": _stages(old),
        "switches": old.choices,
        "selection": old.selection and {"graph": old.selection[0], "name": old.selection[1]},
        "settings": settings,
    }


def _results(findings: v1.FindingsV1, graph: str) -> list[dict[str, Any]]:
    return [
        {"name": name, "graph": graph, "parameters": None, "record": record}
        for name, record in _plain(findings).items()
        if record is not None
    ]


def _stages(old: v1.ContentsV1) -> list[dict[str, Any]]:
    if old.is_pair:
        return [{"name": "against", "loses": "ANY", "replaces_model": True}]
    stages: dict[str, list[Any]] = {}
    for info in map(_plain, old.passes):
        info["is_cleanup"] = info.pop("tidies")
        stages.setdefault(info["stage"], []).append(info)
    loses = "FLOAT" if old.spec.precision else "NONE"
    return [{"name": name, "passes": passes, "loses": loses} for name, passes in stages.items()]
