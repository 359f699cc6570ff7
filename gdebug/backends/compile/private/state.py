"""What the caller has set up for `torch.compile`: read in the kernel, and applied in the worker."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.utils import parametrize

from gdebug.errors import SetupError

TESTED = ((2, 13),)
_CONFIGS = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.fx.experimental._config",
    "torch.compiler.config",
)
_USERS_SETS = (
    "reorderable_logging_functions",
    "ignore_logging_functions",
    "traceable_tensor_subclasses",
    "nontraceable_tensor_subclasses",
)
"""Dynamo fills the other sets of its config by itself, as it runs."""
_RULES = ("_allowed_callable_ids", "_disallowed_callable_ids", "_nonstrict_trace_callable_ids")
_cuda, _mha = torch.backends.cuda, torch.backends.mha


def _call_by_name(name: str, *arguments: str) -> Any:
    """A release that lacks the name must get as far as `check_version`."""
    return getattr(torch._C, name)(*arguments)


_FLAGS: Mapping[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch._C._set_deterministic_algorithms,
    ),
    "oneDNN": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    "cuDNN": (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    "fast path of attention": (_mha.get_fastpath_enabled, _mha.set_fastpath_enabled),
    "flash attention": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient attention": (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "plain attention": (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    **{
        f"precision of {op} in {library}": (
            partial(_call_by_name, "_get_fp32_precision_getter", library, op),
            partial(_call_by_name, "_set_fp32_precision_setter", library, op),
        )
        for library in ("cuda", "mkldnn")
        for op in ("matmul", "conv", "rnn")
    },
}
"""How to read and to set each setting of the whole process."""


def check_version() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) not in TESTED:
        tested = " or ".join(f"{major}.{minor}" for major, minor in TESTED)
        raise SetupError(
            f'target="compile" watches the compiler\'s internals, and is tested with PyTorch '
            f'{tested} only. This is {torch.__version__}: install that, or use target="torch".'
        )


@dataclass(frozen=True)
class Surroundings:
    configs: Mapping[str, Mapping[str, Any]]
    """By module: the settings that were changed."""
    threads: int
    flags: Mapping[str, Any]
    stance: str
    """Of `torch.compiler.set_stance`."""
    autocast: Mapping[str, torch.dtype]
    """By the device types that it is on for."""

    @staticmethod
    def now() -> "Surroundings":
        """A config that was never imported has its defaults."""
        stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
        return Surroundings(
            {name: changed_in(sys.modules[name]) for name in _CONFIGS if name in sys.modules},
            torch.get_num_threads(),
            {name: read() for name, (read, _) in _FLAGS.items()},
            "default" if stance is None else "force_backend" if stance.backend else stance.stance,
            {
                k: torch.get_autocast_dtype(k)
                for k in ("cpu", "cuda")
                if torch.is_autocast_enabled(k)
            },
        )

    @property
    def of_dynamo(self) -> Mapping[str, Any]:
        return self.configs.get(_CONFIGS[0], {})

    @property
    def of_inductor(self) -> Mapping[str, Any]:
        return self.configs.get(_CONFIGS[2], {})

    @property
    def is_switched_off(self) -> bool:
        return self.stance == "force_eager" or bool(self.of_dynamo.get("disable"))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        for name, (read, write) in _FLAGS.items():
            if read() != self.flags[name]:
                write(self.flags[name])
        with contextlib.ExitStack() as stack:
            if self.stance == "force_eager":
                stack.enter_context(torch.compiler.set_stance(self.stance))
            for name, settings in self.configs.items():
                stack.enter_context(import_module(name).patch(dict(settings)))
            yield


def changed_in(config: Any) -> dict[str, Any]:
    changed = config._get_dict(skip_default=True, readonly_values=False)
    return {n: it for n, it in changed.items() if n in _USERS_SETS or not isinstance(it, set)}


def _wrapping(item: Any) -> str | None:
    """`torch.compile` and `torch.compiler.disable` put a module into the same class."""
    is_wrapper = isinstance(item, torch.nn.Module) and type(item).__name__ == "OptimizedModule"
    return type(item.dynamo_ctx).__name__ if is_wrapper else None


def uncompiled(item: Any) -> Any:
    """What `torch.compile` was given, if `item` came from it."""
    if isinstance(item, torch.nn.Module):
        return item._orig_mod if _wrapping(item) not in (None, "DisableContext") else item
    marks = vars(item) if isinstance(item, types.FunctionType) else {}
    is_compiled = "get_compiler_config" in marks and not marks.get("_torchdynamo_disable")
    is_compiled &= marks.get("_torchdynamo_wrapper_id") == id(item)  # `wraps` copies the marks
    return marks.get("_torchdynamo_orig_callable", item) if is_compiled else item


def compiled_with(model: Any) -> tuple[str, dict[str, Any]]:
    """The backend and the arguments of the `torch.compile` that `model` has been through."""
    while model is not None and uncompiled(model) is model:
        model = _called_by(model)
    if model is None:
        return "inductor", {}
    is_module = isinstance(model, torch.nn.Module)
    context = model.dynamo_ctx if is_module else inspect.getclosurevars(model).nonlocals["self"]
    backend = import_module("torch._dynamo.eval_frame").innermost_backend(context.callback)
    given = {"dynamic": context._dynamic, "fullgraph": context.fullgraph or None}
    given = {name: it for name, it in given.items() if it is not None}
    return getattr(backend, "compiler_name", "other"), getattr(backend, "config", {}) | given


def forget_compiling(item: Any) -> None:
    """`torch.compile` refuses a function to which `wraps` has copied a compiled one's marks."""
    if isinstance(item, types.FunctionType):
        vars(item).pop("get_compiler_config", None)


