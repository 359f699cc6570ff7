"""Runs a recompute plan inside a model's own forward pass.

`recompute.code()` hands out this file's text. So it needs only torch, touches torch's private
names itself, and begins its own names with an underscore, to leave a notebook's names alone.
"""

import collections
import contextlib
import functools
import threading
import typing
import warnings
import weakref

import torch
import torch.utils._python_dispatch
import torch.utils.checkpoint

from gdebug.errors import SavedTensorError as _Error

_Any: typing.TypeAlias = typing.Any
_PLAIN = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
_autograd: _Any = torch._C._autograd
_top_hooks = _autograd._top_saved_tensors_default_hooks
_uncompiled: _Any = torch._disable_dynamo(lambda work: work())  # type: ignore[attr-defined]
_running = threading.local()
_readers: _Any = weakref.WeakKeyDictionary()  # storage → the _Saved that a write to it concerns


@functools.cache
def _describe(op: _Any) -> tuple[str, list[tuple[int, str]]]:
    """An op's name in a plan, and the arguments that it may write to."""
    name = op.name().removeprefix("aten::").partition(".")[0]
    written = [  # batch norms and collectives do not declare their writes
        (at, a.name)
        for at, a in enumerate(op._schema.arguments)
        if (a.alias_info and a.alias_info.is_write) or "running_" in a.name or "c10d::" in name
    ]
    return "batch_norm" if "batch_norm" in name else name, written


def _map(change: _Any, item: _Any, kind: type = torch.Tensor) -> _Any:
    if isinstance(item, list | tuple):
        return [_map(change, inner, kind) for inner in item]
    return change(item) if isinstance(item, kind) else item


def _is_plain(t: torch.Tensor) -> bool:
    is_odd = t.is_nested or t.is_quantized or t.is_conj() or t.is_neg() or t.is_inference()
    return type(t) in _PLAIN and t.layout == torch.strided and not is_odd


def _layout(t: torch.Tensor) -> _Any:
    return t.shape, t.stride(), t.storage_offset()


def _kernel_flags() -> _Any:
    tf32 = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return tf32, torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()


class _Value:
    """What one op left in one storage. It lives as long as something can still ask for it."""

    def __init__(self, call: "_Call", t: torch.Tensor, version: int) -> None:
        self.call: _Any = call
        self.tensor: _Any = None
        self.dtype, self.layout, self.version, self.readers = t.dtype, _layout(t), version, 0


