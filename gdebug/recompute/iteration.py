"""A whole iteration of a training loop: its micro-batches, and the optimizer's step.

Of several micro-batches the last holds most: every gradient is there from its start, and each new
one is freed as soon as it has been added.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from numbers import Integral

from gdebug.backend.planner import Loop, OptimizerStep, Plan
from gdebug.errors import BudgetError, UsageError
from gdebug.graph.model import Graph, Node
from gdebug.memory.liveness import liveness
from gdebug.recompute.footprint import PARTS, Footprint, IterationCurve
from gdebug.recompute.parse import parse_size
from gdebug.recompute.problem import adding_gradients
from gdebug.recompute.step import PlannedStep
from gdebug.tables import format_bytes

OPTIMIZERS = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2, "adamw_fused": 2, "adafactor": None}
"""name → the tensors that it keeps for each trained parameter, for where it cannot be run"""
_CONTEXT_BYTES = 768 << 20
_RESERVE_PERCENT = 10
_ON_A_CARD = (
    "This is a prediction for a CUDA card, made without one. It assumes Ampere or later: flash "
    "attention in 16 bits without a mask, else the memory-efficient kernel; fused dropout; CUDA's "
    "autocast; and foreach optimizers. The margin is a rule of thumb, and is all that stands for "
    "the workspaces of cuDNN and cuBLAS. The model itself sees a CPU: its own autocast blocks for "
    "CUDA and its is_cuda branches are not followed."
)


class Iteration:
    def __init__(self, step: PlannedStep, loop: Loop) -> None:
        if not _is_count(loop.accumulate):
            raise UsageError(f"accumulate is a whole number from 1 up, not {loop.accumulate!r}.")
        if isinstance(loop.optimizer, str) and loop.optimizer != step.config.loop.optimizer:
            loop = Loop(loop.optimizer.lower(), loop.accumulate)
        loop = replace(loop, accumulate=int(loop.accumulate))
        self.step, self.loop = step, loop
        self._graph = graph = step.under(Plan())
        assert graph.training is not None
        self._training = graph.training
        self._gradients = sum(
            graph.values[n].nbytes or 0 for n in graph.training.gradients.values()
        )
        self._inputs = sum(graph.values[name].nbytes or 0 for name in graph.inputs)
        self._update = self._optimizer_step(loop.optimizer)
        self._earlier = self._gradients * (loop.accumulate > 1)
        self._planner = (step.planner.accumulating() if self._earlier else None) or step.planner
        self._resident = graph.training.weight_bytes + self._inputs + self._update.state_bytes

    def _optimizer_step(self, optimizer: object) -> OptimizerStep:
        if found := self.step.can.optimizer_step(self._graph, optimizer):
            return found
        name = optimizer if isinstance(optimizer, str) else ""
        if (states := OPTIMIZERS.get(name)) is not None:
            return OptimizerStep(name, states * self._gradients)
        if name in OPTIMIZERS or callable(optimizer):
            raise UsageError('To run that optimizer takes the model, and target="torch".')
        raise UsageError(
            f"optimizer is one of {', '.join(OPTIMIZERS)}, or a function such as "
            f"`lambda parameters: torch.optim.AdamW(parameters)`, not {optimizer!r}."
        )

    @property
    def _updating(self) -> int:
        return self._resident + self._gradients + max(self._update.temporary, default=0)

    def total(self, plan: Plan) -> int:
        stepping = self._resident + self._earlier + self._planner.price(plan).peak_bytes
        return max(stepping, self._updating)

    def room(self, total: int | str, margin: int | str | None) -> int:
        """What may be allocated on a card of that size."""
        if margin is not None or not self._training.planned_for:
            return parse_size(total) - (parse_size(margin) if margin else 0)
        return (parse_size(total) - _CONTEXT_BYTES) * 100 // (100 + _RESERVE_PERCENT)

    def fit(self, room: int) -> Plan:
        """The cheapest plan that was found to fit or, if none does, the lowest peak."""
        if self.total(Plan()) <= room:
            return Plan()
        budget = room - self._resident - self._earlier
        return self._planner.fit(budget if self._updating <= room else 0).plan

    def refusal(
        self, plan: Plan, total: int | str, margin: int | str | None, what: str = ""
    ) -> BudgetError:
        found = self.footprint(plan)
        kept = parse_size(total) - max(self.room(total, margin), 0)
        less = f", less a margin of {format_bytes(kept)}" * bool(kept)
        advice = {
            "weights": "Try more ranks, or narrower weights.",
            "optimizer state": "Try more ranks, LoRA, or an optimizer with less state.",
            "gradients": "Try more ranks, or LoRA.",
        }.get(
            max(PARTS, key=found.at_peak.__getitem__),
            "Try smaller inputs with gradient accumulation, or mixed precision.",
        )
        return BudgetError(
            f"No plan fits in {format_bytes(parse_size(total))}{less}{what}. The lowest "
            f"reachable peak is {format_bytes(found.peak_bytes)} ({found.peak_bytes} bytes).\n"
            f"{found}\n{advice}",
            found.peak_bytes,
        )

    def footprint(self, plan: Plan) -> Footprint:
        graph = self._graph if self._planner.can_pick else self.step.under(plan)
        curve = self._curve(graph, plan)
        totals = [sum(column) for column in zip(*curve.parts.values(), strict=True)]
        at = totals.index(total := max(totals))
        at_peak = {name: sizes[at] for name, sizes in curve.parts.items()}
        node = graph.by_name[curve.nodes[at]] if at < len(curve.nodes) else None
        where = "the forward pass" if at < curve.backward_from else "the backward pass"
        is_card = bool(self._training.planned_for)
        return Footprint(
            self._update.name,
            self._training.weight_bytes,
            self._inputs,
            self._gradients,
            self._update.state_bytes,
            self.step.planner.price(plan).peak_bytes,
            total,
            self.loop.accumulate,
            at_peak,
            where if node else "the optimizer's step",
            total * _RESERVE_PERCENT // 100 * is_card,
            _CONTEXT_BYTES * is_card,
            tuple(self._notes(graph, node, at_peak)),
            curve,
        )

    def _curve(self, graph: Graph, plan: Plan) -> IterationCurve:
        curve, is_freed = self._planner.curve(plan), self._planner is not self.step.planner
        apart = _not_activations(adding_gradients(graph) if is_freed else graph)
        places = {node.name: at for at, node in enumerate(graph.nodes)}
        weights, state = self._resident - self._update.state_bytes, self._update.state_bytes
        rows = []
        for name, held in zip(curve.nodes, curve.held, strict=True):
            gathered, gradients, passing = (sizes[places[name]] for sizes in apart)
            # A step's figure may be that of a repeat before it, when its own results are not there.
            gathered = min(gathered, held)
            gradients = min(gradients, held - gathered)
            passing = min(passing, held - gathered - gradients)
            rest = held - gathered - gradients - passing
            rows.append((weights + gathered, state, self._earlier + gradients, rest, passing))
        rows += [(weights, state, self._gradients, 0, n) for n in self._update.temporary or (0,)]
        parts = dict(zip(PARTS, zip(*rows, strict=True), strict=True))
        return IterationCurve(parts, curve.nodes, curve.backward_from)

    def _notes(self, graph: Graph, node: Node | None, at_peak: Mapping[str, int]) -> Iterator[str]:
        if node is None:
            fused = " A fused optimizer has no temporaries." * bool(at_peak["temporaries"])
            yield f"Recompute cannot lower a peak in the optimizer's step.{fused}"
        elif one_op := _one_op(graph, node, at_peak):
            yield one_op
        if (ranks := self._training.world_size) > 1:
            reduced = " Gradients are reduced in every micro-batch." * bool(self._earlier)
            yield f"This is one rank of {ranks}, without NCCL's own buffers.{reduced}"
        if not self._update.temporary:
            yield "The optimizer's temporaries are not counted, since it could not be run."
        if self._training.planned_for:
            yield _ON_A_CARD


def _is_count(given: object) -> bool:
    return isinstance(given, Integral) and int(given) > 0


def _not_activations(graph: Graph) -> Sequence[Sequence[int]]:
    """By node: the bytes of gathered weights, of gradients, and of temporaries."""
    assert graph.training is not None
    gradients = {graph.bases.get(name, name) for name in graph.outputs[1:]}
    changes = [[0] * (len(graph.nodes) + 1) for _ in range(3)]
    for buffer in liveness(graph, {n: value.nbytes for n, value in graph.values.items()}).buffers:
        maker = graph.producers.get(buffer.name)
        is_passing = maker is None or maker.phase == "backward"
        kinds = buffer.name in graph.training.gathered, buffer.name in gradients, is_passing
        if any(kinds):
            changes[kinds.index(True)][buffer.start] += buffer.nbytes
            changes[kinds.index(True)][buffer.end] -= buffer.nbytes
    return [list(accumulate(change)) for change in changes]


def _one_op(graph: Graph, node: Node, at_peak: Mapping[str, int]) -> str:
    """A sentence, if the node's own tensors are most of what recompute could act on."""
    assert graph.training is not None
    bases = {graph.bases.get(name, name) for name in node.reads + node.writes}
    bases -= {graph.bases.get(name, name) for name in graph.outputs} | graph.training.gathered
    own = [graph.values[name] for name in sorted(bases) if name in graph.producers]
    size = sum(value.nbytes or 0 for value in own) + node.scratch_bytes
    if not own or 2 * size < at_peak["activations"] + at_peak["temporaries"]:
        return ""
    if 20 * size < sum(at_peak.values()):
        return ""
    largest = max(own, key=lambda value: value.nbytes or 0)
    is_loss = any(word in node.op.lower() for word in ("log_softmax", "loss"))
    return (
        f'The peak is mostly one op, which recompute cannot lower: "{node.name}" needs '
        f"{format_bytes(size)} at once, for tensors such as {largest.type}."
        + " Compute the loss over the logits in chunks."
        * is_loss
    )
