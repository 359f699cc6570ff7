"""Putting a plan on a model: each module's `forward` tells the tape whose ops are running."""

import functools
import inspect
import warnings

import torch

from gdebug.backends.aten.training.runtime.repeats import _Any, _parts
from gdebug.backends.aten.training.runtime.tape import _autograd, _Keys, _pack_hook, _running, _Tape

_uncompiled: _Any = torch._disable_dynamo(lambda work, *args: work(*args))  # type: ignore[attr-defined]
_NOT_COMPILED = (
    "A model with this recompute plan runs eagerly. To compile it takes a PyTorch that has "
    "torch.fx.traceback.annotate, and install() or code(compiled=True)."
)


def _forward(module: _Any, forward: _Any, /, *args: _Any, **kwargs: _Any) -> _Any:
    keys = getattr(module, "_recompute", None)
    # PyTorch 2.8 traces is_exporting() as True under torch.compile too.
    exports = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    if keys is None or exports:
        return forward(*args, **kwargs)
    call, is_needed = functools.partial(forward, *args, **kwargs), torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        if not is_needed or "compile" in _parts:
            return _parts["compile"](keys, forward, args, kwargs) if is_needed else call()
        torch._dynamo.graph_break(msg=_NOT_COMPILED)
        _uncompiled(warnings.warn, _NOT_COMPILED)
        return _uncompiled(functools.partial(_forward, module, call))
    if tape := getattr(_running, "tape", None):
        return tape.within(module, keys, call)
    can_hook = _autograd._saved_tensors_hooks_is_enabled() and not _pack_hook()
    if is_needed and can_hook and (keys.is_block or not keys.name):
        with (tape := _Tape(keys)).running():
            result = _uncompiled(tape.within, module, keys, call)
    else:
        result = call()
    if is_needed and keys.unchecked and (reason := _miss(module, keys, tape)):
        keys.unchecked = []
        cost = "Gradients are unaffected, but a step may need more memory than was predicted."
        warnings.warn(f"The recompute plan does not fully hold: {reason}. {cost}", stacklevel=2)
    return result


def _unbound(function: _Any, module: _Any, /, *args: _Any, **kwargs: _Any) -> _Any:
    return _forward(module, functools.partial(function, module), *args, **kwargs)


def _miss(model: _Any, own: _Keys, tape: _Any) -> str:
    if tape is None:
        return "the model runs under checkpoint, other saved-tensor hooks or torch.func"
    for keys in own.unchecked:
        for op, total in keys.totals.items():
            if (count := tape.seen[keys, op]) != total:
                if any(m._compiled_call_impl or hasattr(m, "_orig_mod") for m in model.modules()):
                    return ""  # the ops of compiled parts are not counted
                return f"{keys.name or 'forward'} ran {op} {count} times, and not {total}"
    is_cast = torch._C._is_any_autocast_enabled() and not own.autocast
    return tape.refusal or "it was made without autocast" * is_cast


class InstalledPlan:
    """A recompute plan on a model, in place of any earlier one. `remove()` takes it off."""

    def __init__(self, model: _Any, plan: _Any, blocks: _Any = (), autocast: _Any = None) -> None:
        model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        for name in plan:
            model.get_submodule(name)  # an error for another model, before anything changes
        self._keys = {}
        for name, module in model.named_modules():
            own: _Any = inspect.ismethod(module.forward) and module.forward.__func__
            if own is torch.nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
                continue
            if "_recompute" not in vars(module):
                forward = functools.partial(_forward, module, module.forward)
                functools.update_wrapper(forward, module.forward)
                vars(forward)["_recompute_over"] = vars(module).get("forward")
                if own and module.forward.__self__ is module:
                    # accelerate wraps and binds this, so that a copy of the model runs itself.
                    unbound = functools.update_wrapper(functools.partial(_unbound, own), own)
                    vars(forward)["__func__"] = unbound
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
