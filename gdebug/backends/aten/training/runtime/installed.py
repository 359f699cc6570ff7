"""Putting a plan on a model: each module's `forward` tells the tape whose ops are running."""

import collections
import contextlib
import functools
import warnings

import torch
import torch.utils.checkpoint

from gdebug.backends.aten.training.runtime.repeats import _Any, _describe
from gdebug.backends.aten.training.runtime.tape import _autograd, _Keys, _pack_hook, _running, _Tape

_uncompiled: _Any = torch._disable_dynamo(lambda work: work())  # type: ignore[attr-defined]
_parsed = functools.cache(_Keys)


def _forward(module: _Any, forward: _Any, /, *args: _Any, **kwargs: _Any) -> _Any:
    keys, is_needed = getattr(module, "_recompute", None), torch.is_grad_enabled()
    if keys is None or torch.compiler.is_exporting():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        return _compiled(keys, forward, args, kwargs) if is_needed else forward(*args, **kwargs)
    if tape := getattr(_running, "tape", None):
        outer, tape.keys = tape.keys, keys
        try:
            return forward(*args, **kwargs)
        finally:
            tape.keys = outer
    can_hook = _autograd._saved_tensors_hooks_is_enabled() and not _pack_hook()
    if is_needed and can_hook and (keys.is_block or not keys.name):
        with (tape := _Tape(keys)).running():
            result = _uncompiled(functools.partial(forward, *args, **kwargs))
    else:
        result = forward(*args, **kwargs)
    if is_needed and keys.unchecked and (reason := _miss(module, keys, tape)):
        keys.unchecked = []
        warnings.warn(
            f"The recompute plan does not fully hold: {reason}. Gradients are unaffected, but a "
            "step may need more memory than was predicted.",
            stacklevel=2,
        )
    return result


def _miss(model: _Any, own: _Keys, tape: _Any) -> str:
    if tape is None:
        return "the model runs under checkpoint, other saved-tensor hooks or torch.func"
    for keys in own.unchecked:
        for op, total in keys.totals.items():
            if (count := tape.seen[keys, op]) != total:
                if any(m._compiled_call_impl or hasattr(m, "_orig_mod") for m in model.modules()):
                    return ""  # the ops of compiled parts are not counted
                return f"{keys.name or 'forward'} ran {op} {count} times, and not {total}"
    if tape.is_overridden:
        return "parts of the model checkpoint themselves. Switch that off: the plan replaces it"
    is_cast = torch._C._is_any_autocast_enabled()
    return "it was made without autocast" if is_cast and not own.autocast else ""


def _compiled(keys: _Keys, forward: _Any, args: _Any, kwargs: _Any) -> _Any:
    """Under torch.compile, the keys within each block become tags for its partitioner."""

    def annotated() -> _Any:
        with torch.fx.traceback.annotate({"recompute_keys": keys.place}):
            return forward(*args, **kwargs)

    if not keys.is_block:
        return annotated()
    contexts = functools.partial(_contexts, *keys.place)

    def block() -> _Any:  # no Python runs twice, so it may have side effects, such as on a cache
        allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return allow(annotated)

    return torch.utils.checkpoint.checkpoint(block, use_reentrant=False, context_fn=contexts)


def _traced_keys() -> _Any:
    custom = torch.fx.traceback.get_current_meta().get("custom", {})
    return _parsed(*custom.get("recompute_keys", ("", "")))


class _GraphTape(_Tape):  # type: ignore[no-untyped-call]
    keys: _Any = property(lambda _: _traced_keys(), lambda *_: None)


def _contexts(name: str, text: str) -> _Any:
    if not torch._guards.active_fake_mode():  # not traced: the tape's hooks replace checkpoint's
        kind = _GraphTape if torch.fx.traceback.has_preserved_node_meta() else _Tape
        if kind is _Tape:
            warnings.warn("A block has a graph break, so its plan runs eagerly.", stacklevel=2)
        return kind(_Keys(name, text)).running(), contextlib.nullcontext()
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


class InstalledPlan:
    """A recompute plan on a model, in place of any earlier one. `remove()` takes it off."""

    def __init__(self, model: _Any, plan: _Any, blocks: _Any, autocast: _Any = None) -> None:
        model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        for name in plan:
            model.get_submodule(name)  # an error for another model, before anything changes
        self._keys = {}
        for name, module in model.named_modules():
            is_container = getattr(module.forward, "__func__", None) is torch.nn.Module.forward
            if is_container or isinstance(module, torch.jit.ScriptModule):
                continue
            if "_recompute" not in vars(module):
                forward = functools.partial(_forward, module, module.forward)
                functools.update_wrapper(forward, module.forward)
                vars(forward)["_recompute_over"] = vars(module).get("forward")
                module.forward = forward
            keys = _Keys(name, plan.get(name, ""), blocks, autocast)
            module._recompute = self._keys[module] = keys
        self._keys[model].unchecked = list(self._keys.values())
        if not plan:
            self.remove()

    def remove(self) -> None:
        for module, keys in self._keys.items():
            if vars(module).get("_recompute") is keys:
                del module._recompute
                forward = vars(module).get("forward")
                # If another library has wrapped it since, it stays there and just calls through.
                if getattr(getattr(forward, "func", None), "__name__", "") == "_forward":
                    module.forward = forward._recompute_over
                    if module.forward is None:
                        del module.forward
        self._keys = {}

    def __enter__(self) -> "InstalledPlan":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
