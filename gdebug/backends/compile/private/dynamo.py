"""Watching Dynamo: its breaks, guards, reasons to recompile, and the numbers that it worked out."""

import contextlib
import dis
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame, exc, guards, symbolic_convert, trace_rules
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import CompileContext, TracingContext
from torch.fx.experimental.symbolic_shapes import free_symbols

from gdebug.backends.compile.private.hooks import hook
from gdebug.backends.frames import source_from
from gdebug.graph.model import Break, Source

FOR_DYNAMO = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)
"""A backend raises these to make Dynamo trace again, or leave a frame to Python."""
_Translator: Any = symbolic_convert.InstructionTranslatorBase
trace_rules.get_torch_obj_rule_map()  # it is made once, so before any session's patch to PyTorch
_BY_VALUE = ("CONSTANT_MATCH", "EQUALS_MATCH", "SHAPE_ENV", "SEQUENCE_LENGTH")


@dataclass(frozen=True)
class RawGuard:
    kind: str
    name: str
    text: str
    source: Source | None


@dataclass
class Heard:
    """What Dynamo told during one call."""

    breaks: list[tuple[Break, Any, int]] = field(default_factory=list)
    """Each with the compilation that met it, and the value of `graphs_run` then."""
    inlined: set[int] = field(default_factory=set)
    """The positions of those that it met inside a function that it was inlining."""
    guards: list[RawGuard] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    numbers: dict[tuple[str, int, str], Any] = field(default_factory=dict)
    """(file, line, variable) → the first number that was assigned there"""
    graphs_run: int = 0
    compilations: int = 0
    is_over_limit: bool = False
    suppressed: list[Break] = field(default_factory=list)
    """Those of the breaks that are errors, which `suppress_errors` hid."""


_heard = [Heard()]


@contextlib.contextmanager
def listening() -> Iterator[Heard]:
    _heard.append(Heard())
    try:
        yield _heard[-1]
    finally:
        _heard.pop()


def reset() -> None:
    torch._dynamo.reset()
    symbolic_convert._import_module.cache_clear()


def suppresses_errors() -> bool:
    return bool(torch._dynamo.config.suppress_errors)


def compilation_id() -> Any:
    return CompileContext.current_compile_id()


def frames_self() -> Any:
    """In a backend: the `self` of the frame that is being compiled."""
    return symbolic_convert.InstructionTranslator.current_tx().f_locals.get("self")


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_symbolic(module: fx.GraphModule) -> bool:
    examples = (example_of(node) for node in module.graph.nodes)
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat)
    return any(free_symbols(example) for example in examples if isinstance(example, kinds))


def is_transformed(data: Any) -> bool:
    """Whether it is a tensor inside `vmap` or `grad`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return isinstance(data, torch.Tensor) and bool(is_wrapped(data))


def hint_of(size: Any) -> Any:
    """The number that a symbolic one is for the example, or None if the data decides."""
    is_symbol = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.hint if is_symbol else size


def _source(stack: Iterable[traceback.FrameSummary] | None) -> Source | None:
    return source_from("".join(traceback.format_list(list(stack)))) if stack else None


@hook(_Translator, "log_graph_break")
def _break(original: Any, self: Any, code_options: Any, reason: str, exc: Any) -> None:
    if not exc.logged:
        text = str(getattr(exc, "msg", reason))
        why = re.search(r"Explanation: (.*)", text)
        kind = getattr(exc, "gb_type", None) or text.strip().partition("\n")[0]
        stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
        _heard[-1].inlined.update([len(_heard[-1].breaks)] * (len(stack) > 1))
        found = Break(
            f"{kind.rstrip('.')}. {why[1].strip()}" if why else kind,
            _source(stack),
            tuple(re.findall(r"Hint: (.*)", text)),
            bool(getattr(exc, "skip_frame", False)),
        )
        _heard[-1].breaks.append((found, compilation_id(), _heard[-1].graphs_run))
    original(self, code_options, reason, exc)


@hook(convert_frame, "format_error_msg")
def _gives_up(original: Any, error: Exception, code: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(error, exc.Unsupported | exc.UserError):
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        line = linecache.getline(code.co_filename, code.co_firstlineno).strip()
        found = Break(
            f"An error that suppress_errors hides. {cause}",
            Source(code.co_filename, code.co_firstlineno, line),
            ("Open the session with suppress_errors off, and blame() looks for its cause.",),
            skips_frame=True,
        )
        _heard[-1].breaks.append((found, None, _heard[-1].graphs_run))
        _heard[-1].suppressed.append(found)
    return original(error, code, *args, **kwargs)


@hook(convert_frame, "exceeds_recompile_limit")
def _limit(original: Any, *args: Any, **kwargs: Any) -> Any:
    answer = original(*args, **kwargs)
    _heard[-1].is_over_limit |= answer[0]
    return answer


@hook(guards.CheckFunctionManager, "__init__")
def _guards(original: Any, self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    original(self, code, output, *args, **kwargs)
    _heard[-1].compilations += 1
    for guard in output.guards:
        kind, name = guard.create_fn_name(), guards.strip_local_scope(guard.name)
        texts = [name]
        if kind == "TENSOR_MATCH":
            form = output.input_source_to_sizes_strides.get(guard.originating_source, {})
            fixed = guards.convert_to_concrete_values(form.get("size", ()))
            sizes = ", ".join("any" if n is None else str(n) for n in fixed)
            texts = [f"{name} keeps its dtype, device, strides and the shape [{sizes}]"]
        elif kind in _BY_VALUE:
            parts = (text for text in guard.code_list or () if "___check_type_id" not in text)
            texts = list(map(guards.strip_local_scope, parts))
        source = _source(guard.user_stack)
        _heard[-1].guards += [RawGuard(kind, name, text, source) for text in texts]


@hook(convert_frame, "get_and_maybe_log_recompilation_reasons")
def _recompiles(original: Any, *args: Any, **kwargs: Any) -> Any:
    reasons = original(*args, **kwargs)
    for reason in reasons[:1]:  # against the latest compilation
        text = re.sub(r"^\d+/\d+(_\d+)?: ", "", reason).partition("\n")[0]
        _heard[-1].reasons.append(re.sub(r"\s+# .*", "", text))
    return reasons


@hook(_Translator, "STORE_FAST")
def _assignment(original: Any, self: Any, instruction: Any) -> None:
    value, number = self.stack[-1], None
    if type(value) is ConstantVariable:
        number = value.value
    elif type(value) is SymNodeVariable:
        number = hint_of(value.sym_num)
    if isinstance(number, int | float):
        place = self.f_code.co_filename, self.lineno, instruction.argval
        _heard[-1].numbers.setdefault(place, number)
    original(self, instruction)


for _kind in (_Translator, *_Translator.__subclasses__()):  # each has a table of its methods
    for _each in (_kind, *_kind.__subclasses__()):
        _each.dispatch_table[dis.opmap["STORE_FAST"]] = _Translator.STORE_FAST
