"""Calling the model under Dynamo, with each of its graphs run at a chosen level.

Dynamo's state is the process's, so it holds one history of calls at a time. What was compiled
is kept apart from it, and serves again when the same graph is traced again.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from gdebug.backends.compile.messages import Asked, Level, Ran
from gdebug.backends.compile.parcels import unpack
from gdebug.backends.compile.private import dynamo, inductor, lineage
from gdebug.backends.compile.private.hooks import check_hurry
from gdebug.backends.compile.private.inductor import Compilation, Unit
from gdebug.backends.compile.private.watch import Watch
from gdebug.backends.compile.switches import DRAWS
from gdebug.backends.compile.worker.graphs.fx_routines import aten_routine, run_routine
from gdebug.backends.compile.worker.graphs.kernel_routines import KernelRoutine
from gdebug.backends.compile.worker.graphs.routines import Routine
from gdebug.backends.compile.worker.model import InputCopy, Results, SentModel
from gdebug.backends.frames import relative_scope, source_from
from gdebug.backends.pytorch.modules import cause_of
from gdebug.backends.pytorch.private import without_checkpoints
from gdebug.cache import Cache
from gdebug.errors import GdebugError, OptimizerError, RunError
from gdebug.graph.model import Source

Place = tuple[tuple[str, ...], Source | None]


@dataclass(eq=False)
class Slot:
    """One graph of Dynamo's."""

    module: fx.GraphModule
    prefix: str
    places: dict[str, Place]
    """node → its scope and line"""
    born: Any = None
    """The compilation in which Dynamo last gave it."""
    compilations: dict[Hashable, Compilation] = field(default_factory=dict)
    suppressed: GdebugError | None = None
    """With `suppress_errors`: why it does not compile."""

    def compilation(self, asked: Asked, level: Level) -> Compilation | None:
        keys: list[Hashable] = (
            ["autograd"] if level == "autograd" else [asked.early, (asked.disabled, asked.budget)]
        )
        return next((self.compilations[key] for key in keys if key in self.compilations), None)


class Driver:
    """Is told of each graph that a call runs, and may run it in its own way."""

    def begin(self, example: InputCopy) -> None: ...
    def enter(self, slot: Slot, args: Sequence[Any]) -> None: ...
    def forward(self, results: Results) -> None: ...
    def end(self, results: Results) -> None: ...

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        return run(args)


class Stop(BaseException):
    """A driver ends the call with this."""


class _Retrace(BaseException):
    """The call has to be Dynamo's first, as when a graph is to be compiled in its context."""


@dataclass(frozen=True)
class _CallState:
    asked: Asked
    level: Level
    driver: Driver
    heard: dynamo.Heard
    slots: dict[Hashable, Slot]
    is_repeat: bool
    """Dynamo has been through these inputs already."""


@dataclass
class _Resident:
    program: "Program"
    history: tuple[Path, ...]
    disabled: frozenset[str]
    function: Callable[..., Any]
    is_over_limit: bool = False


_resident: list[_Resident] = []


def reset_dynamo() -> None:
    _resident.clear()
    dynamo.reset()


