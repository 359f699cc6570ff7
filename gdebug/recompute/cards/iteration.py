"""A whole iteration of a training loop: its micro-batches, and the optimizer's step.

Of several micro-batches the last holds most: every gradient is there from its start, and each new
one is freed as soon as it has been added.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from numbers import Integral

from gdebug.backend.planner import Loop, OptimizerStep, Plan
from gdebug.errors import BudgetError, UsageError
from gdebug.graph.model import Graph
from gdebug.memory.liveness import liveness
from gdebug.recompute.cards.footprint import PARTS, Footprint, IterationCurve
from gdebug.recompute.cards.notes import advice, notes_on
from gdebug.recompute.parse import parse_size
from gdebug.recompute.problem import adding_gradients
from gdebug.recompute.step import PlannedStep
from gdebug.tables import format_bytes

OPTIMIZERS = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2, "adamw_fused": 2, "adafactor": None}
"""name → the tensors that it keeps for each trained parameter, for where it cannot be run"""
_CONTEXT_BYTES = 768 << 20
_RESERVE_PERCENT = 10


class Iteration:
    def __init__(self, step: PlannedStep, loop: Loop) -> None:
        if not _is_count(loop.accumulate):
            raise UsageError(f"accumulate is a whole number from 1 up, not {loop.accumulate!r}.")
        if isinstance(loop.optimizer, str) and loop.optimizer != step.config.loop.optimizer:
            loop = replace(loop, optimizer=loop.optimizer.lower())
        self._margin = None if loop.margin is None else parse_size(loop.margin)
        loop = replace(loop, accumulate=int(loop.accumulate), margin=self._margin)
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
        self._is_by_rule = self._margin is None and bool(graph.training.planned_for)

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
        held = self._resident + self._gradients + self._training.lasting_bytes
        return held + max(self._update.temporary, default=0)

    def total(self, plan: Plan) -> int:
        stepping = self._resident + self._earlier + self._planner.price(plan).peak_bytes
        return max(stepping, self._updating)

    def room(self, card: int) -> int:
        """The largest total that fits a card of so many bytes, with its margin."""
        if not self._is_by_rule:
            return card - (self._margin or 0)
        return ((card - _CONTEXT_BYTES + 1) * 100 - 1) // (100 + _RESERVE_PERCENT)

    def fit(self, room: int) -> Plan:
        """The cheapest plan that was found to fit or, if none does, the lowest peak."""
        if self.total(Plan()) <= room:
            return Plan()
        budget = room - self._resident - self._earlier
        return self._planner.fit(budget if self._updating <= room else 0).plan

    def refusal(self, plan: Plan, card: int, what: str = "") -> BudgetError:
        """`plan` is the one with the lowest peak."""
        found = self.footprint(plan)
        needed = found.total_bytes + found.margin_bytes
        return BudgetError(
            f"No plan fits in {format_bytes(card)}{what}. The best needs "
            f"{format_bytes(needed - card)} more: {needed} bytes"
            f"{', with the margin' * bool(found.margin_bytes)}.\n{found}\n{advice(found, card)}",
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
        reserve = total * _RESERVE_PERCENT // 100 * self._is_by_rule
        context = _CONTEXT_BYTES * self._is_by_rule
        found = Footprint(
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
            reserve,
            context,
            self._margin or reserve + context,
            (),
            curve,
        )
        return replace(found, notes=tuple(notes_on(found, graph, node, self._update)))

    def _curve(self, graph: Graph, plan: Plan) -> IterationCurve:
        curve, is_freed = self._planner.curve(plan), self._planner is not self.step.planner
        apart = _not_activations(adding_gradients(graph) if is_freed else graph)
        places = {node.name: at for at, node in enumerate(graph.nodes)}
        weights, state, inputs = self._training.weight_bytes, self._update.state_bytes, self._inputs
        rows = []
        for name, held in zip(curve.nodes, curve.held, strict=True):
            gathered, gradients, passing = (sizes[places[name]] for sizes in apart)
            # A step's figure may be that of a repeat before it, when its own results are not there.
            gathered = min(gathered, held)
            gradients = min(gradients, held - gathered)
            passing = min(passing, held - gathered - gradients)
            rest = held - gathered - gradients - passing
            gradients += self._earlier
            rows.append((weights + gathered, state, gradients, inputs, rest, passing))
        steady = weights, state, self._gradients, inputs, self._training.lasting_bytes
        rows += [(*steady, passing) for passing in self._update.temporary or (0,)]
        parts = dict(zip(PARTS, zip(*rows, strict=True), strict=True))
        return IterationCurve(parts, curve.nodes, curve.backward_from)


def present_footprint(step: PlannedStep) -> Footprint:
    """Under the step's own plan, and the loop that was last asked for."""
    return Iteration(step, step.config.loop).footprint(step.plan)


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
