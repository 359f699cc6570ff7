"""`session.save()`."""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gdebug.backend.optimized import Optimized
from gdebug.backend.protocol import Spec, TrainingBackend
from gdebug.engine.optimizer import Specialization
from gdebug.errors import GdebugError, SetupError
from gdebug.memory.report import Memory
from gdebug.saved import archive
from gdebug.saved import inputs as stored_inputs
from gdebug.saved.contents import Contents, Findings, SavedMemory, SavedRecompute, Setting
from gdebug.saved.settings import Outcome, outcome_of, stored_settings
from gdebug.session import Session

CONTENTS, EXPORTED = "session.json", "graphs/exported.json"


def save(session: Session, path: Path, with_inputs: bool) -> None:
    backend, spec = session._backend, session._spec
    members = {EXPORTED: archive.as_json(session.exported)}
    outcomes = dict(stored_settings(session))
    recompute = _recompute(session, outcomes) if spec.train else None
    settings: list[Setting] = []
    for own, outcome in outcomes.items():
        member, error = None, str(outcome) if isinstance(outcome, GdebugError) else None
        follows = own.recompute and recompute and recompute.clusters is None
        if isinstance(outcome, Specialization) and not follows:
            member = f"graphs/optimized-{len(settings)}.json"
            is_shown = own.disabled == spec.disabled and (own == spec or not own.recompute)
            members[member] = archive.as_json(_attributed(outcome) if is_shown else outcome.result)
        settings.append(
            Setting(
                own.disabled, own.recompute, member, error, _findings(session, own, "optimized")
            )
        )
    tree, arrays, digest = stored_inputs.flatten(session._inputs)
    if not with_inputs or sum(map(len, arrays.values())) > stored_inputs.MOST_BYTES:
        tree, arrays = None, {}
    points = tuple(point for point in session.breakpoints if point.when is None)
    if len(points) < len(session.breakpoints):
        warnings.warn("A breakpoint with a Python condition cannot be saved.", stacklevel=3)
    contents = Contents(
        backend.title,
        backend.digest(spec),
        backend.versions(),
        tuple(backend.notices()),
        session._is_pair,
        session._base,
        tuple(backend.passes()),
        session.passes._choices,
        session._selected,
        points,
        tuple(settings),
        _findings(session, spec, "exported"),
        recompute,
        digest,
        tree,
    )
    archive.write(path, {CONTENTS: archive.as_json(contents), **members, **arrays})


def _attributed(now: Specialization) -> Optimized:
    """With all that attribution finds, which takes runs of the optimizer."""
    attribution, result = now.attribution, now.result
    with suppress(SetupError):  # a loaded setting that never had it
        fired = attribution.all_fired()
        removed = (name for name, state in now.diff.left.items() if state == "removed")
        return replace(
            result,
            rules=tuple(name for name in fired if name not in result.fired),
            effects={name: effect for name in fired if (effect := attribution.effect(name))},
            makers={n: maker for n in result.graph.by_name if (maker := attribution.maker(n))},
            removers={name: by for name in removed if (by := attribution.remover(name))},
            rewritten=frozenset(),
        )
    return result


def _recompute(session: Session, outcomes: dict[Spec, Outcome]) -> SavedRecompute:
    """Adds the graphs that planning reads to `outcomes`."""
    backend, spec = cast(TrainingBackend, session._backend), session._spec
    if isinstance(outcomes[spec], GdebugError):
        return SavedRecompute()
    wanted = [replace(own, recompute=frozenset()) for own in outcomes]
    planner = session.recompute._planner()
    wanted += [replace(spec, recompute=plan) for plan in planner.built_plans()]
    outcomes |= {own: outcome_of(session, own) for own in wanted if own not in outcomes}
    clusters = map(planner.clusters, (False, True))
    return SavedRecompute(
        backend.formulas(spec),
        tuple(backend.checkpoint_caveats()),
        *(None if found is None else tuple(found) for found in clusters),
    )


def _findings(session: Session, spec: Spec, side: str) -> Findings:
    found: dict[str, Any] = {
        name: _memory(result) if isinstance(result, Memory) else result
        for (name, own), result in session._results.under(spec).items()
        if own == side
    }
    return Findings(**found)


def _memory(memory: Memory) -> SavedMemory:
    values = memory.graph.values
    sizes = {
        name: size
        for name, size in memory._sizes.items()
        if size is not None
        and (values[name].nbytes is None or values[name].shape_from == "measured")
    }
    return SavedMemory(sizes, memory._measured.get(False), memory._measured.get(True))
