"""The compile backend, as the kernel sees it. All that runs or compiles is in the worker."""

import platform
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from gdebug.backend.capabilities import (
    Capabilities,
    Compiling,
    Inputs,
    Pipeline,
    Recomputing,
    Rung,
    Runner,
    Unavailable,
)
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.optimized import Optimized, StageInfo
from gdebug.backend.protocol import Backend, BackendInfo, Exported
from gdebug.backend.request import OpenRequest
from gdebug.backend.samples import Binder, BoundSample
from gdebug.backends.compile import switches
from gdebug.backends.compile.connection import Connection
from gdebug.backends.compile.executor import CompileExecutor
from gdebug.backends.compile.inputs import SentCall, SentInputs, bound_call, shared_objects
from gdebug.backends.compile.messages import (
    Asked,
    Compiled,
    DynamoCapture,
    Level,
    Ran,
    Switch,
)
from gdebug.backends.compile.options import CompileArguments, CompileOptions, inheriting
from gdebug.backends.compile.parcels import pack
from gdebug.backends.compile.private import state
from gdebug.backends.compile.results import Address, optimized_from
from gdebug.backends.compile.runs import OVER_LIMIT, WholeCalls
from gdebug.backends.compile.script import write_script
from gdebug.backends.pytorch.arrays import find_device
from gdebug.backends.pytorch.axes import resized, resized_along, swept_axes
from gdebug.backends.pytorch.gpu.tf32 import tf32_on
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.state import watch_weights
from gdebug.cache import Cache
from gdebug.errors import ModelError, RunError, UsageError
from gdebug.graph.model import Graph
from gdebug.progress import report
from gdebug.recompute.budget_planner import BudgetPlanner, budget_of
from gdebug.workers.workspace import Workspace

_LEVELS: Mapping[tuple[str, ...] | None, Level] = {
    switches.STAGES[:1]: "aten",
    switches.STAGES[:2]: "post_grad",
}
_NO_STEPS = Unavailable('target="compile" checks one call at a time: steps= needs target="torch".')
_NOT_INHERITED = (
    "The model was compiled with {}. That is not followed: Inductor compiles the whole."
)
_BY_BUDGET = Recomputing(
    lambda _config, under: BudgetPlanner(under),
    Unavailable("The budget is a setting of torch.compile: recompute.code() gives its line."),
)


def open_backend(request: OpenRequest, config: Config) -> Backend:
    if not CompileOptions.accepts(request):
        raise UsageError(
            'target="compile" takes a torch.nn.Module or a function, and no against=. For an '
            "ExportedProgram, pass its .module()."
        )
    state.check_version()
    return CompileBackend(request, config.train)


@dataclass(frozen=True, eq=False)
class _Capture:
    """It serves all inputs that give the same graphs."""

    found: DynamoCapture
    asked: Asked
    sent: SentCall


@dataclass(frozen=True, eq=False, kw_only=True)
class _Export(Exported):
    capture: _Capture


