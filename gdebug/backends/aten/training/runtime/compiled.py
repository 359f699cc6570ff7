"""The part for a plan under torch.compile."""

import collections
import contextlib
import functools
import warnings

import torch
import torch.utils.checkpoint

from gdebug.backends.aten.training.runtime.repeats import _Any, _describe, _parts
from gdebug.backends.aten.training.runtime.tape import _Keys, _running, _Tape

_parsed = functools.cache(_Keys)


def _compiled(keys: _Keys, forward: _Any, args: _Any, kwargs: _Any) -> _Any:
    """Under torch.compile, the keys within each block become tags for its partitioner."""

    def annotated() -> _Any:
        with torch.fx.traceback.annotate({"recompute_keys": keys.place}):
            return forward(*args, **kwargs)

    if not keys.is_block:
        return annotated()
    contexts = functools.partial(_contexts, *keys.place)

    def block() -> _Any:  # no Python runs twice, so it may have side effects, such as on a cache
        if not torch.compiler.is_compiling():
            warnings.warn("A block has a graph break, so its plan runs eagerly.", stacklevel=2)
            _running.tape.runs_graph = False
        allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return allow(annotated)

    return torch.utils.checkpoint.checkpoint(block, use_reentrant=False, context_fn=contexts)


def _traced_keys() -> _Any:
    custom = torch.fx.traceback.get_current_meta().get("custom", {})
    return _parsed(*custom.get("recompute_keys", ("", "")))


class _GraphTape(_Tape):  # type: ignore[no-untyped-call]
    runs_graph = True  # its nodes then tell their modules, and no forward does
    keys: _Any = property(
        lambda tape: _traced_keys() if tape.runs_graph else tape.told,
        lambda tape, keys: setattr(tape, "told", keys),
    )


def _contexts(name: str, text: str) -> _Any:
    if not torch._guards.active_fake_mode():  # not traced: the tape's hooks replace checkpoint's
        return _GraphTape(_Keys(name, text)).running(), contextlib.nullcontext()
    seen: _Any = collections.Counter()

    def policy(_context: _Any, op: _Any, /, *args: _Any, **kwargs: _Any) -> _Any:
        keys, names = _traced_keys(), [_describe(op)[0]] if hasattr(op, "_schema") else []
        names += ["bernoulli_", "mul"] * (names == ["native_dropout"] and args[0].is_cpu)
        seen.update((keys, name) for name in names)
        is_dropped = any((name, seen[keys, name]) in keys.dropped for name in names)
        is_view = names == ["_unsafe_view"] or getattr(op, "is_view", False)
        policies = torch.utils.checkpoint.CheckpointPolicy
        return policies.PREFER_RECOMPUTE if is_dropped or is_view else policies.PREFER_SAVE

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(policy)  # type: ignore[no-untyped-call]


if hasattr(torch.fx.traceback, "annotate"):
    _parts["compile"] = _compiled
