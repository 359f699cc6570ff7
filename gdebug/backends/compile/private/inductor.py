"""Calling AOTAutograd and Inductor, so that each graph that they compile becomes a `Unit`."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import get_metrics_context
from torch._functorch import config as autograd_config
from torch._functorch.partitioners import default_partition
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor import codecache, compile_fx, config, cpp_builder, exc
from torch._inductor.virtualized import V
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from gdebug.backends.compile.options import CompileArguments
from gdebug.backends.compile.private import dynamo, lineage, passes
from gdebug.backends.compile.private.generated import Generated, compile_kernels
from gdebug.backends.compile.private.hooks import hook
from gdebug.backends.compile.private.state import changed_in
from gdebug.backends.compile.private.watch import Watch, current
from gdebug.backends.compile.switches import VECTORIZE, options_without
from gdebug.errors import GdebugError, OptimizerError, SetupError, UsageError

_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
"""Their keys ignore the switches. The cache of built C++ goes by the source, so it is safe."""
_UNWATCHABLE = ("cpp_wrapper", "fx_wrapper", "triton.cudagraphs", "memory_planning")


def use_cache_folder(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    codecache._HEADER_DIR = str(folder / "precompiled_headers")
    codecache._HEADER_LOCK_DIR = str(folder / "precompiled_headers" / "locks")


def options_of(arguments: CompileArguments | None) -> dict[str, Any]:
    """Inductor's, as `torch.compile` reads them. It is called in the caller's surroundings."""
    given = arguments.given if arguments else {}
    own = arguments.inductor if arguments else {}
    try:
        stock: Any = torch._TorchCompileInductorWrapper
        options: dict[str, Any] = stock(given.get("mode"), own, given.get("dynamic")).config
    except RuntimeError as error:
        raise UsageError(f"In compile_options: {str(error).partition(', known')[0]}.") from None
    with config.patch(options):
        for name in (name for name in _UNWATCHABLE if getattr(config, name)):
            raise UsageError(f"gdebug cannot follow the code that Inductor writes with {name} on.")
    return options


def draws_as_eager() -> bool:
    return bool(config.fallback_random)


def check_compiler() -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise SetupError(
            f"torch.compile needs a C++ compiler on the CPU. {error}. Install g++ or clang++, or "
            "name yours in the variable CXX."
        ) from None


@contextlib.contextmanager
def configured(
    options: Mapping[str, Any], disabled: frozenset[str], budget: float | None = None
) -> Iterator[None]:
    autograd: dict[str, Any] = {"enable_autograd_cache": False}
    autograd |= {} if budget is None else {"activation_memory_budget": budget}
    with (
        config.patch({**options, **options_without(disabled), **_NO_CACHES}),
        autograd_config.patch(autograd),
    ):
        yield


def failure_of(error: Exception) -> GdebugError:
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, GdebugError):
        return cause
    text = "\n".join(str(cause).strip().splitlines()[:8])[:1500]
    return OptimizerError(f"The compiler fails. {type(cause).__name__}: {text}")


@dataclass(eq=False)
class Build:
    """What Inductor made of one ATen graph under some switches."""

    watch: Watch
    settings: dict[str, Any]
    function: Any = None
    error: GdebugError | None = None
    is_loaded: bool = False
    routines: dict[str, Any] = field(default_factory=dict)

    @property
    def generated(self) -> Generated | None:
        """None for a graph that has no op."""
        found: Generated | None = self.watch.generated
        return found

    def load(self) -> Any:
        """The function, once its C++ is compiled."""
        if self.generated and not self.is_loaded and not self.error:
            try:
                with config.patch(self.settings):
                    compile_kernels(self.generated)
            except Exception as error:
                self.error = failure_of(error)
        if self.error:
            raise self.error
        self.is_loaded = True
        return self.function


@dataclass(eq=False)
class Unit:
    """One ATen graph: a Dynamo graph in inference, or its forward or its backward half."""

    aten: fx.GraphModule
    owner: Any
    run: Callable[["Unit", list[Any]], Sequence[Any]]
    is_backward: bool = False
    compile_again: Callable[[fx.GraphModule], Any] | None = None
    builds: dict[frozenset[str], Build] = field(default_factory=dict)
    routine: Any = None
    _boxed_call: bool = field(default_factory=lambda: True)
    """AOTAutograd then passes one list. It must be the instance's own, since it is copied."""

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self.run(self, args)

    def build(self, disabled: frozenset[str], only_passes: bool = False) -> Build:
        """It may hold an error. Where the graph cannot be compiled again, it has one build."""
        if self.compile_again is None:
            return next(iter(self.builds.values()))
        known = self.builds.pop(disabled, None)
        if known is None or (known.watch.stops_after_passes and not only_passes):
            watch = Watch(disabled, self.owner.prefix, stops_after_passes=only_passes)
            known = _build(watch, functools.partial(self.compile_again, lineage.copy_of(self.aten)))
        self.builds[disabled] = known
        if len(self.builds) > 8:
            del self.builds[next(iter(self.builds))]
        return known