def _called_by(item: Any) -> Any:
    """What a module, a method, a partial or a decorated function hands its call to."""
    if isinstance(item, torch.nn.Module):
        return item._compiled_call_impl or item.forward
    if isinstance(item, types.MethodType | partial):
        return item.func if isinstance(item, partial) else item.__func__
    return vars(item).get("__wrapped__") if isinstance(item, types.FunctionType) else None


def reduced(item: Any) -> tuple[Any, ...] | None:
    """How to pickle the objects of PyTorch's that cannot be pickled."""
    if _wrapping(item):
        return disabled, (item._orig_mod, True, item.dynamo_ctx.msg)
    inner, is_recursive = under_disable(item)
    if inner is not item and not _is_pytorchs(item):
        return disabled, (inner, is_recursive, item._torchdynamo_disable_msg)
    if isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _operator, (str(item),)
    if isinstance(item, torch._ops._OpNamespace):
        return _operator, (item.name,)
    if isinstance(item, torch._library.custom_ops.CustomOpDef):
        parts = item._abstract_fn, item._backward_fn, item._setup_context_fn
        return _custom_op, (item._qualname, item._init_fn, item._schema, *parts)
    return None


def reduced_if_parametrized(module: torch.nn.Module) -> tuple[Any, ...] | None:
    """Its class is made for it alone, and refuses to be pickled."""
    if not parametrize.is_parametrized(module):
        return None
    plain: Any = parametrize.type_before_parametrizations(module)
    return (
        _parametrized,
        (plain, list(vars(module)["_modules"]["parametrizations"])),
        plain.__getstate__(module),
    )


def _parametrized(plain: Any, names: list[str]) -> Any:
    module = plain.__new__(plain)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def under_disable(item: Any) -> tuple[Any, bool]:
    """The function that `torch.compiler.disable` was given and its `recursive`, or else `item`."""
    marks = vars(item) if type(item) is types.FunctionType else {}
    if marks.get("_torchdynamo_disable") and marks.get("_torchdynamo_wrapper_id") == id(item):
        return marks["_torchdynamo_orig_callable"], marks["_torchdynamo_disable_recursive"]
    return item, False


def _is_pytorchs(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function and function.__module__.startswith("torch.")


def disabled(item: Any, is_recursive: bool, reason: str | None = None) -> Any:
    return torch.compiler.disable(item, is_recursive, reason=reason)  # type: ignore[no-untyped-call]


def users_custom_ops() -> list[Any]:
    """Those of `torch.library.custom_op`. A model may call them by name, as `torch.ops.a.b`."""
    defined = list(torch._library.custom_ops.OPDEFS.values())
    return [op for op in defined if op._init_fn.__module__ == "__main__"]


def custom_op_behind(target: Any) -> tuple[str, str, list[Any]] | None:
    """Its name, its schema, and its function, fake kernel, backward and `setup_context`."""
    name = ".".join(str(target).split(".")[:2]).replace(".", "::")
    if (op := torch._library.custom_ops.OPDEFS.get(name)) is None:
        return None
    return name, op._schema, [op._init_fn, op._abstract_fn, op._backward_fn, op._setup_context_fn]


def written_by(name: str, schema: str) -> list[str]:
    arguments = torch._C.parse_schema(name + schema).arguments
    return [a.name for a in arguments if a.alias_info and a.alias_info.is_write]


def _operator(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


_defined: dict[str, Any] = {}


def _custom_op(name: str, function: Any, schema: str, fake: Any, backward: Any, setup: Any) -> Any:
    known = torch._library.custom_ops.OPDEFS.get(name)
    if known is not None and name not in _defined:  # its library has been imported here
        return known
    op = _defined[name] = torch.library.custom_op(
        name, function, mutates_args=written_by(name, schema), schema=schema
    )
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup)
    return op


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def global_hooks() -> list[tuple[Any, str, Any]]:
    """Where `register_module_forward_hook` and its kin have put some."""
    home = torch.nn.modules.module
    tables = ((name, it) for name, it in vars(home).items() if name.startswith("_global_"))
    return [(home, name, table) for name, table in tables if table and "registration" not in name]


def rules_for(items: Iterable[Any]) -> list[tuple[Any, str]]:
    """Those that `allow_in_graph`, `disallow_in_graph` or `nonstrict_trace` has marked."""
    rules, items = sys.modules.get("torch._dynamo.trace_rules"), list(items)
    marked = {rule: getattr(rules, rule)() for rule in _RULES} if rules else {}
    return [(item, rule) for rule, ids in marked.items() for item in items if id(item) in ids]


@contextlib.contextmanager
def ruled(rules: Iterable[tuple[Any, str]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for item, rule in rules:
            if id(item) not in (ids := getattr(import_module("torch._dynamo.trace_rules"), rule)):
                ids.add(id(item))
                stack.callback(ids.remove, id(item))
        yield
