"""`session.save()`."""

from contextlib import suppress
from dataclasses import replace

from gdebug.backend.optimized import Optimized
from gdebug.backend.planner import Loop, Plan
from gdebug.engine.analyses import ANALYSES
from gdebug.engine.engine import Engine
from gdebug.engine.optimizer import Optimization
from gdebug.engine.partitions import partitions_of
from gdebug.engine.results import Stored
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import GdebugError, SetupError, UsageError
from gdebug.saved import archive
from gdebug.saved import inputs as stored_inputs
from gdebug.saved.contents import (
    CONTENTS,
    EXPORTED,
    Contents,
    SavedConfig,
    SavedRecompute,
    SavedResult,
    SavedSetting,
)
from gdebug.saved.settings import Attempt, attempt, omissions, stored_settings

_Attempts = dict[tuple[frozenset[str], Plan], tuple[Snapshot, Attempt]]


def archive_of(engine: Engine, now: Snapshot, with_inputs: bool) -> tuple[bytes, list[str]]:
    """The file, and a sentence for each thing that it cannot hold."""
    config, exported = now.config, now.exported
    members = {EXPORTED: archive.as_json(exported.graph)}
    attempts = {
        (own.disabled, own.base.recompute): (own, found)
        for own, found in stored_settings(now, engine.is_live, other_plans=True)
    }
    recompute = _recompute(now, attempts) if config.train else None
    settings: list[SavedSetting] = []
    held: set[Stored] = set()
    for (disabled, plan), (own, found) in attempts.items():
        results = [s for s in now.results.under(own.config) if ANALYSES[s.name].record]
        results = [stored for stored in results if stored not in held]
        held.update(results)
        member, error = None, str(found) if isinstance(found, GdebugError) else None
        follows = plan and recompute and recompute.clusters is None
        if isinstance(found, Optimization) and not follows:
            member = f"graphs/optimized-{len(settings)}.json"
            is_shown = disabled == config.disabled and plan in (config.recompute, Plan())
            result = _attributed(found) if is_shown else found.result
            if is_shown and config.device != "cpu":
                with suppress(UsageError, SetupError):
                    result = replace(result, partitions=partitions_of(own))
            if not is_shown and not any(stored.graph in result.earlier for stored in results):
                result = replace(result, earlier={})
            members[member] = archive.as_json(result)
        settings.append(SavedSetting(disabled, plan, member, error, tuple(map(_saved, results))))
    tree, arrays, digest = stored_inputs.flatten(stored_inputs.inputs_used(engine.request, now))
    if not with_inputs or sum(map(len, arrays.values())) > stored_inputs.MOST_BYTES:
        tree, arrays = None, {}
    points = engine.cursor.breakpoints
    left_out = omissions(now, held)
    left_out += [
        f'A file holds one mode, so the recompute plan for target="{target}" is left out. '
        "Go back to that training step and save again to keep it."
        for target in engine.other_plans
    ]
    if any(point.when for point in points):
        left_out.append("A breakpoint with a Python condition cannot be saved.")
    contents = Contents(
        title=now.backend.info.title,
        model_digest=exported.digest(),
        versions=now.backend.info.versions(),
        notices=tuple(engine.notices(now)),
        config=SavedConfig(
            *config.mode,
            config.device,
            dict(config.dims),
            config.options.to_dict(),
            config.recompute,
            config.recompute_level,
        ),
        stages=tuple(now.subject.stages),
        switches=now.switches,
        selection=engine.cursor.selection,
        breakpoints=tuple(point for point in points if point.when is None),
        settings=tuple(settings),
        recompute=recompute,
        inputs_digest=digest,
        inputs=tree,
        source_fingerprints=engine.request.sources.fingerprints,
        constants_digest=exported.constants_digest(),
    )
    return archive.pack({CONTENTS: archive.as_json(contents), **members, **arrays}), left_out


def _saved(stored: Stored) -> SavedResult:
    record = ANALYSES[stored.name].to_record(stored.value)
    return SavedResult(stored.name, stored.graph, stored.parameters, record)


def _attributed(now: Optimization) -> Optimized:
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


def _recompute(now: Snapshot, attempts: _Attempts) -> SavedRecompute:
    """Adds the graphs that planning reads to `attempts`."""
    if isinstance(attempts[now.disabled, now.base.recompute][1], GdebugError):
        return SavedRecompute()
    step = now.step
    wanted = [(disabled, Plan()) for disabled, _ in attempts]
    wanted += [(now.disabled, plan) for plan in step.planner.built_plans()]
    for key in (key for key in wanted if key not in attempts):
        attempts[key] = (own := now.under(*key)), attempt(own)
    clusters = map(step.planner.clusters, (False, True))
    loop, graph = step.config.loop, step.under(Plan())
    run = (step.can.optimizer_step(graph, it) for it in (Loop().optimizer, loop.optimizer))
    updates = [update for update in run if update]
    offers = [None if found is None else tuple(found) for found in clusters]
    return SavedRecompute(
        step.planner.formulas,
        tuple(step.can.checkpoint_caveats()),
        offers[0],
        offers[1],
        optimizer=loop.optimizer if isinstance(loop.optimizer, str) else updates[-1].name,
        accumulate=loop.accumulate,
        margin=loop.margin,
        optimizer_steps={update.name: update for update in updates},
    )
