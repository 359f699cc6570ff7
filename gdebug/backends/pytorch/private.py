"""The one file that touches PyTorch's private names."""

import contextlib
import importlib
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import fx
from torch._functorch.compile_utils import fx_graph_cse
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from gdebug.backends.arrays import Marks
from gdebug.backends.quiet import quiet
from gdebug.errors import SetupError
from gdebug.gc_pause import gc_paused

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "TorchDispatchMode",
    "fx_graph_cse",
    "is_fake",
    "pytree",
]


def _check_hook(takes_effect: bool, purpose: str) -> None:
    """A private name can stay in place after PyTorch has stopped using it."""
    if not takes_effect:
        raise SetupError(
            f"gdebug cannot {purpose} in PyTorch {torch.__version__}, whose internals have "
            "changed. docs/devices.md lists the versions that are tested."
        )


def schema_of(target: Any) -> Any:
    """None for what is no operator: a Python function, or a higher-order op."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def generator_id(generator: torch.Generator) -> int:
    """An op is handed a new wrapper of it each time."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_under_torch_func() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def marked(tensor: torch.Tensor, marks: Marks) -> torch.Tensor:
    for axis, least, most in marks.dynamic:
        torch._dynamo.mark_dynamic(tensor, axis, min=least, max=most)
    for axis in marks.maybe_dynamic:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    for axis in marks.static:
        torch._dynamo.mark_static(tensor, axis)
    for axis in marks.unbacked:
        torch._dynamo.decorators.mark_unbacked(tensor, axis)
    return tensor.requires_grad_() if marks.requires_grad else tensor


def fills_own_storage(tensor: torch.Tensor) -> bool:
    return not tensor._is_view() and tensor.nbytes == tensor.untyped_storage().nbytes()


def has_elements(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own tables of parameters and of buffers."""
    return module._parameters, module._buffers


def buffer_tables(modules: Iterable[torch.nn.Module]) -> list[dict[str, Any]]:
    return [module._buffers for module in modules if module._buffers]


@torch.no_grad()
def clones(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """In one call, where PyTorch has that."""
    if tensors and hasattr(torch, "_foreach_clone"):
        return list(torch._foreach_clone(tensors))
    return [tensor.clone() for tensor in tensors]


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """All their elements in one, without a Python call for each."""
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-untyped-call]
    return flat


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def offloads_to_host(module: torch.nn.Module) -> bool:
    """Whether FSDP2 keeps any of its parameters there."""
    units: list[Any] = [part for part in module.modules() if is_fsdp_unit(part)]
    states = (unit._get_fsdp_state() for unit in units)
    groups = (
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    )
    return any(p.offload_to_cpu for group in groups if group for p in group.fsdp_params)


def is_distributed_type(kind: type) -> bool:
    """By name, since importing torch.distributed.tensor takes a second."""
    return kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def is_sharded(module: torch.nn.Module) -> bool:
    """By FSDP, old or new, or by tensor parallel."""
    return any(
        is_fsdp_unit(part)
        or "_is_fsdp_managed_module" in vars(part)
        or any(is_distributed_type(type(p)) for p in part._parameters.values())
        for part in module.modules()
    )


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor; any other tensor itself."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def wrapper_like(tensor: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The reverse of `local_of`. It does not keep `tensor` alive."""
    kind, spec = type(tensor), getattr(tensor, "_spec", None)
    return lambda local: local if spec is None else kind(local, spec, requires_grad=False)


def join_fake_group(world_size: int) -> None:
    """As rank 0 of a process group whose collectives do nothing, on fake tensors too."""
    importlib.import_module("torch.distributed._tools.fake_collectives")
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=world_size)


def around_sharding_rules(wrap: Callable[[Any], Any]) -> Any:
    """A context. DTensor finds a result's sharding by running the op on whole, fake tensors."""
    owner = importlib.import_module("torch.distributed.tensor._sharding_prop").ShardingPropagator
    names = ("_propagate_tensor_meta_non_cached", "propagate_op_sharding_non_cached")
    _check_hook(all(hasattr(owner, name) for name in names), "record a sharded step")
    wrapped: dict[str, Any] = {name: wrap(getattr(owner, name)) for name in names}
    return mock.patch.multiple(owner, **wrapped)


def autograd_count() -> int:
    """How many autograd nodes this thread has made."""
    return int(torch._C._autograd._get_sequence_nr())


def running_autograd_node() -> int | None:
    """In a backward pass: what `autograd_count` was when the running node was made."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_in_autograd_function() -> bool:
    """The forward of an `autograd.Function` differs from `no_grad` only in this flag."""
    return not torch._C._is_fwd_grad_enabled()


def plain_dispatch() -> Any:
    """A context in which tensors are real again, and nothing is recorded."""
    return _disable_current_modes()


@contextlib.contextmanager
def outside_stand_in_modes() -> Iterator[None]:
    """The caller may still be inside the fake mode, or on the meta device, that built the model."""
    is_meta = torch.get_default_device().type == "meta"
    with plain_dispatch(), torch.device("cpu") if is_meta else contextlib.nullcontext():
        yield


class _Uncompiled(fx.GraphModule):
    def recompile(self) -> Any:
        return None


def uncompiled(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """gdebug runs a graph itself, so the Python code that FX writes for it is only a delay."""
    return _Uncompiled(root, graph)


def is_profiling() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


@contextlib.contextmanager
def as_when_compiling() -> Iterator[None]:
    """A context in which libraries avoid branches that depend on data."""
    session = getattr(torch.compiler, "_compile_session_context", None)
    flag = mock.patch.object(torch.compiler, "_is_compiling_flag", True, create=True)
    with session() if session else flag:
        _check_hook(torch.compiler.is_compiling(), "trace a model as torch.compile does")
        yield


@contextlib.contextmanager
def without_fused_layers() -> Iterator[None]:
    """A library's whole LSTM keeps a workspace of unknown size, and only while autograd is on."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_cudnn_enabled(before[1])


