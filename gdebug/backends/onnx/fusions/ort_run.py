"""Running onnxscript's `optimize_for_ort` with some fusions off."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from gdebug.backend.optimized import NearMiss
from gdebug.backends.onnx.fusions import passes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.stages.rewriting import Rewritten
from gdebug.backends.onnx.stages.script_passes import fuse_for_ort
from gdebug.backends.onnx.stages.script_run import RewriteWatch, run_watched
from gdebug.progress import report

_LISTED = frozenset(info.name for info in passes.ORT_FUSIONS_PASSES)
_LOWERING = "replace_sdpa_by_mha"
"""It has no switch: without it, what `fuse_sdpa` made would be an op that nothing runs."""


def _pass_of(name: str) -> str:
    """What the tool does between its fusions is put down to the stage."""
    return "fuse_sdpa" if name == _LOWERING else name if name in _LISTED else passes.ORT_FUSIONS


def _fuse(watch: RewriteWatch) -> None:
    def watched(name: str, rule: Any) -> Any:
        return watch.watched(_pass_of(name), rule, explains=name in _LISTED)

    def step(name: str, work: Callable[[], Any]) -> Any:
        watch.step(passes.ORT_FUSIONS, lambda: None)
        if name in watch.disabled:
            return None
        # A fusion sweeps up unused nodes even if it has matched nothing.
        return watch.step(_pass_of(name), work, idle=passes.ORT_FUSIONS)

    def optimize(_model: Any) -> None:
        if passes.OPTIMIZE not in watch.disabled:
            watch.optimize(passes.OPTIMIZE)

    watch.step(passes.ORT_FUSIONS, lambda: fuse_for_ort(watch.model, watched, step, optimize))


def run_fusions(file: ModelFile, disabled: Collection[str]) -> Rewritten:
    report("Running onnxscript's fusions for ONNX Runtime")
    done = run_watched(file, disabled, _fuse)
    effects = {name: effect for name, effect in done.effects.items() if name in _LISTED}
    misses = dict(done.near_misses)
    for info in passes.ORT_FUSIONS_PASSES:  # in order, so that a cause is handed down a chain
        name, earlier = info.name, passes.BUILDS_ON.get(info.name, ())
        if earlier and name not in disabled and effects.keys().isdisjoint((name, *earlier)):
            own = tuple(miss for miss in misses.get(name, ()) if miss.is_close)
            misses[name] = own or _blocked_by(earlier, misses, disabled)
    return replace(done, effects=effects, near_misses=misses)


def _blocked_by(
    earlier: tuple[str, ...], misses: dict[str, tuple[NearMiss, ...]], disabled: Collection[str]
) -> tuple[NearMiss, ...]:
    first = earlier[0]
    if first in disabled:
        return (NearMiss(None, f"It builds on {first}, which is off."),)
    note = f" (for {first}, which must fire first)"
    found = tuple(
        replace(miss, reason=miss.reason + note * (" must fire first" not in miss.reason))
        if miss.node
        else miss
        for miss in misses.get(first, ())
    )
    return found or (NearMiss(None, f"It builds on {first}, which found nothing to fuse."),)