def _build(watch: Watch, work: Callable[[], Any]) -> Build:
    build = Build(watch, changed_in(config))
    if VECTORIZE in watch.disabled:  # other flags would take another precompiled header
        build.settings["cpp.simdlen"] = None
    try:
        with watch.active():
            build.function = work()
    except passes.PassesDone:
        pass
    except Exception as error:
        if isinstance(error, dynamo.FOR_DYNAMO) and CompileContext.try_get():
            raise
        build.error = failure_of(error)
    return build


@dataclass(eq=False)
class Compilation:
    """What AOTAutograd made of one Dynamo graph."""

    watch: Watch
    run: Callable[[Unit, list[Any]], Sequence[Any]]
    is_replayable: bool
    """Other switches need only Inductor again: there is no backward pass, and no guard to add."""
    is_deferred: bool = False
    """Inductor has not been asked for yet."""
    function: Any = None
    error: GdebugError | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Inductor's config is per thread, and a card's backward pass has its own."""
    units: list[Unit] = field(default_factory=list)

    @property
    def prefix(self) -> str:
        return self.watch.prefix

    def _unit(self, module: fx.GraphModule, is_backward: bool = False) -> Unit:
        self.units.append(Unit(lineage.copy_of(module), self, self.run, is_backward))
        return self.units[-1]

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        _compiling.append(self)
        self.settings = changed_in(config)
        try:
            with self.watch.active():
                table = passes.decompositions(self.watch)
                self.function = compile_fx.compile_fx(
                    module, inputs, self._inner, decompositions=table
                )
        except dynamo.FOR_DYNAMO:
            raise
        except Exception as error:
            self.error = failure_of(error)
        finally:
            _compiling.pop()

    def trace_alone(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """With the ops that eager mode runs, and all that it saves for the backward pass."""

        def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            lineage.label_aten(joint, self.watch.forms)
            return default_partition(joint, *args, **kwargs)

        self.function = aot_autograd(
            fw_compiler=lambda graph, _inputs: self._unit(graph),
            bw_compiler=lambda graph, _inputs: self._unit(graph, is_backward=True),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, inputs)

    def _inner(self, module: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        work = functools.partial(compile_fx.compile_fx_inner, module, inputs, **kwargs)
        if self.is_replayable:
            current().root = module
            return work()
        unit = self._unit(module, kwargs.get("is_backward", False))
        watch = Watch(self.watch.disabled, self.prefix, root=module)
        with config.patch(self.settings):
            unit.builds[watch.disabled] = _build(watch, work)
        return unit

    def forward(self, original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Unit:
        lineage.label_aten(module, self.watch.forms)
        unit, context, fake_mode = self._unit(module), copy.copy(TracingContext.get()), V.fake_mode
        outer = CompileContext.get()

        def again(graph: fx.GraphModule) -> Any:
            with (
                compile_context(outer),
                tracing(context),
                get_metrics_context(),
                V.set_fake_mode(fake_mode),
                _use_lazy_graph_module(True),
                enable_python_dispatcher(),
                torch.no_grad(),
                torch._C._DisableAutocast(),
            ):
                context.output_strides = None
                return original(graph, *args, **kwargs)

        unit.compile_again = again
        if not self.is_deferred:
            watch = Watch(self.watch.disabled, self.prefix)
            unit.builds[watch.disabled] = _build(watch, lambda: original(module, *args, **kwargs))
        return unit


_compiling: list[Compilation] = []


def is_replayable(module: fx.GraphModule) -> bool:
    return not (torch.is_grad_enabled() or config.freezing or dynamo.is_symbolic(module))


@hook(compile_fx, "compile_fx_forward")
def _forward(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _compiling:  # a reproduction is being tried
        return original(*args, **kwargs)
    compilation = _compiling[-1]
    if compilation.is_replayable and not kwargs["is_inference"]:  # the model turns gradients on
        compilation.is_replayable = False
    if compilation.is_replayable:
        return compilation.forward(original, *args, **kwargs)
    return original(*args, **kwargs)
