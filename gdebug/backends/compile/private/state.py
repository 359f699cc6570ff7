"""What the caller has set up for `torch.compile`: read in the kernel, and applied in the worker."""

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from gdebug.errors import SetupError

TESTED = ((2, 13),)
_CONFIGS = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.fx.experimental._config",
)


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
    matmul: str
    dtype: torch.dtype
    is_deterministic: bool
    uses_onednn: bool
    autocast: Mapping[str, torch.dtype]
    """By the device types that it is on for."""

    @staticmethod
    def now() -> "Surroundings":
        """A config that was never imported has its defaults."""
        return Surroundings(
            {name: changed_in(sys.modules[name]) for name in _CONFIGS if name in sys.modules},
            torch.get_num_threads(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            bool(torch.backends.mkldnn.enabled),
            {
                k: torch.get_autocast_dtype(k)
                for k in ("cpu", "cuda")
                if torch.is_autocast_enabled(k)
            },
        )

    @property
    def of_dynamo(self) -> Mapping[str, Any]:
        return self.configs.get(_CONFIGS[0], {})

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        torch.backends.cuda.matmul.fp32_precision = self.matmul
        torch.set_default_dtype(self.dtype)
        torch._C._set_deterministic_algorithms(self.is_deterministic)
        torch._C._set_mkldnn_enabled(self.uses_onednn)
        with contextlib.ExitStack() as stack:
            for name, settings in self.configs.items():
                stack.enter_context(import_module(name).patch(dict(settings)))
            yield


def changed_in(config: Any) -> dict[str, Any]:
    """Dynamo keeps modules and functions in sets, which it fills by itself as it runs."""
    changed = config._get_dict(skip_default=True, readonly_values=False)
    return {name: value for name, value in changed.items() if not isinstance(value, set)}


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
    return marks.get("_torchdynamo_orig_callable", item) if is_compiled else item


def reduced(item: Any) -> tuple[Any, ...] | None:
    """How to pickle the objects of PyTorch's that cannot be pickled."""
    if _wrapping(item):
        return _disabled, (item._orig_mod, True, item.dynamo_ctx.msg)
    marks = vars(item) if isinstance(item, types.FunctionType) else {}
    if marks.get("_torchdynamo_disable") and marks.get("_torchdynamo_wrapper_id") == id(item):
        is_recursive, reason = (marks[f"_torchdynamo_disable_{it}"] for it in ("recursive", "msg"))
        if not _is_pytorchs(item):
            return _disabled, (marks["_torchdynamo_orig_callable"], is_recursive, reason)
    if isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _operator, (str(item),)
    if isinstance(item, torch._library.custom_ops.CustomOpDef):
        parts = item._abstract_fn, item._backward_fn, item._setup_context_fn
        return _custom_op, (item._qualname, item._init_fn, item._schema, *parts)
    return None


def _is_pytorchs(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function and function.__module__.startswith("torch.")


def _disabled(item: Any, is_recursive: bool, reason: str | None) -> Any:
    return torch.compiler.disable(item, is_recursive, reason=reason)  # type: ignore[no-untyped-call]


def users_custom_ops() -> list[Any]:
    """Those of `torch.library.custom_op`. A model may call them by name, as `torch.ops.a.b`."""
    defined = list(torch._library.custom_ops.OPDEFS.values())
    return [op for op in defined if op._init_fn.__module__ == "__main__"]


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
    arguments = torch._C.parse_schema(name + schema).arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    op = _defined[name] = torch.library.custom_op(
        name, function, mutates_args=written, schema=schema
    )
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup)
    return op


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_allowed_in_graph(item: Any) -> bool:
    rules = sys.modules.get("torch._dynamo.trace_rules")
    return rules is not None and id(item) in rules._allowed_callable_ids