class _Saved:
    """A tensor that autograd or a repeat will need: kept, or a view of a dropped _Value."""

    def __init__(self, t: torch.Tensor, values: _Any, is_autograds: bool = False) -> None:
        storage = t.untyped_storage() if _is_plain(t) else None
        value = None if storage is None else values.get(storage)
        is_known = value and value.dtype == t.dtype and t._version <= value.version
        self.value, self.is_autograds = value if is_known else None, is_autograds
        self.version, self.device = t._version, t.device
        if is_autograds and not self.value:
            self.tensor = t.detach() if t.grad_fn else t
            return
        if is_autograds or not self.value:
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                self.tensor = t.detach()  # it shares the version counter
            _readers.setdefault(storage, weakref.WeakSet()).add(self)
        if self.value:
            self.layout, self.value.readers = _layout(t), self.value.readers + 1
            if is_autograds:
                self.tensor.data = t.new_empty(0)

    def before_write(self, storage: _Any = None) -> None:
        """Autograd sees a write, as it would without a plan. A repeat gets a copy from before."""
        if self.is_autograds:
            self.tensor.data = self.tensor.new_empty(0).set_(
                storage, *self.layout[2:], *self.layout[:2]
            )
        else:
            t = self.get()
            whole = t.as_strided([t.untyped_storage().nbytes() // t.itemsize], [1], 0)
            self.tensor = whole.clone().as_strided(*_layout(t))
            self.version = self.tensor._version
        self.value = None

    def get(self) -> torch.Tensor:
        value = self.value
        if value and value.call:
            value.call.repeat_with_inputs()
        own = (self,) if self.is_autograds or not value else ()
        if any(it.tensor._version != it.version for it in (*own, value) if it):
            raise _Error(
                "A tensor that the backward pass needs was written to between the forward and "
                "the backward pass: it has been modified by an inplace operation."
            )
        t: torch.Tensor = value.tensor.as_strided(*self.layout) if value else self.tensor
        if not self.is_autograds and t.numel() and not t.untyped_storage().nbytes():
            raise _Error("A tensor that the recompute plan needs has been freed.")
        return t


class _Call:
    """An op, with all that it takes to run it a second time."""

    def __init__(self, op: _Any, args: _Any, kwargs: _Any, tape: "_Tape") -> None:
        self.op, self.order, self.has_grad = op, tape.count, torch.is_grad_enabled()
        self.inputs: list[_Saved] = []
        self.results: _Any = weakref.WeakValueDictionary()
        self.names = list(kwargs)
        self.arguments = _map(lambda t: _Saved(t, tape.values), (args, list(kwargs.values())))
        _map(self.inputs.append, self.arguments, _Saved)
        self.state = None
        if torch.Tag.nondeterministic_seeded in op.tags and "attention_for_cpu" not in op.name():
            device = kwargs.get("device") or next((s.device for s in self.inputs), "cpu")
            self.device = torch.device(device)
            self.state = self.swap_random_state(None)

    def swap_random_state(self, state: _Any) -> _Any:
        on_card = [self.device] * (self.device.type != "cpu")
        source: _Any = torch.get_device_module(self.device) if on_card else torch
        before = source.get_rng_state(*on_card)
        if state is not None:
            source.set_rng_state(state, *on_card)
        return before

    def repeat_with_inputs(self) -> None:
        """First the calls that it waits for, in their forward order."""
        calls, queue = {}, [self]
        while queue:
            if (call := queue.pop()).order not in calls:
                calls[call.order] = call
                queue += (s.value.call for s in call.inputs if s.value and s.value.call)
        for order in sorted(calls):
            calls.pop(order).repeat()

    def repeat(self) -> None:
        args, values = self.arguments
        kwargs = dict(zip(self.names, values, strict=True))
        for saved in _written(self.op, args, kwargs, _Saved):
            if saved.value and saved.value.readers > 1:
                saved.before_write()
        args, values = _map(_Saved.get, self.arguments, _Saved)
        users = None if self.state is None else self.swap_random_state(self.state)
        try:
            with torch.set_grad_enabled(self.has_grad), torch._C._DisableAutocast():
                out = self.op(*args, **dict(zip(self.names, values, strict=True)))
        finally:
            if users is not None:
                self.swap_random_state(users)
        for at, value in list(self.results.items()):
            t = out[at] if isinstance(out, list | tuple) else out
            if (t.dtype, _layout(t)) != (value.dtype, value.layout):
                raise _Error(f"{self.op} gave another layout when the plan ran it again.")
            value.tensor, value.version, value.call = t, t._version, None
        self.inputs, self.arguments = [], None


def _written(op: _Any, args: _Any, kwargs: _Any, kind: type = torch.Tensor) -> list[_Any]:
    found: list[_Any] = []
    for at, name in _describe(op)[1]:
        _map(found.append, args[at] if at < len(args) else kwargs.get(name), kind)
    return found


class _Tape(torch.utils._python_dispatch.TorchDispatchMode):
    """Sees the ops of one forward pass, and gives autograd a recipe for each planned result."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, keys: "_Keys") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.count, self.is_paused, self.is_overridden = keys, 0, False, False
        self.flags = _kernel_flags()
        self.seen: _Any = collections.Counter()
        self.values: _Any = weakref.WeakKeyDictionary()  # by storage

    def unseen(self, work: _Any, *args: _Any) -> _Any:
        before, self.is_paused = self.is_paused, True
        try:
            return work(*args)
        finally:
            self.is_paused = before

    def pack(self, t: torch.Tensor) -> _Any:
        return self.unseen(_Saved, t, self.values, True)

    @contextlib.contextmanager
    def running(self) -> _Any:
        unpack = functools.partial(self.unseen, _Saved.get)
        outer, _running.tape = getattr(_running, "tape", None), self
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, unpack), self:
                yield
        finally:
            _running.tape = outer
            self.values.clear()

    def __torch_dispatch__(
        self, op: _Any, types: _Any, args: _Any = (), kwargs: _Any = None
    ) -> _Any:
        kwargs = kwargs or {}
        if self.is_paused or not hasattr(op, "_schema"):
            return op(*args, **kwargs)
        (name, writes), keys, call = _describe(op), self.keys, None
        if name in keys.totals:
            self.seen[keys, name] += 1
            if dropped := keys.dropped.get((name, self.seen[keys, name])):
                call = self.call(op, args, kwargs)
        written = _written(op, args, kwargs) if writes else []
        for storage in (t.untyped_storage() for t in written if t.layout == torch.strided):
            self.values.pop(storage, None)
            for saved in _readers.pop(storage, ()):
                saved.before_write(storage)
        out = op(*args, **kwargs)
        if call is None:
            return out
        for at in dropped or ():
            t = out[at] if isinstance(out, list | tuple) else out
            if isinstance(t, torch.Tensor) and _is_plain(t):
                version = t._version + any(t is target for target in written)
                call.results[at] = self.values[t.untyped_storage()] = _Value(call, t, version)
        return out

    def call(self, op: _Any, args: _Any, kwargs: _Any) -> _Any:
        """None where a repeat might give another result."""
        # Inside an autograd.Function, such as a reentrant checkpoint, kernels may write unseen.
        if (_top_hooks(False) or [None])[0] != self.pack or not torch._C._is_fwd_grad_enabled():
            self.is_overridden = True
            return None
        are_plain: list[bool] = []
        _map(lambda t: are_plain.append(_is_plain(t)), (args, list(kwargs.values())))
        has_generator = any(isinstance(a, torch.Generator) for a in (*args, *kwargs.values()))
        if has_generator or not all(are_plain) or _kernel_flags() != self.flags:
            return None
        if op is torch.ops.aten.empty_like.default:  # a dropout's mask does not need its input
            like = op(args[0], **kwargs | {"device": torch.device("meta")})
            kwargs = {"dtype": like.dtype, "device": kwargs.get("device") or args[0].device}
            op, args = torch.ops.aten.empty_strided.default, (like.shape, like.stride())
        self.count += 1
        return _Call(op, args, kwargs, self)


class _Keys:
    """One module's part of a plan. `mul:2/3` is the second of its three `mul` ops, and
    `batch_norm.1` the second result of its only one."""

    def __init__(self, name: str, text: str, blocks: _Any = (), autocast: _Any = None) -> None:
        self.name, self.is_block, self.autocast, self.is_told = (
            name,
            name in blocks,
            autocast,
            False,
        )
        block = next((block for block in blocks if f"{name}.".startswith(f"{block}.")), "")
        self.place = name.removeprefix(block), text  # so blocks that are alike compile once
        self.totals: dict[str, int] = {}
        self.dropped: dict[tuple[str, int], list[int]] = {}
        for key in text.split():
            result, _, place = key.partition(":")
            op, _, at = result.partition(".")
            call, self.totals[op] = map(int, (place or "1/1").split("/"))
            self.dropped.setdefault((op, call), []).append(int(at or 0))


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
    is_model, can_hook = not keys.name, _autograd._saved_tensors_hooks_is_enabled()
    if is_needed and (is_model or keys.is_block) and can_hook and not _top_hooks(False):
        with (tape := _Tape(keys)).running():
            result = _uncompiled(functools.partial(forward, *args, **kwargs))
    else:
        result = forward(*args, **kwargs)
    if is_needed and is_model and not keys.is_told and (reason := _miss(module, tape)):
        keys.is_told = True
        warnings.warn(
            f"The recompute plan does not fully hold: {reason}. Gradients are unaffected, but a "
            "step may need more memory than was predicted.",
            stacklevel=2,
        )
    return result


def _miss(model: _Any, tape: _Any) -> str:
    if tape is None:
        return "the model runs under checkpoint, other saved-tensor hooks or torch.func"
    parts = [vars(part) for part in model.modules()]
    if any(part.get("_compiled_call_impl") or "dynamo_ctx" in part for part in parts):
        return ""  # the ops of compiled parts are not counted
    for keys in (part["_recompute"] for part in parts if "_recompute" in part):
        for op, total in keys.totals.items():
            if (count := tape.seen[keys, op]) != total:
                return f"{keys.name or 'forward'} ran {op} {count} times, and not {total}"
    if tape.is_overridden:
        return "parts of the model checkpoint themselves. Switch that off: the plan replaces it"
    is_cast = torch._C._is_any_autocast_enabled()
    return "it was made without autocast" if is_cast and not tape.keys.autocast else ""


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
        is_graph = torch.fx.traceback.has_preserved_node_meta()
        if not is_graph:
            warnings.warn("A block has a graph break, so its plan runs eagerly.", stacklevel=2)
        return (_GraphTape if is_graph else _Tape)(
            _Keys(name, text)
        ).running(), contextlib.nullcontext()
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
            is_container = type(
                module
            ).forward is torch.nn.Module.forward and "forward" not in vars(module)
            if is_container or isinstance(module, torch.jit.ScriptModule):
                continue
            if "_recompute" not in vars(module):
                forward = functools.partial(_forward, module, module.forward)
                functools.update_wrapper(forward, module.forward)
                vars(forward)["_recompute_over"] = vars(module).get("forward")
                module.forward = forward
            keys = _Keys(name, plan.get(name, ""), blocks, autocast)
            module._recompute = self._keys[module] = keys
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
