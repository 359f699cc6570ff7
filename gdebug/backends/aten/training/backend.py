"""The torch backend for a training step."""

import threading
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gdebug.backend.optimized import Optimized, with_repeats
from gdebug.backend.protocol import Backend, Cluster, Spec
from gdebug.backend.reference import EagerRecord
from gdebug.backends.aten import pipeline
from gdebug.backends.aten.base import AtenBackend
from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.aten.source import find_device
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.applied import Applied
from gdebug.backends.aten.training.costs import Costs
from gdebug.backends.aten.training.formulas import formulas
from gdebug.backends.aten.training.joint import Joint, Setup, record_step
from gdebug.backends.aten.training.step import step_graph, with_plan
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.outputs import Loss, sum_of
from gdebug.backends.pytorch.private import outside_stand_in_modes
from gdebug.backends.pytorch.reference import autograd_step
from gdebug.cache import Cache
from gdebug.errors import CLOSED, ModelError, UsageError
from gdebug.graph.model import Graph, Node, Training

_PASSES = ("RemoveNoOps", "RemoveMutation", "DeadCode")
"""The others take weights as constants, or write over what a repeat would read."""


def open_backend(model: Any, inputs: Any, loss: Any) -> Backend:
    if not callable(model) or isinstance(
        model, type | torch.export.ExportedProgram | torch.onnx.ONNXProgram
    ):
        raise ModelError(
            f'train=True with target="torch" takes a torch.nn.Module or a function, not '
            f"{type(model).__name__}. An ExportedProgram has one as .module()."
        )
    module = modules.as_module(model)
    title = getattr(model, "__name__", type(model).__name__)
    return TrainingBackend(title, module, modules.bind_call(module, inputs), loss)


@dataclass(eq=False)
class _Recorded:
    call: Call
    setup: Setup
    joint: Joint
    graph: Graph
    formulas: Mapping[str, str] | None = None
    unplanned: Cache[Hashable, Optimized] = field(default_factory=lambda: Cache(4))


