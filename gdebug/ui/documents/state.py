"""The page's smaller documents. `widgets/src/documents.ts` has the same shapes."""

from collections.abc import Iterator
from typing import Any

from gdebug.backend.optimized import Effect
from gdebug.backend.protocol import Spec
from gdebug.engine.optimizer import Specialization
from gdebug.memory.report import Memory
from gdebug.session import Session
from gdebug.tables import plain


def state_document(session: Session, spec: Spec | None, busy: bool = False) -> dict[str, Any]:
    """Without `spec`, only what is known without waiting for the runtime to start."""
    backend = session._backend
    passes = [
        {key: getattr(info, key) for key in ("name", "stage", "description", "inside", "required")}
        | {"enabled": spec is not None and info.name not in spec.disabled}
        for info in (backend.passes() if spec else ())
    ]
    return {
        "title": backend.title,
        "isPair": session._is_pair,
        "settings": session.settings,
        "choices": {**backend.choices(), "target": session._targets} if spec else {},
        "notices": backend.notices(),
        "passes": passes,
        "busy": busy,
        "needs": None if session.live else "model",
    }


def selection_document(session: Session) -> dict[str, str] | None:
    selected = session._selected
    return selected and {"side": selected[0], "name": selected[1]}


def _effect(effect: Effect | None) -> dict[str, Any] | None:
    return {"nodes": effect.nodes, "text": str(effect)} if effect else None


def early_attribution(now: Specialization) -> dict[str, Any]:
    """What the optimizer itself told."""
    result = now.result
    return {
        "effects": {name: _effect(result.effects.get(name)) for name in result.fired},
        "makers": dict(result.makers),
        "removers": dict(result.removers),
        "done": False,
    }


def attribute(now: Specialization, document: dict[str, Any]) -> Iterator[None]:
    """Fill in the rest of `early_attribution`, pausing after each pass."""
    attribution = now.attribution
    for name in attribution.all_fired():
        document["effects"][name] = _effect(attribution.effect(name))
        yield
    removed = (name for name, state in now.diff.left.items() if state == "removed")
    for key, find, names in (
        ("makers", attribution.maker, now.result.rewritten),
        ("removers", attribution.remover, removed),
    ):
        document[key] |= {name: found for name in names if (found := find(name))}


def result_document(result: Any) -> Any:
    document = result.to_dict()
    if isinstance(result, Memory):
        clusters, offsets = document.pop("clusters"), document.pop("offsets")
        cluster_of = {name: at for at, names in enumerate(clusters) for name in names}
        for buffer in document["buffers"]:
            name = buffer["name"]
            buffer |= {
                "cluster": cluster_of[name],
                "offset": offsets[name],
                "formula": result.formula(name),
            }
    return plain(document)
