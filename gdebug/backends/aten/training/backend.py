"""The torch backend for a training step."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from gdebug.backend.capabilities import NO_REDUCTION, Recomputing, Unavailable
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, with_repeats
from gdebug.backend.planner import CodeTrial, KeyedPlan, Plan, Planner
from gdebug.backend.protocol import Backend, Exported
from gdebug.backend.reference import EagerRecord
from gdebug.backend.request import OpenRequest
from gdebug.backends.aten import pipeline
from gdebug.backends.aten.base import AtenBackend, autocast_precision, exported_for, inputs_from
from gdebug.backends.aten.options import AtenOptions
from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.aten.source import find_device
from gdebug.backends.aten.training.costs import Costs
from gdebug.backends.aten.training.formulas import formulas
from gdebug.backends.aten.training.joint import Joint, Setup, record_step
from gdebug.backends.aten.training.runtime.applied import applied
from gdebug.backends.aten.training.runtime.installed import InstalledPlan
from gdebug.backends.aten.training.step import step_graph, with_plan
from gdebug.backends.aten.training.trial import caching_configs, try_on_model
from gdebug.backends.oversize import check_values
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.axes import resized
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.moment import MicroBatch
from gdebug.backends.pytorch.outputs import Loss
from gdebug.backends.pytorch.private import outside_stand_in_modes
from gdebug.backends.pytorch.reference import autograd_step
from gdebug.cache import Cache, Caches
from gdebug.errors import ModelError
from gdebug.graph.model import Graph, Training
from gdebug.limits import Limits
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
    return TorchTrainingBackend(
        title, modules.as_module(model), request.loss, request.caches, request.limits
    )


@dataclass(eq=False)
class _Recorded:
    call: Call
    setup: Setup
    joint: Joint
    graph: Graph
    unplanned: Cache[Hashable, Optimized] = field(default_factory=lambda: Cache(4))


class TorchTrainingBackend(AtenBackend):
    def __init__(
        self, title: str, module: torch.nn.Module, loss: Loss | None, caches: Caches, limits: Limits
    ) -> None:
        super().__init__(title, [], caches, limits)
        self._module, self._loss = module, loss
        self._calls = modules.BoundCalls(module)
        self._costs = Costs()
        self._steps: Cache[Hashable, _Recorded] = Cache(4)
        self._exports: Cache[Hashable, tuple[_Recorded, Exported]] = Cache(4)
        self._trainable: tuple[bool, ...] = ()
        self.can = replace(
            self.can,
            reduce=NO_REDUCTION,
            save_model=Unavailable(
                "A training step is no model to save. Use session.recompute.install()."
            ),
            recompute=Recomputing(
                self._planner,
                self._apply,
                checkpoint_caveats=self._caveats,
                install=_NO_MODULE if modules.is_wrapper(module) else self._install,
                try_code=self._try_code,
            ),
        )

    def resolve(self, config: Config) -> Config:
        """A config that is set inside `torch.autocast` takes its dtype, unless it has its own."""
        options, is_new = config.options_as(AtenOptions), config.context is None
        if is_new and options.precision is None:
            options = replace(options, precision=autocast_precision(config.device))
        if is_new:
            self._calls.get(config.inputs)  # a function's modules are found by calling it
        # On another thread, a cell may be freezing and thawing parameters right now.
        if is_new or threading.current_thread() is threading.main_thread():
            self._trainable = tuple(p.requires_grad for p in self._module.parameters())
        return replace(config, options=options, context=self._trainable)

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

    def _bound(self, config: Config) -> tuple[_Recorded, Exported]:
        self._check_open()
        precision = config.options_as(AtenOptions).precision
        key = config.inputs, config.device, config.dims, precision, config.context
        return self._exports.get(key, lambda: self._bind(config, precision))

    @outside_stand_in_modes()
    def _bind(self, config: Config, precision: str | None) -> tuple[_Recorded, Exported]:
        given = config.inputs.data
        moment = given.moment if isinstance(given, MicroBatch) else None
        setup = Setup(find_device(config.device), LOW.get(precision or ""), self._loss, moment)
        call = resized(self._calls.get(config.inputs), dict(config.dims), limits=self._limits)
        weights = modules.weights_signature(self._module, setup.device)
        key = call.signature(), weights, setup.device, precision, config.context, moment
        recorded = self._steps.peek(key)
        if recorded is not None and recorded.joint.is_trace:  # it holds for its own data alone
            recorded = self._record(call, setup)
        recorded = recorded or self._steps.get(key, lambda: self._record(call, setup))
        graph = recorded.graph
        values = (
            graph.program.inputs if recorded.call is call else inputs_from(call.sorted(), graph)
        )
        notices = [*recorded.joint.notices, *self._elsewhere(setup.device)]
        reference = partial(self._autograd, call, setup, graph)
        return recorded, exported_for(graph, values, notices, reference)

    def _record(self, call: Call, setup: Setup) -> _Recorded:
        joint = record_step(self._module, call, setup)
        program = AtenProgram(joint.captured.module, joint.captured.inputs, setup.device)
        program.pinned_states = setup.moment.random.devices if setup.moment else {}
        graph = step_graph(program, self.info.title, self._facts(joint), self._costs)
        return _Recorded(call, setup, joint, graph)

    def _recorded(self, config: Config) -> _Recorded:
        return self._bound(config)[0]

    def _facts(self, joint: Joint) -> Training:
        without = {
            name: "no gradient reaches it" if parameter.requires_grad else "frozen"
            for name, parameter in self._module.named_parameters()
            if name not in joint.gradients
        }
        held = (*self._module.parameters(), *self._module.buffers())
        weight_bytes = sum(tensor.numel() * tensor.element_size() for tensor in held)
        return Training("", dict.fromkeys(joint.gradients, ""), without, weight_bytes=weight_bytes)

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
        return step_graph(program, self.info.title, facts, self._costs, try_kernels=False)

    def optimize(self, config: Config, last: Collection[str] = ()) -> Optimized:
        def make() -> Optimized:
            result = AtenBackend.optimize(self, config, last)
            return replace(result, graph=_relinked(result.graph))

        key = config.disabled, frozenset(last), tuple(self._users)
        unplanned = self._recorded(config).unplanned.get(key, make)
        if not config.recompute:
            return unplanned
        return with_repeats(unplanned, with_plan(unplanned.graph, config.recompute))

    def _autograd(self, call: Call, setup: Setup, graph: Graph) -> EagerRecord | Unavailable:
        check_values(graph, self._limits)
        found = autograd_step(
            self._module, call, setup.loss, setup.device, setup.autocast, setup.moment
        )
        if isinstance(found, Unavailable):
            return found
        assert graph.training is not None
        names = graph.training.gradients
        gradients = {names[n]: gradient for n, gradient in found[1].items() if n in names}
        return EagerRecord({graph.training.loss: found[0], **gradients}, [])

    def _planner(self, config: Config, under: Callable[[Plan], Graph]) -> Planner:
        return GraphPlanner(under(Plan()), lambda: self._formulas(config))

    def _formulas(self, config: Config) -> Mapping[str, str]:
        recorded, graph = self._recorded(config), self._unplanned(config)
        setup, way = recorded.setup, recorded.joint.way
        return formulas(self._module, recorded.call, setup, way, dict(config.dims), graph)

    def _unplanned(self, config: Config) -> Graph:
        return self.optimize(replace(config, recompute=frozenset())).graph

    def _install(self, plan: KeyedPlan) -> InstalledPlan:
        return _installer(plan)(self._module)

    def _apply(self, plan: KeyedPlan) -> torch.nn.Module:
        return applied(self._module, _installer(plan), LOW.get(plan.precision or ""))

    def _try_code(self, config: Config, code: str) -> CodeTrial:
        recorded = self._recorded(config)
        peak = GraphPlanner(self._unplanned(config), dict).price(Plan()).peak_bytes
        return try_on_model(self._module, recorded.call, recorded.setup, peak, code)

    def _caveats(self) -> Sequence[str]:
        caveats = [
            f"{f'model.get_submodule({name!r})' if name else 'model'}.config.use_cache = False"
            "  # a repeat would fill it twice"
            for name in caching_configs(self._module)
        ]
        if any(getattr(part, "track_running_stats", False) for part in self._module.modules()):
            return [
                "# Unlike install(), this updates batch-norm statistics twice a step.",
                *caveats,
            ]
        return caveats

    def close(self) -> None:
        super().close()
        self._steps.clear()
        self._exports.clear()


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
