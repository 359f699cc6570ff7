"""Whether a provider is at fault, and if so in which partition and at which node."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.optimized import PROVIDER, Optimized
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.partitions import Partition, is_folded, laid_open, members
from gdebug.progress import report
from gdebug.verdicts.compare import MOST_OF_IT, first_wrong
from gdebug.verdicts.culprits import CulpritSearch
from gdebug.verdicts.repro.reduce import Reduction
from gdebug.verdicts.stepwise.walk import Walk
from gdebug.verdicts.trials import FAILURES, Outcome, Trials, repeated

_MOST_NAMED = 6


@dataclass(frozen=True)
class ProviderFault:
    """As much as could be found. The node and the value are the exported graph's."""

    partition: Partition | None
    node: Node | None
    value: str | None
    detail: str = ""

    @property
    def place(self) -> str:
        """To follow what is wrong."""
        inside = f' in its partition "{self.partition.name}"' if self.partition else ""
        return inside + (f', at {self.node.op} "{self.node.name}"' if self.node else "")


def _optimized(trials: Trials) -> Optimized | None:
    with suppress(*FAILURES):
        return repeated(lambda: trials.judge.optimized)
    return None


def is_providers(trials: Trials, outcome: Outcome) -> bool:
    """Whether the CPU gets right what the provider was handed."""
    if not trials.judge.is_delegated:
        return bool(trials.judgement and trials.judgement.is_device_wrong)
    overflow = trials.judgement and trials.judgement.overflow
    if (overflow and overflow.is_fault) or (
        trials.judge.is_lossy and trials.as_run().symptom == "none"
    ):
        return False  # true float16 is at fault, on any provider
    report("Running the same model on the CPU")
    on_cpu = trials.without([PROVIDER])
    # A provider that tips a lossy model over the limit is not the cause of its error.
    is_lossy = trials.judge.is_lossy and outcome.symptom == "values"
    if on_cpu.symptom != "none" or (is_lossy and on_cpu.error >= MOST_OF_IT * outcome.error):
        return False
    optimized = None if outcome.symptom == "crash" else _optimized(trials)
    if optimized is None:
        return True
    if not any(Trait.DELEGATED in node.traits for node in optimized.graph.nodes):
        return False
    # The later passes rewrite only what is left on the CPU.
    early = trials.subject.backend.optimize(trials.subject.without([PROVIDER]).config).fired
    late = [name for name in optimized.fired if name not in early]
    return not late or trials.without(late).symptom != "none"


def hiding_passes(trials: Trials, fired: Collection[str] | None) -> list[str]:
    """Those without which the provider is handed a graph that it gets right."""
    passes, off = trials.subject.passes, trials.subject.config.disabled
    on = [info for info in passes if not info.required and info.name not in off]
    found = CulpritSearch(on, trials.without, fired).culprits()
    return found[0] if found else []


def locate_fault(
    trials: Trials, outcome: Outcome, value: str | None, failing: Node | None
) -> ProviderFault:
    """A stepped run has its first wrong `value`, or else its `failing` node."""
    optimized = None if outcome.symptom == "crash" else _optimized(trials)
    partitions = optimized.partitions if optimized else None
    step = _step_of(optimized.graph, value, failing) if optimized else None
    partition = partitions.holding(step.name) if partitions and step else None
    inner = None
    if optimized and step and not outcome.is_error:
        report(f'Looking inside "{step.name}"')
        with suppress(*FAILURES):
            inner = _first_wrong_inside(trials, optimized, step)
    seen = ProviderFault(partition, trials.exported.producers.get(inner or ""), inner)
    if isinstance(trials.subject.can.reduce, Unavailable):
        return seen if seen.node else replace(seen, detail="The node could not be found.")
    # The first value out of tolerance may only magnify what the provider did before it.
    reduction = Reduction(trials, outcome, [])
    if seen.node and reduction.fails([seen.node]):
        return seen
    start = inner or value or (trials.judgement.worst_output if trials.judgement else None)
    if start is None and optimized and step:
        start = optimized.graph.values[step.writes[0]].origin
    nodes = reduction.smallest(start)
    if len(nodes) > _MOST_NAMED:
        return replace(seen, detail=f"No fewer than {len(nodes):,} nodes show it.")
    fallen = {name for part in partitions or () if part.is_fallback for name in part.nodes}
    last = next((node for node in reversed(nodes) if node.name not in fallen), nodes[-1])
    partition = next((p for p in partitions or () if last.name in p.nodes), partition)
    together = " and ".join(f'{node.op} "{node.name}"' for node in nodes)
    detail = f"It takes {together} together to show it." if nodes[1:] else ""
    return ProviderFault(partition, last, next(iter(last.writes), None), detail)


def _step_of(graph: Graph, value: str | None, failing: Node | None) -> Node | None:
    makers = (node for name, node in graph.producers.items() if graph.values[name].origin == value)
    step = next(makers, None) if value else failing
    return step if step and Trait.DELEGATED in step.traits else None


def _first_wrong_inside(trials: Trials, optimized: Optimized, step: Node) -> str | None:
    """None if asking for the inner values changes the compiled code, and hides the fault."""
    handed, graph, subject = optimized.handed, optimized.graph, trials.subject
    opened = laid_open(graph, handed, step) if is_folded(step) else graph
    is_local = trials.judge.is_lossy
    walk = Walk(subject, opened, subject.exported.inputs, trials.criterion, False, is_local).run()
    value = first_wrong(walk, handed)
    inner = {handed.values[name].origin for node in members(handed, step) for name in node.writes}
    return value if value in inner else None
