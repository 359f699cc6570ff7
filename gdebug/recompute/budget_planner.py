"""Planning with torch.compile's partitioner, whose one setting is a budget for what it saves."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

from gdebug.backend.planner import Cluster, Curve, Plan, Point
from gdebug.errors import UsageError
from gdebug.graph.model import Graph, Trait
from gdebug.graph.recompute import kept_for_backward
from gdebug.recompute.plans import undominated
from gdebug.recompute.runtime_planner import RuntimePlanner
from gdebug.tables import counted

BUDGET = "budget="
_OFFERED, _SEARCHED = (0.5, 0.0), (0.75, 0.5, 0.25, 0.1, 0.0)
"""Each takes a compile of the whole step."""
_REDRAWS = "draws other random numbers in the backward pass, so the gradients are wrong"


def budget_of(plan: Collection[str]) -> float | None:
    """The lowest that the plan names, or None for the partitioner's own."""
    try:
        budgets = [float(entry.removeprefix(BUDGET).removesuffix(":1")) for entry in plan]
    except ValueError:
        budgets = [-1]
    if not all(0 <= budget <= 1 for budget in budgets):
        raise UsageError(
            f'A plan for torch.compile is one budget from 0 to 1, as {{"{BUDGET}0.3"}}, not '
            f"{sorted(plan)}."
        )
    return min(budgets, default=None)


def _plan(budget: float | None) -> Plan:
    return Plan(() if budget is None else [f"{BUDGET}{budget:g}:1"])


class BudgetPlanner(RuntimePlanner):
    strategies = (0, 1)

    def __init__(self, graph: Callable[[Plan], Graph]) -> None:
        super().__init__(lambda _within_layers: list(map(self._cluster, _OFFERED)), graph)

    def _kept(self, plan: Plan) -> tuple[int, int]:
        graph = self._graph(plan)
        sizes = [graph.values[name].nbytes or 0 for name in kept_for_backward(graph)]
        return len(sizes), sum(sizes)

    def _cluster(self, budget: float) -> Cluster:
        (count, size), (usual, before) = self._kept(_plan(budget)), self._kept(Plan())
        kept = f"{counted(count, 'saved tensor')} ({usual:,} of {before:,} by default) of {size:,}"
        kept += f". It {_REDRAWS}" * self._redraws(_plan(budget))
        flops = self.price(_plan(budget)).extra_flops
        return Cluster(f"{BUDGET}{budget:g}", 1, 1, None, kept, before - size, flops)

    def _redraws(self, plan: Plan) -> bool:
        """At a low budget, PyTorch 2.13 does not even save the seed of dropout's mask."""
        own, usual = (
            sum(Trait.RANDOM in node.traits and node.phase != "forward" for node in graph.nodes)
            for graph in map(self._graph, (plan, Plan()))
        )
        return own > usual

    def code(self, plan: Plan) -> str:
        if (budget := budget_of(plan)) is None:
            return "# The partitioner's default needs no code."
        config = "torch._functorch.config"
        warning = f"# Do not train with this: it {_REDRAWS}.\n" * self._redraws(plan)
        return f"{warning}import {config}\n\n{config}.activation_memory_budget = {budget}"

    def settled(self, plan: Plan) -> Plan:
        return _plan(budget_of(plan))

    def _figures(self, plan: Plan) -> tuple[Point, Curve]:
        """The partitioner repeats some work by default, and that is not the budget's cost."""
        point, curve = super()._figures(plan)
        own, usual = (sum(n.flops for n in self._graph(p).nodes) for p in (point.plan, Plan()))
        return replace(point, extra_flops=max(own - usual, 0)), curve

    def level(self, level: int) -> Plan:
        return _plan(0.0 if level else None)

    @cached_property
    def _frontier(self) -> Sequence[Point]:
        """The peak does not fall steadily with the budget, so each is built."""
        plans = (_plan(budget) for budget in (None, *_SEARCHED))
        return undominated([self.price(plan) for plan in plans if not self._redraws(plan)])
