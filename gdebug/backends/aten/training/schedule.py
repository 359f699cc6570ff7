"""Running the model's part of a planned step inside autograd. The user's loop does the loss.

Each gradient has an autograd node of its own, which runs the backward pass just far enough to
hand it over. So gradients accumulate, and their hooks fire, one by one as in plain PyTorch.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gdebug.backends.aten.program import AtenProgram, OpCall, bound
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.joint import Joint
from gdebug.backends.aten.training.step import Seeded, position_of
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.private import version_of
from gdebug.backends.pytorch.randomness import random_state, set_random_state
from gdebug.errors import RunError, UsageError
from gdebug.graph.model import Graph, Node


@dataclass(frozen=True, slots=True)
class _Line:
    node: Node
    step: OpCall
    frees: tuple[str, ...]


class Schedule:
    def __init__(self, joint: Joint, graph: Graph) -> None:
        program: AtenProgram = graph.program
        steps, returned = program.steps, position_of(graph, markers.model_outputs)
        self.template, self.device, self.generators = (
            joint.template,
            program.device,
            program.generators,
        )
        self.inputs, self.outputs = list(program.inputs), graph.nodes[returned].inputs
        weights = {node.meta.get("gdebug_path") for node in program.module.graph.nodes}
        self.weights = {
            name: operator.attrgetter(name) for name in program.stored if name in weights
        }
        self.constants = {n: t for n, t in program.stored.items() if n not in weights}
        self.outsiders = joint.outsiders
        self.tangents: dict[int, str] = {}
        """By the index of an output: the value that holds its gradient."""
        handed, backward = [], []
        for node in graph.nodes:
            role: Any = steps[node.name].meta.get(markers.ROLE)
            if steps[node.name].target is markers.output_gradient:
                self.tangents[role] = node.outputs[0]
            elif steps[node.name].target is markers.gradient and role:
                handed.append((role, node))
        ended = position_of(graph, markers.output_gradient) if self.tangents else len(graph.nodes)
        needed = {node.outputs[0] for _, node in handed}
        for node in reversed(graph.nodes[ended + 1 :]):
            if not needed.isdisjoint(node.writes):
                needed.update(node.reads)
                backward.append(node)
        nodes = [*graph.nodes[:returned], *reversed(backward)]
        if reason := joint.unrepeatable or _hidden_result(graph, returned):
            raise UsageError(
                f"A plan cannot be applied to this model: {reason}. "
                "session.recompute.checkpoint_code() works with any model."
            )
        self.states = {
            steps[node.name].target.device: steps[node.name].results[-1]
            for node in nodes
            if isinstance(steps[node.name].target, Seeded) and node.phase == "forward"
        }
        """The last state of each generator, which the user's own takes on."""
        last = {name: at for at, node in enumerate(nodes) for name in node.writes + node.reads}
        held = {*self.outputs, *self.states.values()}
        self.done = [name for name in held if last.get(name, 0) < returned]
        kept = {*self.done, *(node.outputs[0] for _, node in handed)}
        self.lines = [
            _Line(
                node,
                steps[node.name],
                tuple({n for n in node.writes + node.reads if last[n] == at and n not in kept}),
            )
            for at, node in enumerate(nodes)
        ]
        self.returned = returned
        self.gradients = [
            (name, last[node.outputs[0]] + 1, node.outputs[0]) for name, node in handed
        ]
        """In the order in which they appear: the source, the lines run by then, and the value."""
        self.smooth = joint.smooth
        self.saved = {
            n
            for node in backward
            for n in node.reads
            if graph.bases.get(n, n) not in program.mutated
        }
        """What must not change between the passes. Another call may move a running mean on."""

    def run(self, model: torch.nn.Module, call: Call) -> Any:
        sources = {name: find(model) for name, find in self.weights.items()}
        sources |= dict(zip(self.inputs, call.tensors(), strict=True)) | self.outsiders
        run = _Run(self, self.constants | {name: t.detach() for name, t in sources.items()})
        hand: Any = _Hand.apply
        forward: Any = _Model.apply
        link = torch.empty(0, device=self.device)  # so that one thread and stream run all of it
        for at in reversed(range(len(self.gradients))):
            link = hand(run, at, link, sources[self.gradients[at][0]])
        return self.template.filled(forward(run, link))


