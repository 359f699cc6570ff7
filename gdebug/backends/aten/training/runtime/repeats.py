"""What autograd saves in place of a dropped tensor, and how that becomes the tensor again."""

import functools
import itertools
import typing
import weakref

import torch

from gdebug.errors import SavedTensorError as _Error

_Any: typing.TypeAlias = typing.Any
_PLAIN = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
_readers: _Any = weakref.WeakKeyDictionary()  # storage → the _Saved that a write to it concerns
_parts: _Any = {}  # what only some plans need
_order = itertools.count()


@functools.cache
def _describe(op: _Any) -> tuple[str, list[tuple[int, str]], bool]:
    """An op's name in a plan, the arguments that it may write to, and whether it is random."""
    name = op.name().removeprefix("aten::").partition(".")[0]
    written = [  # batch norms and collectives do not declare their writes
        (at, a.name)
        for at, a in enumerate(op._schema.arguments)
        if (a.alias_info and a.alias_info.is_write) or "running_" in a.name or "c10d::" in name
    ]
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention_for_cpu" not in name
    kinds = (kind for kind in ("batch_norm", "scaled_dot_product") if kind in name)
    return next(kinds, name), written, is_random


def _map(change: _Any, items: _Any, kind: type = torch.Tensor) -> list[_Any]:
    nested = (_map(change, it, kind) if isinstance(it, (list, tuple)) else it for it in items)
    return [change(it) if isinstance(it, kind) else it for it in nested]


def _written(op: _Any, args: _Any, kwargs: _Any, kind: type = torch.Tensor) -> list[_Any]:
    found: list[_Any] = []
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in _describe(op)[1]]
    _map(found.append, given, kind)
    return found


def _is_plain(t: torch.Tensor) -> bool:
    is_odd = t.is_nested or t.is_quantized or t.is_conj() or t.is_neg() or t.is_inference()
    return type(t) in _PLAIN and t.layout == torch.strided and not is_odd


def _layout(t: torch.Tensor) -> _Any:
    return t.shape, t.stride(), t.storage_offset()


def _unchanged(holder: _Any) -> _Any:
    """Saved-tensor hooks switch autograd's own check off."""
    if holder.tensor._version != holder.version:
        raise _Error(
            "A tensor that the backward pass needs was written to between the forward and the "
            "backward pass: it has been modified by an inplace operation."
        )
    return holder.tensor


class _Value:
    """What one op left in one storage. It lives as long as something can still ask for it."""

    def __init__(self, call: _Any, t: torch.Tensor, version: int) -> None:
        self.call, self.version, self.readers = call, version, 0
        self.form = t.dtype, _layout(t)


class _Saved:
    """A tensor that autograd or a repeat will need: kept, or a view of a dropped _Value."""

    def __init__(self, t: torch.Tensor, values: _Any, for_autograd: bool = False) -> None:
        value = values.get(t.untyped_storage()) if not for_autograd or _is_plain(t) else None
        if value and (value.form[0] != t.dtype or t._version > value.version):
            value = None
        self.value, self.for_autograd, self.version = value, for_autograd, t._version
        if value:
            self.layout, value.readers = _layout(t), value.readers + 1
        if for_autograd and not value:
            self.tensor = t.detach() if t.grad_fn else t
        elif for_autograd or not value:
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                self.tensor = t.detach()
            if value:
                self.tensor.data = t.new_empty(0)  # only the shared version counter is left
            _readers.setdefault(t.untyped_storage(), weakref.WeakSet()).add(self)

    def before_write(self, storage: _Any = None) -> None:
        """Autograd sees a write, as it would without a plan. A repeat gets a copy from before."""
        if self.for_autograd:
            shape, stride, offset = self.layout
            self.tensor.data = self.tensor.new_empty(0).set_(storage, offset, shape, stride)
        else:
            t = self.get()
            whole = t.as_strided([t.untyped_storage().nbytes() // t.itemsize], [1], 0)
            self.tensor = whole.clone().as_strided(*_layout(t))
            self.version = self.tensor._version
        self.value = None

    def get(self) -> _Any:
        t: _Any = _unchanged(self) if self.for_autograd or not self.value else None
        if self.value:
            if self.value.call:
                self.value.call.repeat_with_inputs()
            return _unchanged(self.value).as_strided(*self.layout)
        if not self.for_autograd and t.numel() and not t.untyped_storage().nbytes():
            raise _Error("A tensor that the recompute plan needs has been freed.")
        return t


class _Call:
    """An op, with all that it takes to run it a second time."""

    def __init__(self, op: _Any, args: _Any, kwargs: _Any, values: _Any) -> None:
        self.op, self.order, self.has_grad = op, next(_order), torch.is_grad_enabled()
        self.inputs: list[_Saved] = []
        self.results: list[_Any] = []
        self.args, named = _map(lambda t: self.save(values, t), (args, list(kwargs.values())))
        self.kwargs = dict(zip(kwargs, named, strict=True))

    def save(self, values: _Any, t: torch.Tensor) -> _Saved:
        self.inputs.append(_Saved(t, values))
        return self.inputs[-1]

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
        for saved in _written(self.op, self.args, self.kwargs, _Saved):
            if saved.value and saved.value.readers > 1:
                saved.before_write()
        args, values = _map(_Saved.get, (self.args, list(self.kwargs.values())), _Saved)
        with torch.set_grad_enabled(self.has_grad), torch._C._DisableAutocast():
            out = self.op(*args, **dict(zip(self.kwargs, values, strict=True)))
        for at, reference in self.results:
            if value := reference():
                t = out[at] if isinstance(out, list | tuple) else out
                if (t.dtype, _layout(t)) != value.form:
                    raise _Error(f"{self.op} gave another layout when the plan ran it again.")
                value.tensor, value.version, value.call = t, t._version, None
        self.inputs, self.args, self.kwargs = [], [], {}
