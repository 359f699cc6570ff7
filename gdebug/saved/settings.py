"""The settings that a file or a page holds, so that its pass switches work without the model."""

from collections.abc import Iterator
from dataclasses import replace

from gdebug.backend.protocol import Spec
from gdebug.engine.optimizer import Specialization
from gdebug.errors import Cancelled, GdebugError
from gdebug.progress import report
from gdebug.session import Session

_MOST_NODES = 60_000
Outcome = Specialization | GdebugError


def outcome_of(session: Session, spec: Spec) -> Outcome:
    try:
        return session._optimizer.get(spec)
    except Cancelled:
        raise
    except GdebugError as error:
        return error


def stored_settings(session: Session) -> Iterator[tuple[Spec, Outcome]]:
    """The present one, those that the user has seen, and each pass that fired switched off.

    The last two stop at a total of nodes. A pass of the training build is left out, since each
    would take a run.
    """
    spec = session._spec
    now = outcome_of(session, spec)
    yield spec, now
    seen = [other for other in session._seen if replace(other, disabled=spec.disabled) == spec]
    blamed = [
        found.passes for (name, _), found in session._results.under(spec).items() if name == "blame"
    ]
    offs = [*blamed, *([name] for name in _switchable(session, now))] if session.live else []
    others = [*reversed(seen), *(replace(spec, disabled=spec.disabled.union(off)) for off in offs)]
    budget = _MOST_NODES
    for other in (other for other in dict.fromkeys(others) if other != spec):
        budget -= len(session.exported.nodes)
        if budget < 0:
            return
        report("Optimizing the settings to store")
        yield other, outcome_of(session, other)


def _switchable(session: Session, now: Outcome) -> list[str]:
    if isinstance(now, GdebugError) or (session._base.train and session._base.target == "onnx"):
        return []
    required = {info.name for info in session._backend.passes() if info.required}
    return [name for name in now.attribution.all_fired() if name not in required]