def _hidden_result(graph: Graph, returned: int) -> str:
    """The loss may use only what the model returns: nothing else is there in the user's loop."""
    outputs = {graph.bases.get(name, name) for name in graph.nodes[returned].inputs}
    inside = {name for node in graph.nodes[:returned] for name in node.writes}
    for node in graph.nodes[returned : position_of(graph, markers.loss) + 1]:
        for base in (graph.bases.get(name, name) for name in node.reads):
            if base in inside and base not in outputs:
                return f'the loss uses "{base}", which the model does not return'
    return ""


class _Run:
    """The values of one step."""

    def __init__(self, schedule: Schedule, values: dict[str, Any]) -> None:
        self.schedule, self.values, self.position = schedule, values, 0
        self.versions: dict[str, int] | None = None

    def advance(self, until: int) -> None:
        values, lines = self.values, self.schedule.lines[self.position : until]
        with torch.autocast(self.schedule.device.type, enabled=False):
            for line in lines:
                _execute(line, values)
                for name in line.frees:
                    del values[name]
        self.position = until

    def forward(self) -> tuple[torch.Tensor, ...]:
        schedule, values = self.schedule, self.values
        values |= {name: random_state(device) for name, device in schedule.generators.items()}
        self.advance(schedule.returned)
        for device, name in schedule.states.items():
            set_random_state(device, values[name])
        outputs = tuple(values[name].detach() for name in schedule.outputs)
        for name in schedule.done:
            del values[name]
        self.versions = {
            name: version_of(data)
            for name, data in values.items()
            if name in schedule.saved and isinstance(data, torch.Tensor)
        }
        return outputs

    def begin_backward(self, tangents: Sequence[torch.Tensor | None], like: Sequence[Any]) -> None:
        schedule, values = self.schedule, self.values
        if self.versions is None or torch.is_grad_enabled():
            raise UsageError(
                "A recompute plan frees its activations as the backward pass goes, so it allows "
                "one backward pass for each forward pass, and no create_graph."
            )
        for name, version in self.versions.items():
            if version_of(values[name]) != version:
                raise RunError(
                    f'"{name}" was written to between the forward and the backward pass.'
                )
        self.versions = None
        for at, tangent in enumerate(tangents):
            if at in schedule.tangents:
                shape, dtype, device = like[at]
                given = (
                    torch.zeros(shape, dtype=dtype, device=device) if tangent is None else tangent
                )
                values[schedule.tangents[at]] = given.contiguous()
            elif tangent is not None:
                raise UsageError(
                    f"A gradient arrived at {schedule.template.paths[at]}, which the planned loss "
                    "does not use. Give gdebug.debug the loss that you train with, as loss=."
                )


def _execute(line: _Line, values: dict[str, Any]) -> None:
    step, node = line.step, line.node
    args, kwargs = bound(step, values)
    try:
        result = step.target(*args, **kwargs)
    except torch.OutOfMemoryError:  # training loops catch this one
        raise
    except Exception as error:
        where = f" at {node.source}: {node.source.code}" if node.source else ""
        raise RunError(f'The {node.op} node "{node.name}" failed{where}: {error}') from error
    values.update(zip(step.results, result if step.is_tuple else [result], strict=False))
    for before, after in step.renewed:
        values[after] = values[before]


class _Model(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: _Run, link: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = run.forward()
        context.run, context.like = run, [(t.shape, t.dtype, t.device) for t in outputs]
        context.set_materialize_grads(False)
        pairs = zip(outputs, run.schedule.smooth, strict=True)
        context.mark_non_differentiable(*(tensor for tensor, is_smooth in pairs if not is_smooth))
        return outputs

    @staticmethod
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        context.run.begin_backward(tangents, context.like)
        return None, torch.empty(0, device=context.run.schedule.device)


class _Hand(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: _Run, at: int, link: torch.Tensor, source: torch.Tensor) -> Any:
        context.run, context.at = run, at
        return link.new_empty(0)

    @staticmethod
    def backward(context: Any, *links: torch.Tensor) -> tuple[Any, ...]:
        run = context.run
        _, until, name = run.schedule.gradients[context.at]
        run.advance(until)
        return None, None, links[0], run.values.pop(name)