class TrainingBackend(AtenBackend):
    def __init__(
        self,
        title: str,
        module: torch.nn.Module,
        call: Call,
        loss: Loss | None,
        users: Sequence[pipeline.Listed] = (),
        tries: bool = True,
    ) -> None:
        super().__init__(title, list(users))
        self._module, self._call, self._loss, self._tries = module, call, loss, tries
        self._parameters = list(module.parameters())
        self._trainable = self._flags()
        self._costs = Costs()
        self._steps: Cache[Hashable, _Recorded] = Cache(4)

    def _flags(self) -> tuple[bool, ...]:
        return tuple(parameter.requires_grad for parameter in self._parameters)

    def resolve(self, spec: Spec) -> Spec:
        """Inside the caller's `torch.autocast`, its dtype is the precision unless one was set."""
        self._check_settings(spec)
        if spec.allow or spec.block:
            raise UsageError(
                "A training step casts as autocast does: it takes no allow= or block=."
            )
        self._trainable = self._flags()
        spec = self._with_autocast(spec)
        recorded = self._recorded(spec)
        self._notices = [*recorded.joint.notices, *self._elsewhere(recorded.setup.device)]
        return spec

    def _elsewhere(self, planned: torch.device) -> list[str]:
        homes = {p.device for p in self._parameters if p.device.type not in ("cpu", "meta")}
        return [
            f"The model is on {home}, but this step is for {planned}, whose kernels keep other "
            f'values. Pass device="{home}" to plan for the device that you train on.'
            for home in homes
            if home.type != planned.type
        ][:1]

    def specialize(self, spec: Spec) -> Spec:
        return spec

    def _recorded(self, spec: Spec) -> _Recorded:
        @outside_stand_in_modes()
        def make() -> _Recorded:
            setup = Setup(find_device(spec.device), LOW.get(spec.precision or ""), self._loss)
            call = modules.resized(self._call, dict(spec.dims))
            joint = record_step(self._module, call, setup)
            program = AtenProgram(joint.captured.module, joint.captured.inputs, setup.device)
            facts = self._facts(joint)
            graph = step_graph(program, self.title, facts, self._costs, self._tries)
            return _Recorded(call, setup, joint, graph)

        if self._is_closed:
            raise UsageError(CLOSED)
        if threading.current_thread() is threading.main_thread():  # else a cell may be training it
            self._trainable = self._flags()
        return self._steps.get((spec.device, spec.dims, spec.precision, self._trainable), make)

    def _facts(self, joint: Joint) -> Training:
        without = {
            name: "no gradient reaches it" if parameter.requires_grad else "frozen"
            for name, parameter in self._module.named_parameters()
            if name not in joint.gradients
        }
        held = (*self._parameters, *self._module.buffers())
        weight_bytes = sum(tensor.numel() * tensor.element_size() for tensor in held)
        return Training("", dict.fromkeys(joint.gradients, ""), without, weight_bytes=weight_bytes)

    def export(self, spec: Spec) -> Graph:
        return self._recorded(spec).graph

    def _listed(self) -> list[pipeline.Listed]:
        return [
            listed
            for listed in super()._listed()
            if listed[0].name in _PASSES or listed in self._users
        ]

    def _graph_of(self, program: AtenProgram, spec: Spec) -> Graph:
        facts = self.export(spec).training
        assert facts is not None
        # This may run beside a cell, where the profiler and the generators are not ours to use.
        return step_graph(program, self.title, facts, self._costs, try_kernels=False)

    def optimize(self, spec: Spec, last: Collection[str] = ()) -> Optimized:
        def make() -> Optimized:
            result = AtenBackend.optimize(self, spec, last)
            return replace(result, graph=_relinked(result.graph))

        key = spec.disabled, frozenset(last), tuple(self._users)
        unplanned = self._recorded(spec).unplanned.get(key, make)
        if not spec.recompute:
            return unplanned
        return with_repeats(unplanned, with_plan(unplanned.graph, spec.recompute))

    def eager(self, spec: Spec) -> EagerRecord | None:
        recorded = self._recorded(spec)
        setup, training = recorded.setup, recorded.graph.training
        found = autograd_step(self._module, recorded.call, setup.loss, setup.device, setup.autocast)
        if found is None or training is None:
            return None
        gradients = {
            training.gradients[n]: g for n, g in found[1].items() if n in training.gradients
        }
        return EagerRecord({training.loss: found[0], **gradients}, [])

    def save(self, spec: Spec, path: Path) -> None:
        raise UsageError("A training step is no model to save. Use session.recompute.apply().")

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> Backend:
        raise UsageError("A training step cannot be reduced. Try the model with train=False.")

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        self.extract((), {}, spec)

    def clusters(self, spec: Spec, within_layers: bool) -> Sequence[Cluster] | None:
        return None

    def formulas(self, spec: Spec) -> Mapping[str, str]:
        recorded = self._recorded(spec)
        if recorded.formulas is None:
            recorded.formulas = formulas(
                self._module, recorded.call, recorded.setup, dict(spec.dims), recorded.graph
            )
        graph = self.optimize(replace(spec, recompute=frozenset())).graph
        known = recorded.formulas
        return {
            n: known[v.origin] for n, v in graph.values.items() if v.origin and v.origin in known
        }

    def default_plan(self) -> tuple[str, int, str]:
        return "", 0, ""

    def apply(self, spec: Spec) -> Any:
        recorded, users = self._recorded(spec), list(self._users)
        module, title = self._module, self.title
        steps, graph = recorded.graph.program.steps.values(), self.optimize(spec).graph
        used = [step.meta[markers.ROLE] for step in steps if step.target is markers.output_gradient]

        def prepare(call: Call, device: torch.device, precision: str | None) -> tuple[Joint, Graph]:
            """The loss may hold labels of the old size. What counts is the outputs it uses."""
            other = TrainingBackend(title, module, call, sum_of(used), users, tries=False)
            wanted = replace(spec, device=str(device), dims=(), precision=precision)
            return other._recorded(wanted).joint, other.optimize(wanted).graph

        if changed := recorded.joint.attributes:
            warnings.warn(
                f"The model's forward sets {', '.join(changed[:3])}. The applied module runs the "
                "recorded ops and not that code, so it will not.",
                stacklevel=3,
            )
        return Applied(module, recorded.call, spec.precision, (recorded.joint, graph), prepare)

    def checkpoint_caveats(self) -> Sequence[str]:
        parts, config = self._module.modules(), getattr(self._module, "config", None)
        caveats = {
            "# Unlike apply(), this updates batch-norm statistics twice a step.": any(
                getattr(part, "track_running_stats", False) for part in parts
            ),
            "model.config.use_cache = False  # a repeat would fill it twice": getattr(
                config, "use_cache", False
            ),
        }
        return [line for line, applies in caveats.items() if applies]

    def close(self) -> None:
        super().close()
        self._steps.clear()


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