class Program:
    """A model with the arguments of `torch.compile`."""

    def __init__(self, model: SentModel, asked: Asked) -> None:
        self.model, arguments = model, unpack(asked.arguments, asked.device).content
        self.arguments = arguments.given if arguments else {}
        with model.surrounded():
            self.options = inductor.options_of(arguments)
            with inductor.configured(self.options, frozenset()):
                self.draws_as_eager = inductor.draws_as_eager()
                if model.device.type == "cpu":
                    inductor.check_compiler()
        self._slots: Cache[Hashable, dict[Hashable, Slot]] = Cache(3)
        self._signatures: Cache[Path, Hashable] = Cache(16)
        self._now: _CallState

    def call(
        self, asked: Asked, level: Level, driver: Driver | None = None, is_fresh: bool = False
    ) -> tuple[Ran, dynamo.Heard]:
        """With a driver, no results are kept. `is_fresh` has Dynamo trace it again."""
        with (
            self.model.surrounded(),
            inductor.configured(self.options, asked.disabled, asked.budget),
        ):
            if not is_fresh and self._is_resident(asked):
                try:
                    return self._call(asked, asked.inputs, level, driver)
                except _Retrace:
                    pass
            reset_dynamo()
            function = torch.compile(
                self.model.function,
                backend=self._backend,
                dynamic=self.arguments.get("dynamic"),
                fullgraph=bool(self.arguments.get("fullgraph")),
            )
            _resident[:] = [_Resident(self, (), asked.disabled, function)]
            for earlier in asked.after:
                self._call(asked, earlier, "dynamo", Driver())
            return self._call(asked, asked.inputs, level, driver)

    def _is_resident(self, asked: Asked) -> bool:
        now = _resident[0] if _resident else None
        if now is None or now.program is not self or not now.history:
            return False
        is_same = now.history in (asked.after, (*asked.after, asked.inputs))
        return is_same and (not asked.after or now.disabled ^ asked.disabled <= {DRAWS})

    def _call(
        self, asked: Asked, inputs: Path, level: Level, driver: Driver | None
    ) -> tuple[Ran, dynamo.Heard]:
        model, now, first = self.model, _resident[0], (*asked.after, inputs)[0]
        signature = self._signatures.get(first, lambda: _signature(model.example(first)))
        slots, told = self._slots.get(signature, dict), driver or Driver()

        def work(example: InputCopy) -> Results:
            told.begin(example)
            told.end(results := model.step(now.function, example, asked.train, told.forward))
            return results

        with dynamo.listening() as heard:
            self._now = _CallState(asked, level, told, heard, slots, now.history == (inputs,))
            ran = Ran()
            try:
                example = model.example(inputs)
                with model.calling(asked.train):
                    if driver:
                        work(example)
                    else:
                        ran = model.arrays(work, inputs, example)
            except Stop:
                pass
            except BaseException as error:
                if heard.compilations or not isinstance(error, GdebugError):
                    _resident.clear()
                if isinstance(error, Exception) and not isinstance(error, GdebugError):
                    raise RunError(cause_of(error)) from None
                raise
        is_new = heard.compilations or heard.is_over_limit or not now.history
        if is_new and inputs not in now.history:
            now.history += (inputs,)
        now.is_over_limit |= heard.is_over_limit
        return replace(ran, is_over_limit=now.is_over_limit), heard

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        now, forms = self._now, lineage.label_dynamo(module)
        if now.is_repeat and not now.asked.after:
            raise _Retrace  # a first call would specialize what a second one leaves open
        bodies = [part.code for part in module.modules() if isinstance(part, fx.GraphModule)]
        lines = [node.stack_trace for node in module.graph.nodes]
        owner = self.model.paths.get(id(dynamo.frames_self()), "")
        examples = [dynamo.example_of(node) for node in module.graph.find_nodes(op="placeholder")]
        key = repr((bodies, lines, owner, list(map(_described, examples)), torch.is_grad_enabled()))
        if is_new := key not in now.slots:
            prefix = f"g{now.heard.graphs_run}." if now.heard.graphs_run else ""
            places = {node.name: self._place(node, owner) for node in module.graph.nodes}
            now.slots[key] = Slot(lineage.copy_of(module), prefix, places)
        slot = now.slots[key]
        is_stale = dynamo.is_symbolic(module) or not slot.compilation(now.asked, now.level)
        if is_stale and not slot.suppressed:
            self._compile(slot, module, inputs, forms)  # which also adds Inductor's guards
        if is_new and dynamo.suppresses_errors():
            slot.suppressed = _failure(slot.compilation(now.asked, now.level), now.asked)
        if slot.suppressed:
            raise slot.suppressed  # Dynamo then leaves the frame to Python
        slot.born = dynamo.compilation_id()
        return lambda *args: self._run_slot(slot, args)

    def _place(self, node: fx.Node, owner: str) -> Place:
        """Dynamo's paths begin at the frame's own variables, and not at the model."""
        called = (key.partition("@")[0] for key in node.meta.get("nn_module_stack", ()))
        paths = [owner, *(self.model.paths.get(int(key), "") for key in called if key.isdecimal())]
        innermost = next(filter(None, reversed(paths)), "")
        around = sorted({p for p in paths if p and f"{innermost}.".startswith(f"{p}.")}, key=len)
        return relative_scope(around), source_from(node.stack_trace or "")

    def _compile(
        self, slot: Slot, module: fx.GraphModule, inputs: Sequence[Any], forms: Any
    ) -> None:
        asked, level = self._now.asked, self._now.level
        watch = Watch(asked.disabled, slot.prefix, forms)
        if level == "autograd":
            slot.compilations["autograd"] = made = Compilation(watch, self._run_unit, False)
            made.trace_alone(module, inputs)
            return
        made = Compilation(watch, self._run_unit, inductor.is_replayable(module))
        made.is_deferred = level != "kernels"
        made.compile(module, inputs)
        is_shared = made.is_replayable and not made.error
        slot.compilations[asked.early if is_shared else (asked.disabled, asked.budget)] = made

    def _run_slot(self, slot: Slot, args: Sequence[Any]) -> Any:
        now = self._now
        check_hurry()
        now.driver.enter(slot, args)
        now.heard.graphs_run += 1
        if now.level == "dynamo":
            # A graph's checkpoints only tell the partitioner what to repeat. Run as they are, they
            # repeat dropout with another mask, and refuse a write to a buffer.
            with without_checkpoints(lambda: None) if torch.is_grad_enabled() else nullcontext():
                return now.driver.visit(slot, list(args), lambda given: slot.module(*given))
        if (compilation := slot.compilation(now.asked, now.level)) is None:
            raise _Retrace
        if compilation.error:
            raise compilation.error
        return compilation.function(*args)

    def _run_unit(self, unit: Unit, args: list[Any]) -> Sequence[Any]:
        now = self._now

        def run(given: list[Any]) -> Sequence[Any]:
            if now.level == "kernels":
                outputs: Sequence[Any] = unit.build(now.asked.disabled).load()(given)
                return outputs
            with torch.no_grad():
                return run_routine(routine_of(unit, now.asked, now.level), given)

        return now.driver.visit(unit, args, run)