class CompileBackend:
    def __init__(self, request: OpenRequest, train: bool) -> None:
        self._request, self._workspace = request, Workspace()
        self._model, connection = self._workspace.new_path(".model"), Connection.join()
        self._worker, self._leave = (
            connection.worker,
            weakref.finalize(self, connection.leave, self._model),
        )
        try:
            self._surroundings = state.Surroundings.now()
            content = state.users_custom_ops(), request.model, request.loss, self._surroundings
            parts = pack(content, self._model, "The model", is_model=True)
        except BaseException:
            self.close()
            raise
        self._is_outdated = watch_weights(request.model)
        self._arguments: dict[Hashable, Any] = {}
        self._exports: Cache[Hashable, _Export] = Cache(4)
        self._captures: Cache[Hashable, _Capture] = Cache(8)
        self._switches: Cache[Hashable, Mapping[str, Switch]] = Cache(32)
        self._reruns: Cache[Hashable, Any] = request.caches.new(12)
        self._eager_calls: Cache[Hashable, Ran] = Cache(16)
        self._inherited, self._not_inherited = _inherited_from(request.model, parts)
        model = state.uncompiled(request.model)
        title = getattr(model, "__name__", type(model).__name__)
        self.info = BackendInfo(title, _versions, _choices, optimizes_by_running=True)
        self.can = Capabilities(
            new_inputs=lambda _config, _inputs: {},
            samples=self._binder,
            run=self._runner,
            time_runs=lambda asked: nullcontext(partial(self._quickest, asked.config)),
            step=lambda graph, inputs: CompileExecutor(
                self._worker, *self._at(graph, inputs), inputs
            ),
            profile=partial(self._measure, "timing", "profile"),
            measure_memory=partial(self._measure, "measuring memory", "memory"),
            arena=Unavailable(
                'Inductor places its own buffers; a checked run needs target="torch".'
            ),
            save_model=Unavailable("torch.compile makes no model file. node.code has each kernel."),
            custom_passes=Unavailable(
                'Give a pass of your own as compile_options={"post_grad_custom_post_pass": f}.'
            ),
            workaround=self._workaround,
            deployment=partial(self._workaround, names=()),
            recompute=_BY_BUDGET if train else Capabilities.recompute,
            compiler=Compiling(
                partial(self._rerun, "exact"),
                partial(self._rerun, "rounded_anew"),
                self._rungs,
                lambda config: {n: it.places for n, it in self._switches_under(config).items()},
                lambda config: self._call("running eagerly", "misread", self._asked(config)),
                self._reproduce,
                self._reproduce_tracing,
                self._with_eager_draws,
            ),
        )

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        self._workspace.check_open()
        return self._worker.call(doing, method, *arguments)

    def resolve(self, config: Config) -> Config:
        return config

    def _arguments_of(self, config: Config) -> CompileArguments | None:
        return inheriting(config.options_as(CompileOptions).compile_options, self._inherited)

    def _plain(self, config: Config, sent: SentCall) -> Asked:
        arguments = self._arguments_of(config)
        if arguments not in self._arguments:
            pack(arguments, path := self._workspace.new_path(".options"), "compile_options")
            self._arguments[arguments] = path
        device = str(find_device(config.device))
        return Asked(self._model, self._arguments[arguments], sent.path, device, config.train)

    def _capture(self, config: Config) -> _Capture:
        return self.export(config).capture

    def _asked(self, config: Config, inputs: Inputs | None = None) -> Asked:
        """Without `inputs`, on the config's own."""
        known = self._listed(self._capture(config)) if config.disabled else {}
        asked = replace(
            self._capture(config).asked,
            disabled=config.disabled,
            early=switches.early(config.disabled, known),
            budget=budget_of(config.recompute),
        )
        return _on(asked, inputs or self.export(config).inputs)

    def _at(self, graph: Graph, inputs: Inputs) -> tuple[Asked, Level]:
        self._workspace.check_open()
        address: Address = graph.program
        if isinstance(inputs, SentInputs) and inputs.after:
            raise RunError("Only the session's own inputs can be stepped.")
        return _on(address.asked, inputs), address.level

    def export(self, config: Config) -> _Export:
        self._workspace.check_open()
        key = config.inputs, config.device, config.dims, config.options
        return self._exports.get(key, lambda: self._export(config))

    def _bound(self, config: Config, given: GivenInputs) -> Call:
        call = bound_call(self._request.model, given.data)
        is_resized = config.dims and given is config.inputs
        return resized(call, dict(config.dims), limits=self._request.limits) if is_resized else call

    def _export(self, config: Config) -> _Export:
        sent = SentCall(self._workspace, self._request.model, self._bound(config, config.inputs))
        report("Compiling")
        asked = self._plain(config, sent)
        found: DynamoCapture = self._call("compiling", "capture", asked)
        left_out = self._not_inherited + shared_objects(self._request.model, sent.call)
        found = replace(
            found,
            graph=replace(found.graph, program=Address(asked, "dynamo")),
            notices=found.notices + left_out,
            unchecked=found.unchecked + left_out,
        )
        key = found.fingerprint, asked.arguments, asked.device
        capture = self._captures.get(key, lambda: _Capture(found, asked, sent))
        inputs = SentInputs(sent.tensors, sent=sent)
        return _Export(
            capture.found.graph,
            inputs,
            cache(lambda: str(self._call("hashing the weights", "digest", asked))),
            found.notices,
            lambda: self._whole(found).reference(asked, self._eager(asked)),
            lambda: tf32_on([torch.device(asked.device)]),
            is_outdated=self._is_outdated,
            capture=capture,
        )

    def _eager(self, asked: Asked) -> Ran:
        ran: Ran = self._call("running eagerly", "eager", asked)
        self._eager_calls.get((asked.inputs, asked.device), lambda: replace(ran, results={}))
        return ran

    def _whole(self, found: DynamoCapture) -> WholeCalls:
        def eager(asked: Asked) -> Ran:
            return self._eager_calls.peek((asked.inputs, asked.device)) or self._eager(asked)

        return WholeCalls(self._call, found, eager)

    def _listed(self, capture: _Capture) -> Mapping[str, Switch]:
        return self._switches.get(
            capture, lambda: self._call("compiling", "switches", capture.asked)
        )

    def _switches_under(self, config: Config) -> Mapping[str, Switch]:
        asked = self._asked(config, None)
        return self._switches.get(asked, lambda: self._call("compiling", "switches", asked))

    def stages(self, config: Config) -> Sequence[StageInfo]:
        return switches.stages_of(self._listed(self._capture(config)))

    def optimize(self, config: Config) -> Optimized:
        report("Compiling")
        asked, capture = self._asked(config), self._capture(config)
        compiled: Compiled = self._call("compiling", "compile", asked)
        return optimized_from(compiled, Address(asked, "kernels"), self._listed(capture))

    @contextmanager
    def _runner(self, pipeline: Pipeline) -> Iterator[Runner]:
        config, found = pipeline.config, self._capture(pipeline.config).found
        level = _LEVELS.get(pipeline.stages, "kernels") if pipeline.optimize else "dynamo"
        yield lambda inputs: self._whole(found).outputs(self._asked(config, inputs), level)

    def _quickest(self, config: Config, inputs: Inputs, runs: int) -> float:
        return float(self._call("timing", "quickest", self._asked(config, inputs), runs))

    def _measure(self, doing: str, method: str, graph: Graph, inputs: Inputs, *more: Any) -> Any:
        return self._call(doing, method, *self._at(graph, inputs), *more)

    def _rerun(self, method: str, config: Config, inputs: Inputs, *more: Any) -> Any:
        """None if the model does not run in that way."""
        capture = self._capture(config)
        asked = _on(capture.asked, inputs)

        def run() -> list[Any]:
            try:
                results = self._call("running eagerly", method, asked, *more).results
            except (ModelError, RunError):
                return [None]
            return [self._whole(capture.found).named(results)]

        return self._reruns.get((method, asked, more), run)[0]

    def _binder(self, config: Config, is_followed: bool) -> Binder:
        """One compiled function takes the session's inputs and then each sample, as the user's
        would, so a sample runs on the very kernels that it causes to be compiled."""
        if is_followed:
            raise UsageError(_NO_STEPS.reason)
        own, found = self.export(config).inputs, self._capture(config).found
        assert isinstance(own, SentInputs) and own.sent
        example, history = own.sent, [own.sent]
        carried = dict(self._eager(self._asked(config)).carried)

        def bind(given: GivenInputs, dims: Mapping[str, int]) -> BoundSample:
            call = self._bound(config, given)
            if dims:
                axes = swept_axes(example.call, dims, dict(config.dims))
                if example.call.signature(with_sizes=False) != call.signature(with_sizes=False):
                    axes = swept_axes(call, dims, {})
                call = resized_along(call, axes, dims, self._request.limits)
            sent = SentCall(self._workspace, self._request.model, call, carried)
            inputs = SentInputs(sent.tensors, sent=sent, after=tuple(history))
            eager = self._eager(asked := self._asked(config, inputs))
            reference = self._whole(found).reference(asked, eager)
            ran: Ran = self._call("compiling for a sample", "run", asked, "dynamo")
            history.extend([sent] if ran.recompiled else [])
            carried.update(eager.carried)
            recompiled = ran.recompiled
            if ran.is_uncompiled and ran.is_over_limit:
                recompiled = ": ".join(
                    filter(None, (f"{OVER_LIMIT}, so it runs eagerly", recompiled))
                )
            return BoundSample(inputs, call.as_given(), reference, _NO_STEPS, recompiled=recompiled)

        return bind

    def _rungs(self, config: Config) -> Sequence[Rung]:
        return switches.rungs(self._listed(self._capture(config)))

    def _workaround(self, config: Config, names: Collection[str]) -> str:
        arguments = self._arguments_of(config)
        listed = self._listed(self._capture(config))
        off = [*names, *(name for name in listed if name in config.disabled)]
        # An option takes the place of the config's list.
        given = {
            n: it for n, it in self._surroundings.of_inductor.items() if n == "disabled_passes"
        }
        return switches.workaround(off, listed, given | dict(arguments.given if arguments else {}))

    def _reproduce(self, config: Config, *arguments: Any) -> Any:
        return self._call("writing a reproduction", "reproduce", self._asked(config), *arguments)

    def _reproduce_tracing(
        self, config: Config, bounds: tuple[float, float] | None, folder: Path
    ) -> None:
        arguments = self._arguments_of(config)
        write_script(
            folder,
            state.uncompiled(self._request.model),
            self._bound(config, config.inputs),
            config.train,
            arguments.given.get("dynamic") if arguments else None,
            self._surroundings.of_dynamo,
            bounds,
        )
        if why := self._call("trying a reproduction", "try_script", folder / "repro.py"):
            raise UsageError(
                f"A script with your source does not show the fault, so none was written. {why}"
            )

    def _with_eager_draws(self, config: Config) -> Config:
        draws = {switches.DRAWS} if self._capture(config).found.random else set()
        return replace(config, disabled=config.disabled | draws)

    def close(self) -> None:
        self._leave()
        self._workspace.close()


def _inherited_from(model: Any, parts: Sequence[Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The arguments that a compiled model brings, and a sentence on each that is not followed."""
    backend, given = state.compiled_with(model)
    left_out = [f'the backend "{backend}"'] * (backend != "inductor")
    if any(state.compiled_with(part) not in (("inductor", {}), (backend, given)) for part in parts):
        left_out.append("arguments of their own in some of its parts")
    left_out += ["CUDA graphs"] * bool(given.pop("triton.cudagraphs", False))
    return given, tuple(_NOT_INHERITED.format(each) for each in left_out)


def _on(asked: Asked, inputs: Inputs) -> Asked:
    assert isinstance(inputs, SentInputs)
    return replace(asked, inputs=inputs.path, after=tuple(sent.path for sent in inputs.after))


def _choices() -> Mapping[str, Sequence[str]]:
    return {"device": ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]}


def _versions() -> Mapping[str, str]:
    return {"torch": str(torch.__version__), "python": platform.python_version()}
