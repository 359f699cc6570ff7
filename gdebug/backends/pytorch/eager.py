"""A model's own result in PyTorch, for one call or for several in a row."""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.reference import EagerRecord, ModuleOutput, written
from gdebug.backends.arrays import to_array
from gdebug.backends.pytorch.calls import trace_calls
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.gpu.tf32 import tf32_on
from gdebug.backends.pytorch.modules import WAS_SHARED, Call, borrowed, cause_of, tensors_in
from gdebug.backends.pytorch.outputs import tensors_of
from gdebug.backends.pytorch.private import pytree, version_of
from gdebug.backends.pytorch.state import ModuleState, is_same_content
from gdebug.backends.quiet import quiet
from gdebug.errors import InputError, ModelError
from gdebug.tables import quoted_few

_SAMPLED = 256
_STORED = (
    "PyTorch adds a tensor to a list or dict among its arguments, or sets a number there. The "
    "export has no such effect, so a second call may differ, and that is not tried."
)
_UNSEEN = (
    "The model returns data inside a {}, which the export drops, so that was not compared. "
    "Return tensors in a tuple or a dict, or register the class with torch.export."
)


@dataclass(frozen=True)
class EagerRun:
    record: EagerRecord
    """Its outputs go by position."""
    buffers: Mapping[str, Any]
    """By path: those that it wrote to."""
    inputs: Mapping[int, Any]
    """By position among the call's tensors: those that it wrote to, or replaced in their list or
    dict."""
    state: ModuleState | None = None
    """As the call left the module, if that was asked for."""
    added: Sequence[str] = ()
    """By path: the tensors that it put into its arguments' objects, which no graph can do."""
    fed: Sequence[torch.Tensor] = ()
    """The tensors of its call."""

    def kept_in(self, fed: Sequence[torch.Tensor]) -> dict[int, Any]:
        """What it wrote to those that the next call is fed again, though a graph may not keep
        that. The first input is data."""
        return {at: data for at, data in self.inputs.items() if at and fed[at] is self.fed[at]}

    def held_to(
        self, inputs: Sequence[str], outputs: Sequence[str], carried: Collection[str] = ()
    ) -> EagerRecord | Unavailable:
        """Under a graph's names. `carried` are the buffers and inputs that the graph writes to."""
        writes = {**self.buffers, **{inputs[at]: data for at, data in self.inputs.items()}}
        dropped = [name for name in (*writes, *self.added) if name not in carried]
        sentence = (
            f"PyTorch writes to the buffer or input {quoted_few(dropped)}. The export has no such "
            "write, so it was not compared, and a second call may differ: check(steps=2) tries "
            "that."
        )
        return replace(
            self.record,
            writes={written(name): data for name, data in writes.items() if name in carried},
            skipped=[*[sentence] * bool(dropped), *self.record.skipped],
            lost={
                name: data for name, data in writes.items() if name in dropped and name in inputs
            },
            drops_writes=bool(dropped),
        ).named(outputs)


def run_eagerly(
    module: torch.nn.Module, call: Call, after: EagerRun | None = None, keeps_state: bool = False
) -> EagerRun:
    """Done up front, so that no later work touches the module, which may have trained on."""
    seen: list[ModuleOutput] = []

    def sample(scope: str, _module: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():  # a branch of torch.cond may have no side effect
            return
        for tensor in tensors_in(output)[:1]:
            if tensor.layout == torch.strided and not tensor.is_nested:
                stride = tensor.numel() // _SAMPLED + 1 | 1
                part = to_array(tensor.reshape(-1)[::stride])
                seen.append(ModuleOutput(scope, tuple(tensor.shape), stride, part))

    fed = call.tensors()
    kept = after.kept_in(fed) if after else {}
    call = call.holding(kept)
    own = call.copy()
    versions, layout = list(map(version_of, given := own.tensors())), _layout(own)
    with borrowed(module, call) as before:
        if after and after.state:
            after.state.restore()
        with contextlib.ExitStack() as hooks:
            for name, part in module.named_modules():
                if name and not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_hook(partial(sample, name)))
            try:
                with torch.no_grad(), quiet(), asserts.checking(module, given):
                    result = module(*own.args, **own.kwargs)
                    outputs = [to_array(t) for t in tensors_in(result)]
            except Exception as error:
                cause = cause_of(error)
                raise ModelError(f"The model fails on these inputs in PyTorch. {cause}") from None
        buffers = {path: to_array(now) for path, now in before.written_since(module).items()}
        state = ModuleState(module, arguments=before.arguments) if keeps_state else None
        added = before.added_to_arguments()
    inputs = kept | {
        at: to_array(now)
        for at, (now, was) in enumerate(zip(given, call.tensors(), strict=True))
        if now.layout == torch.strided and not now.is_nested
        if version_of(now) != versions[at] or not is_same_content(now, was)
    }
    if shared := [at for at in inputs if hasattr(call.tensors()[at], WAS_SHARED)]:
        raise InputError(
            f"The model writes to its input {shared[0] + 1}, which shares storage with another. In "
            'an exported graph each input has its own. Pass a clone, or use target="compile".'
        )
    returned, left = set(map(id, tensors_in(result))), own.tensors()
    gained = Counter(map(id, left)) - Counter(map(id, given))
    skipped = list(map(_UNSEEN.format, _holders_of_unseen(result, {*returned, *map(id, given)})))
    if (changed := _layout(own)) == layout:
        moved = (at for at, now in enumerate(left) if now is not given[at])
        inputs |= {at: to_array(left[at]) for at in moved if id(left[at]) not in returned}
    elif changed[0] == layout[0] or not returned.issuperset(gained):
        skipped.insert(0, _STORED)
    devices = (tensor.device for tensor in (*module.parameters(), *given))
    numbered = {str(at): output for at, output in enumerate(outputs)}
    record = EagerRecord(numbered, seen, tf32=tf32_on(devices), skipped=skipped)
    if isinstance(result, Mapping):
        named = ((key, value, t) for key, value in result.items() for t in tensors_in(value))
        record = replace(record, keys=tuple(str(k) if t is v else "" for k, v, t in named))
    if after is None:
        record = replace(record, calls=partial(trace_calls, module, call, outputs))
    return EagerRun(record, buffers, inputs, state, added, fed)


def _layout(call: Call) -> tuple[Any, list[str]]:
    """Its structure, and what it holds there apart from the data of tensors and objects."""
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    return structure, [
        repr(it) if isinstance(it, int | float | str | None) else "" for it in leaves
    ]


def _holders_of_unseen(result: Any, known: set[int]) -> list[str]:
    """The classes of the objects in it that hold other tensors. A key-value cache is no result."""
    leaves = pytree.tree_leaves(result)
    holders = (
        it
        for it in leaves
        if isinstance(it, np.ndarray | np.generic) or not known.issuperset(map(id, tensors_of(it)))
    )
    kinds = dict.fromkeys(map(type, holders))
    return [k.__name__ for k in kinds if not any("Cache" in base.__name__ for base in k.__mro__)]


def tried_eagerly(
    module: torch.nn.Module, call: Call, after: EagerRun | None = None, keeps_state: bool = False
) -> EagerRun | Unavailable:
    try:
        return run_eagerly(module, call, after, keeps_state)
    except ModelError as error:
        return Unavailable(str(error))
