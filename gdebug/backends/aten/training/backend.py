"""The torch backend for a training step."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gdebug.backend.capabilities import NO_REDUCTION, Inputs, Recomputing, Unavailable
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.optimized import Optimized, StageInfo, with_repeats
from gdebug.backend.planner import CodeTrial, KeyedPlan, Plan, Planner
from gdebug.backend.protocol import Backend, Exported
from gdebug.backend.reference import EagerRecord
from gdebug.backend.request import OpenRequest
from gdebug.backends.aten import pipeline
from gdebug.backends.aten.base import AtenBackend, autocast_precision, exported_for, inputs_from
from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.aten.training import caveats
from gdebug.backends.aten.training.costs import Costs
from gdebug.backends.aten.training.forecast.card import CardCosts
from gdebug.backends.aten.training.forecast.optimizers import OptimizerSteps
from gdebug.backends.aten.training.forecast.ranks import RankJob, Ranks
from gdebug.backends.aten.training.forecast.refusals import refusing, why_not_run
from gdebug.backends.aten.training.forecast.sizes import Resizable
from gdebug.backends.aten.training.formulas import formulas
from gdebug.backends.aten.training.joint import Joint, Setup, input_names, record_step
from gdebug.backends.aten.training.options import AtenTrainingOptions
from gdebug.backends.aten.training.runtime.applied import applied
from gdebug.backends.aten.training.runtime.installed import InstalledPlan
from gdebug.backends.aten.training.step import step_graph, with_plan
from gdebug.backends.aten.training.trial import caching_configs, try_on_model
from gdebug.backends.digest import model_digest, wiring
from gdebug.backends.oversize import check_values
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.arrays import find_device
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.private import outside_stand_in_modes, version_of
from gdebug.backends.pytorch.reference import autograd_step
from gdebug.backends.pytorch.state import checksums, is_plain
from gdebug.backends.pytorch.watching.moment import MicroBatch
from gdebug.cache import Cache
from gdebug.errors import ModelError, UsageError
from gdebug.graph.model import Graph, Provenance
from gdebug.graph.recompute import recomputed
from gdebug.recompute.graph_planner import GraphPlanner

_PASSES = ("RemoveNoOps", "RemoveMutation", "DeadCode")
"""The others take weights as constants, or write over what a repeat would read."""
_NO_MODULE = Unavailable(
    "A plan cannot be put on a function or a TorchScript module. Open the nn.Module itself, with "
    "loss=, or call what session.recompute.apply() returns."
)


def open_backend(request: OpenRequest, config: Config) -> Backend:
    model = request.model
    if not callable(model) or isinstance(
        model, type | torch.export.ExportedProgram | torch.onnx.ONNXProgram
    ):
        raise ModelError(
            f'train=True with target="torch" takes a torch.nn.Module or a function, not '
            f"{type(model).__name__}. An ExportedProgram has one as .module()."
        )
    title = getattr(model, "__name__", type(model).__name__)
    return TorchTrainingBackend(title, modules.as_module(model), request)


@dataclass(eq=False)
class _Recorded:
    call: Call
    setup: Setup
    joint: Joint | None
    """None for the step of a rank."""
    graph: Graph
    notices: Sequence[str]
    unplanned: Cache[Hashable, Optimized] = field(default_factory=lambda: Cache(4))


class TorchTrainingBackend(AtenBackend):
    def __init__(self, title: str, module: torch.nn.Module, request: OpenRequest) -> None:
        super().__init__(title, [], request.caches, request.limits)
        self._module, self._loss, self._parallelize = module, request.loss, request.parallelize
        self._calls = modules.BoundCalls(module)
        self._examples: WeakKeyDictionary[GivenInputs, Resizable] = WeakKeyDictionary()
        self._costs, self._ranks = {False: Costs(), True: CardCosts()}, Ranks()
        self._steps: Cache[Hashable, _Recorded] = Cache(4)
        self._exports: Cache[Hashable, tuple[_Recorded, Exported]] = Cache(4)
        self._trainable: tuple[bool, ...] = ()
        self._contents: tuple[int, list[int]] | None = None
        """The version and the checksums of the weights, when they were last read."""
        self._version = self._uncounted_writes = 0
        self.can = replace(
            refusing(self.can, lambda config: self.export(config).graph),
            notice_writes=lambda _config: self._notice_writes(),
            reduce=NO_REDUCTION,
            save_model=Unavailable(
                "A training step is no model to save. Use session.recompute.install()."
            ),
            recompute=Recomputing(
                self._planner,
                self._apply,
                checkpoint_caveats=self._checkpoint_caveats,
                install=_NO_MODULE if modules.is_wrapper(module) else self._install,
                try_code=self._try_code,
                optimizer_step=OptimizerSteps().of,
                size_of=lambda config, axis: self._example(config).size_of(axis, dict(config.dims)),
            ),
        )

    def resolve(self, config: Config) -> Config:
        """A config that is set inside `torch.autocast` takes its dtype, unless it has its own."""
        options, is_new = config.options_as(AtenTrainingOptions), config.context is None
        if is_new and options.precision is None:
            options = replace(options, precision=autocast_precision(config.device))
        if (options.plan_for or options.world_size > 1) and config.device != "cpu":
            raise UsageError(
                "plan_for= and world_size= record without a device. Leave device= out, and pass "
                'plan_for="cuda" for the kernels of a card.'
            )
        if options.world_size > 1 and modules.is_wrapper(self._module):
            raise UsageError("world_size= needs the nn.Module itself, with loss=.")
        if is_new:
            self._calls.get(config.inputs)  # a function's modules are found by calling it
        # On another thread, a cell may be freezing and thawing parameters right now.
        if is_new or threading.current_thread() is threading.main_thread():
            self._trainable = tuple(p.requires_grad for p in self._module.parameters())
            self._version = _version_of(self._module)
        context = self._trainable, self._version, self._uncounted_writes
        return replace(config, options=options, context=context)

    def _notice_writes(self) -> None:
        """The recorded step follows them, but earlier results do not hold for the new weights."""
        version = _version_of(self._module)
        was, now = self._contents, checksums((*self._module.parameters(), *self._module.buffers()))
        self._uncounted_writes += was is not None and was[0] == version and was[1] != now
        self._contents, self._version = (version, now), version

    def _elsewhere(self, planned: torch.device) -> list[str]:
        kinds = ("cpu", "meta", planned.type)
        home = next(
            (p.device for p in self._module.parameters() if p.device.type not in kinds), None
        )
        if home is None:
            return []
        return [
            f"The model is on {home}, but this step is for {planned}, whose kernels keep other "
            f'values. Pass device="{home}" to plan for the device that you train on.'
        ]

    def _example(self, config: Config) -> Resizable:
        return self._examples.setdefault(config.inputs, Resizable(self._calls.get(config.inputs)))

    def _bound(self, config: Config) -> tuple[_Recorded, Exported]:
        self._check_open()
        key = config.inputs, config.device, config.dims, config.options, _trainable(config)
        return self._exports.get(key, lambda: self._bind(config))

    @outside_stand_in_modes()
    def _bind(self, config: Config) -> tuple[_Recorded, Exported]:
        given, options = config.inputs.data, config.options_as(AtenTrainingOptions)
        moment = given.moment if isinstance(given, MicroBatch) else None
        setup = Setup(
            find_device(config.device), LOW.get(options.precision or ""), self._loss, moment
        )
        setup, example = replace(setup, for_card=bool(options.plan_for)), self._example(config)
        modules.refuse_lazy(self._module)
        if self._contents is None:
            self._notice_writes()
        call = example.at(dict(config.dims), self._limits)
        if options.world_size > 1:
            job = RankJob(self.info.title, self._module, call, setup, self._parallelize)
            graph, notices = self._ranks.record(job, options.world_size)
            exported = Exported(graph, Inputs({}), lambda: model_digest(wiring(graph), ()), notices)
            return _Recorded(call, setup, None, graph, notices), exported
        state = modules.training_setup(self._module, setup.device)
        left_out = caveats.of_gradients(self._module, given)
        of_model = tuple(state.items()), left_out, _trainable(config)
        key = call.signature(), of_model, setup.device, options, moment
        record = partial(self._record, example, call, setup, left_out)
        recorded = self._steps.peek(key)
        if recorded and recorded.joint and recorded.joint.is_trace:  # it holds for its own data
            recorded = record()
        recorded = recorded or self._steps.get(key, record)
        graph = recorded.graph
        values = (
            graph.program.inputs if recorded.call is call else inputs_from(call.sorted(), graph)
        )
        notices = [*recorded.notices, *([] if setup.for_card else self._elsewhere(setup.device))]
        reference = partial(self._autograd, recorded, call, state)
        return recorded, exported_for(graph, values, notices, reference)

    def _record(
        self, example: Resizable, call: Call, setup: Setup, left_out: Sequence[str]
    ) -> _Recorded:
        joint = record_step(self._module, call, setup, example.way_for(call, setup))
        program = AtenProgram(joint.captured.module, joint.captured.inputs, setup.device)
        program.pinned_states = setup.moment.random.devices if setup.moment else {}
        graph = step_graph(program, self.info.title, joint.facts, self._costs[setup.for_card])
        example.note(call, setup, joint.way, graph)
        fused = caveats.of_recurrent_layers(self._module, setup.is_on_card)
        padding = caveats.of_padding(self._module, call, input_names(self._module, call), graph)
        graph = caveats.added(graph, *fused, *padding, *left_out)
        return _Recorded(call, setup, joint, graph, [*joint.notices, *fused])

    def _recorded(self, config: Config) -> _Recorded:
        return self._bound(config)[0]

    def export(self, config: Config) -> Exported:
        return self._bound(config)[1]

    def _listed(self) -> list[pipeline.Listed]:
        return [
            listed
            for listed in super()._listed()
            if listed[0].name in _PASSES or listed in self._users
        ]

    def _graph_of(self, program: AtenProgram, config: Config) -> Graph:
        exported = self.export(config).graph
        facts, program.pinned_states = exported.training, exported.program.pinned_states
        assert facts is not None
        # This may run beside a cell, where the profiler and the generators are not ours to use.
        costs = self._costs[bool(facts.planned_for)]
        return step_graph(program, self.info.title, facts, costs, try_kernels=False)

    def stages(self, config: Config) -> Sequence[StageInfo]:
        is_rank = config.options_as(AtenTrainingOptions).world_size > 1
        return [StageInfo(pipeline.STAGE)] if is_rank else super().stages(config)

    def optimize(self, config: Config, last: Collection[str] = ()) -> Optimized:
        if (recorded := self._recorded(config)).joint is None:
            plain = recorded.unplanned.get(
                (), lambda: Optimized(recorded.graph, Provenance(), None)
            )
            planned = recomputed(plain.graph, config.recompute)[0] if config.recompute else None
            return with_repeats(plain, planned) if planned else plain

        def make() -> Optimized:
            result = AtenBackend.optimize(self, config, last)
            return replace(result, graph=_relinked(result.graph))

        key = config.disabled, frozenset(last), tuple(self._users)
        unplanned = recorded.unplanned.get(key, make)
        if not config.recompute:
            return unplanned
        return with_repeats(unplanned, with_plan(unplanned.graph, config.recompute))

    def _autograd(
        self, recorded: _Recorded, call: Call, state: Mapping[str, Any]
    ) -> EagerRecord | Unavailable:
        """`state` is the module's, when the step was recorded."""
        setup, graph = recorded.setup, recorded.graph
        check_values(graph, self._limits)
        now = modules.training_setup(self._module, setup.device)
        if changed := next((name for name in state if now.get(name) != state[name]), None):
            return Unavailable(
                f"The model has changed in {changed} since this step was recorded. Call "
                "gdebug.debug again."
            )
        if caveats.RESEEDS in recorded.notices:
            return Unavailable(caveats.RESEEDS)
        draws = recorded.joint and recorded.joint.draws
        with draws.applied() if draws else nullcontext():
            found = autograd_step(
                self._module,
                call,
                setup.loss,
                setup.device,
                setup.autocast,
                setup.moment,
                graph.program.mutated,
            )
        if isinstance(found, Unavailable):
            return found
        assert graph.training is not None
        names = graph.training.gradients
        gradients = {names[n]: gradient for n, gradient in found.gradients.items() if n in names}
        return EagerRecord({graph.training.loss: found.loss, **gradients}, [])

    def _planner(self, config: Config, under: Callable[[Plan], Graph]) -> Planner:
        return GraphPlanner(under(Plan()), lambda: self._formulas(config))

    def _formulas(self, config: Config) -> Mapping[str, str]:
        recorded, graph = self._recorded(config), self._unplanned(config)
        if recorded.joint is None:
            return {}
        setup, way = recorded.joint.setup, recorded.joint.way
        return formulas(self._module, recorded.call, setup, way, dict(config.dims), graph)

    def _unplanned(self, config: Config) -> Graph:
        return self.optimize(replace(config, recompute=frozenset())).graph

    def _install(self, plan: KeyedPlan) -> InstalledPlan:
        return _installer(plan)(self._module)

    def _apply(self, plan: KeyedPlan) -> torch.nn.Module:
        return applied(self._module, _installer(plan), LOW.get(plan.precision or ""))

    def _try_code(self, config: Config, code: str) -> CodeTrial:
        recorded = self._recorded(config)
        if why_not_run(recorded.graph):
            return CodeTrial(skipped="this step is a forecast for other devices.")
        peak = GraphPlanner(self._unplanned(config), dict).price(Plan()).peak_bytes
        written = recorded.graph.program.mutated
        return try_on_model(self._module, recorded.call, recorded.setup, peak, code, written)

    def _checkpoint_caveats(self) -> Sequence[str]:
        lines = [
            f"{f'model.get_submodule({name!r})' if name else 'model'}.config.use_cache = False"
            "  # a repeat would fill it twice"
            for name in caching_configs(self._module)
        ]
        if any(getattr(part, "track_running_stats", False) for part in self._module.modules()):
            return [
                "# Unlike install(), this updates batch-norm statistics twice a step.",
                *lines,
            ]
        return lines

    def close(self) -> None:
        super().close()
        self._ranks.close()
        self._steps.clear()
        self._exports.clear()


def _version_of(module: torch.nn.Module) -> int:
    return sum(map(version_of, filter(is_plain, module.parameters())))


def _trainable(config: Config) -> Hashable:
    return config.context[0] if isinstance(config.context, tuple) else None


def _installer(plan: KeyedPlan) -> Callable[[torch.nn.Module], InstalledPlan]:
    return partial(InstalledPlan, plan=plan.modules, blocks=plan.blocks, autocast=plan.precision)


def _relinked(graph: Graph) -> Graph:
    """Backward nodes name their forward node as the passes left it."""
    heirs = {o: node.name for node in graph.nodes if node.phase == "forward" for o in node.origins}
    nodes = (
        node
        if node.forward is None or node.forward in graph.by_name
        else replace(node, forward=heirs.get(node.forward))
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
