"""The search as large graphs get it, against every plan of small ones."""

import random
from typing import NamedTuple

import pytest

from gdebug import Graph, Node, Value
from gdebug.graph.model import Training
from gdebug.recompute.problem import problem_of
from gdebug.recompute.search import PlanSearch

ACTIVATIONS = 13


class Op(NamedTuple):
    makes: str
    size: int
    flops: int
    reads: tuple[str, ...]


def training_step(seed):
    """Forward and backward ops: products and elementwise ops and, for odd seeds, residual sums."""
    rng, forward, saved, width = random.Random(seed), [], [], 8
    for at in range(ACTIVATIONS):
        name, reads = f"a{at}", tuple(op.makes for op in forward[-1:])
        if seed % 2 and at % 4 == 3:
            flops, needs, reads = width, (), (*reads, forward[rng.randrange(at - 1)].makes)
        elif at % 2 == 0:
            before, width = width, rng.randint(1, 16)
            flops, needs = 16 * before * width, reads
        else:  # the gradient of GELU needs its input, and that of tanh its output
            flops, needs = width, rng.choice([reads, reads, (name,)])
        forward.append(Op(name, 64 * width, 16 * flops, reads))
        saved.append(needs)
    backward = [Op("seed", forward[-1].size, 0, (forward[-1].makes,))]
    for at in reversed(range(ACTIVATIONS)):
        size = forward[at - 1].size if at else 4
        backward.append(Op(f"g{at}", size, 0, (backward[-1].makes, *saved[at])))
    return forward, backward


def simulate(forward, backward, dropped):
    """Peak and extra FLOPs. What was dropped is made once more, just before it is needed."""
    makers, schedule, copies = {op.makes: op for op in forward}, list(forward), {}

    def reading_copies(op, makes):
        return Op(makes, op.size, op.flops, [copies.get(name, name) for name in op.reads])

    for op in backward:
        missing, wanted = set(), list(op.reads)
        while wanted:
            if (name := wanted.pop()) in dropped and name not in copies and name not in missing:
                missing.add(name)
                wanted += makers[name].reads
        for name in sorted(missing, key=list(makers).index):
            copies[name] = f"{name} again"
            schedule.append(reading_copies(makers[name], copies[name]))
        schedule.append(reading_copies(op, op.makes))
    sizes, live, peak = {op.makes: op.size for op in schedule}, set(), 0
    for op in reversed(schedule):
        live.update(op.reads, [op.makes])
        peak = max(peak, sum(map(sizes.get, live)))
        live.remove(op.makes)
    return peak, sum(makers[name].flops for name in copies)


def best_plans(forward, backward):
    """Peak and FLOPs of each plan that no other beats on both, from the lowest peak up."""
    subsets = (
        {op.makes for at, op in enumerate(forward) if bits >> at & 1}
        for bits in range(1 << len(forward))
    )
    best = []
    for peak, flops in sorted(simulate(forward, backward, subset) for subset in subsets):
        if not best or flops < best[-1][1]:
            best.append((peak, flops))
    return best


def as_problem(forward, backward):
    ops = [*forward, *backward]
    nodes = tuple(
        Node(
            op.makes,
            "op",
            op.reads,
            (op.makes,),
            phase="forward" if op in forward else "backward",
            flops=op.flops,
        )
        for op in ops
    )
    values = {o.makes: Value(o.makes, "uint8", (o.size,), "activation", (o.size,)) for o in ops}
    return problem_of(Graph(nodes, values, (), ("g0",), training=Training("seed", {})))


@pytest.fixture(
    scope="module", params=[0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))]
)
def case(request):
    step = training_step(request.param)
    return step, as_problem(*step), best_plans(*step)


def simulated(step, problem, found):
    return simulate(*step, {problem.names[at] for at in found.plan})


def test_every_feasible_budget_is_met_at_nearly_the_least_cost(case):
    step, problem, best = case
    search = PlanSearch(problem, [], most_exhaustive=0)
    assert len(best) > 3
    for budget, least in reversed(best[:3] + best[3::3]):
        peak, flops = simulated(step, problem, search.fit(budget))
        assert peak <= budget
        assert least <= flops <= 1.1 * least


def test_the_frontier_is_priced_exactly_and_reaches_the_lowest_peak(case):
    step, problem, best = case
    frontier = PlanSearch(problem, [], most_exhaustive=0).trace()
    prices = [(found.peak, found.flops) for found in frontier]
    assert prices == [simulated(step, problem, found) for found in frontier]
    assert min(prices)[0] == best[0][0]
    assert max(prices) == best[-1]


def test_a_budget_that_nothing_meets_gives_the_lowest_peak(case):
    _, problem, best = case
    assert PlanSearch(problem, [], most_exhaustive=0).fit(best[0][0] - 1).peak == best[0][0]


def test_the_exhaustive_mode_finds_the_whole_frontier(case):
    _, problem, best = case
    frontier = PlanSearch(problem, [], most_exhaustive=ACTIVATIONS).trace()
    assert sorted((found.peak, found.flops) for found in frontier) == best