@contextlib.contextmanager
def without_checkpoints(on_met: Callable[[], None]) -> Iterator[None]:
    """`checkpoint` just calls its function. It restores random states, which no graph records."""
    module, probe = torch.utils.checkpoint, mock.Mock()
    met: Callable[[], None] = probe

    def call(function: Callable[..., Any], _preserve: bool, *args: Any) -> Any:
        met()
        return function(*args)

    def around(*_args: Any, **_kwargs: Any) -> Iterator[None]:
        met()
        yield

    hooks: dict[str, Any] = {
        "CheckpointFunction": SimpleNamespace(apply=call),
        "_checkpoint_without_reentrant_generator": around,
        "_checkpoint_without_reentrant_generator_impl": around,  # from 2.14 on
    }
    with mock.patch.multiple(module, create=True, **hooks):
        for is_reentrant in (True, False):
            module.checkpoint(lambda: None, use_reentrant=is_reentrant)
        _check_hook(probe.call_count == 2, "leave out a model's own checkpoint calls")
        met = on_met
        yield


def version_of(tensor: torch.Tensor) -> int:
    """It goes up with each write."""
    return 0 if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def size_expression(size: Any) -> Any:
    """An int, or the sympy expression of a symbolic size."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def size_conditions(sizes: list[Any]) -> list[Any]:
    """What tracing assumed of these symbolic sizes, as sympy expressions."""
    for shapes in (size.node.shape_env for size in sizes if not isinstance(size, int)):
        asserts = shapes.deferred_runtime_asserts.get(None, ())
        return [shapes.replace(each.expr) for each in (*shapes.guards, *asserts)]
    return []


@cache
def has_autocast_rule(target: Any, device_type: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    try:
        return bool(has_kernel(target.name(), f"Autocast{device_type.upper()}"))
    except (RuntimeError, AttributeError, TypeError):
        return False


def profiler_events(profiler: Any) -> list[tuple[str, int, int, int, str]]:
    """Name, start and end in nanoseconds, bytes allocated and device type of each event."""
    return [
        (e.name(), e.start_ns(), e.end_ns(), e.nbytes(), e.device_type().name.lower())
        for e in profiler.profiler.kineto_results.events()
    ]


def uses_onednn(
    shape: tuple[int, ...],
    weight: tuple[int, ...],
    dtype: torch.dtype,
    stride: tuple[int, ...],
    groups: int,
) -> bool:
    """Whether PyTorch gives this CPU convolution to oneDNN."""
    axes = len(weight) - 2
    try:
        tensors = torch.empty(shape, dtype=dtype), torch.empty(weight, dtype=dtype), None
        settings = list(stride), list(weight[2:]), [1] * axes, False, [0] * axes, groups
        return "Mkldnn" in str(torch._C._select_conv_backend(*tensors, *settings))
    except RuntimeError:
        return False


@gc_paused()  # a collection would free tensors that are none of its own
def bytes_held(work: Callable[[], object], kind: str) -> dict[str, tuple[int, int, int]]:
    """For each range "node <name>" of `work`: the bytes held before it, at most, and after it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print at each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with quiet(), torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        work()
    events = profiler_events(profiler)
    spans = {
        name[5:]: (start, end) for name, start, end, _, _ in events if name.startswith("node ")
    }
    begin = min((start for start, _ in spans.values()), default=0)
    changes = sorted(
        (at, size)
        for name, at, _, size, where in events
        if name == "[memory]" and where == kind and at >= begin
    )
    times, held = [at for at, _ in changes], [0, *accumulate(size for _, size in changes)]
    found = {}
    for name, span in spans.items():
        first, last = (bisect_right(times, at) for at in span)
        found[name] = held[first], max(held[first : last + 1]), held[last]
    return found


def drop_tracing_hooks() -> None:
    """PyTorch 2.11 leaves one after a failed export, and then no module can assign a buffer."""
    hooks: Any = torch.nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy":
            del hooks[key]


def leave_out_of_copies(module: torch.nn.Module, kind: type) -> None:
    """Copies and pickles of the module then lack its forward hooks of this class. Call it again
    once those are removed."""
    hooks: Any = module._forward_pre_hooks, module._forward_hooks
    flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called

    def reduce(table: dict[int, Any], holder: dict[int, Any], _protocol: int) -> Any:
        kept = [(key, it) for key, it in table.items() if not isinstance(holder.get(key), kind)]
        return OrderedDict, (), None, None, iter(kept)

    for table, holder in zip((*hooks, *flags), hooks * 2, strict=True):
        vars(table).pop("__reduce_ex__", None)
        if any(isinstance(hook, kind) for hook in holder.values()):
            vars(table)["__reduce_ex__"] = partial(reduce, table, holder)


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def with_backward_hooks(module: torch.nn.Module) -> list[str]:
    """The paths of its parts and parameters that have one."""
    parts = (n for n, m in module.named_modules() if m._backward_hooks or m._backward_pre_hooks)
    hooked = [name or type(module).__name__ for name in parts]
    return hooked + [name for name, tensor in module.named_parameters() if gradient_hooks(tensor)]