def _failure(compilation: Compilation | None, asked: Asked) -> GdebugError | None:
    """It builds the C++, since a plain `torch.compile` does that while Dynamo waits."""
    if compilation is None or compilation.error:
        return compilation.error if compilation else None
    try:
        for unit in compilation.units:
            unit.build(asked.disabled).load()
    except OptimizerError as error:
        return error
    return None


def _signature(example: InputCopy) -> Hashable:
    marks = [(t.requires_grad, t.storage_offset(), repr(vars(t))) for t in example.tensors.values()]
    storages = [t.untyped_storage().data_ptr() for t in example.tensors.values() if not t.is_sparse]
    return example.call.signature(), repr(marks), tuple(map(storages.index, storages))


def _described(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    strides = example.stride() if example.layout == torch.strided else None
    return example.dtype, example.device, example.shape, strides, example.requires_grad


def kernels_of(unit: Unit, asked: Asked) -> KernelRoutine | None:
    """None for a graph that has no op."""
    build = unit.build(asked.disabled)
    if build.error and not build.generated:
        raise build.error
    if build.generated and "kernels" not in build.routines:
        assert build.watch.post_grad is not None
        made = KernelRoutine(build.generated, build.watch.post_grad)
        build.routines["kernels"] = made
    return build.routines.get("kernels")


def routine_of(unit: Unit, asked: Asked, level: Level) -> Routine:
    """It is called in the program's surroundings."""
    if level == "kernels" and (kernels := kernels_of(unit, asked)):
        return kernels.routine
    if level == "post_grad":
        build = unit.build(asked.disabled, only_passes=True)
        if module := build.watch.post_grad:
            if level not in build.routines:
                build.routines[level] = aten_routine(module)
            found: Routine = build.routines[level]
            return found
        if build.error:
            raise build.error
    own: Routine = unit.routine or aten_routine(unit.aten)
    unit.routine = own
    return own
