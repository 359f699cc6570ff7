"""Where the user is: the selected node, and the latest runs."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from numbers import Integral

from gdebug.backend.config import GivenInputs
from gdebug.engine.carrying import Carried
from gdebug.engine.events import Events, RunChanged, SelectionChanged
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import GdebugError, UsageError, suggestion
from gdebug.execution.breakpoints import Breakpoint
from gdebug.execution.stepper import HISTORY_BYTES, Run
from gdebug.graph.model import Graph, Node
from gdebug.recompute.parse import parse_size


@dataclass(frozen=True)
class Selection:
    graph: str
    name: str
    origin: str | None = None
    """The exported node that stands in for it while a switch has removed it."""

    @staticmethod
    def of(graph: str, node: Node) -> "Selection":
        return Selection(graph, node.name, node.origins[-1] if node.origins else None)


@dataclass(frozen=True)
class ActiveRun:
    run: Run
    graph: str
    inputs: GivenInputs
    carried: list[Carried] = field(default_factory=list)
    """The breakpoints that it began with, and those that its graph has no place for."""

    @property
    def breakpoints(self) -> list[Carried]:
        """`run.breakpoints` is the user's to change, so it decides which are left."""
        points = list(self.run.breakpoints)
        kept = [it for it in self.carried if it.placed is None or it.placed in points]
        known = [it.placed for it in kept]
        return kept + [Carried.of(it, self.run.graph) for it in points if it not in known]

    def remove_breakpoint(self, text: str) -> None:
        self.run.breakpoints[:] = [it for it in self.run.breakpoints if str(it) != text]
        self.carried[:] = [it for it in self.carried if str(it) != text]

    def is_of(self, snapshot: Snapshot) -> bool:
        """False for the run of another config or other inputs. It never waits for the optimizer."""
        if self.inputs is not snapshot.base.inputs:
            return False
        if self.graph == "exported":
            return self.run.graph is snapshot.exported.graph
        now = snapshot.opened.optimizer.peek(snapshot.config)
        return now is not None and self.run.graph is now.graphs.get(self.graph)


class Cursor:
    def __init__(self, events: Events) -> None:
        self._events = events
        self.selection: Selection | None = None
        self.active: ActiveRun | None = None
        self.runs: dict[str, ActiveRun] = {}
        """The latest run of each graph, so that work in one graph keeps the other's."""
        self.next_breakpoints: Sequence[Breakpoint] = ()
        """From a saved session. The next run takes them."""

    def select(self, graph: str, node: Node | None) -> None:
        self.selection = None if node is None else Selection.of(graph, node)
        self._events.emit(SelectionChanged())

    def selected(self, snapshot: Snapshot) -> Node | None:
        if (selection := self.selection) is None:
            return None
        with suppress(GdebugError):  # its stage is off, or the optimizer fails
            if node := snapshot.graph(selection.graph).by_name.get(selection.name):
                return node
        return snapshot.exported.graph.by_name.get(selection.origin or "")

    def select_anywhere(self, snapshot: Snapshot, node: Node | str) -> None:
        """A name is looked up in the last graph that has it."""
        name = node.name if isinstance(node, Node) else node
        graphs = {"exported": snapshot.exported.graph}
        if graphs["exported"].by_name.get(name) is not node:
            with suppress(GdebugError):
                graphs = dict(snapshot.optimized.graphs)
        found = {key: graph.by_name[name] for key, graph in graphs.items() if name in graph.by_name}
        if not found:
            known = (other for graph in graphs.values() for other in graph.by_name)
            raise UsageError(f'There is no node "{name}".' + suggestion(name, known))
        graph = next((key for key in found if found[key] is node), list(found)[-1])
        self.select(graph, found[graph])

    @property
    def breakpoints(self) -> Sequence[Breakpoint]:
        if self.active is None:
            return self.next_breakpoints
        absent = (it.asked for it in self.active.carried if it.placed is None)
        return (*self.active.run.breakpoints, *absent)

    def breakpoints_in(self, name: str, graph: Graph) -> list[Carried]:
        """Those of that graph's run, or those that `run_on` would begin one with."""
        if (kept := self.runs.get(name)) and kept.run.graph is graph:
            return kept.breakpoints
        return self._carry(self._inherited(name), graph)

    def _inherited(self, name: str) -> list[Carried]:
        before = self.runs.get(name) or self.active
        return before.breakpoints if before else []

    def _carry(self, inherited: Sequence[Carried], graph: Graph) -> list[Carried]:
        return [it.into(graph) for it in (*map(Carried, self.next_breakpoints), *inherited)]

    def run_of(self, snapshot: Snapshot, graph: str) -> Run | None:
        kept = self.runs.get(graph)
        return kept.run if kept and kept.is_of(snapshot) else None

    def run_on(self, snapshot: Snapshot, graph: str, follow: bool = True) -> Run:
        """That graph's run, or a new one with the breakpoints of the one before."""
        if self.run_of(snapshot, graph) is None:
            active = self.active
            self.start_run(snapshot, graph, breakpoints=self._inherited(graph))
            if active and active.is_of(snapshot):
                self.active = active
        if follow:
            self.active = self.runs[graph]
        return self.runs[graph].run

    def forget_runs(self) -> None:
        self.active, self.runs = None, {}

    def start_run(
        self,
        snapshot: Snapshot,
        graph: str,
        history_bytes: int | str = HISTORY_BYTES,
        breakpoints: Sequence[Carried] = (),
    ) -> Run:
        if isinstance(history_bytes, str):
            history_bytes = parse_size(history_bytes)
        if not isinstance(history_bytes, Integral) or history_bytes < 0:
            raise UsageError(f"history_bytes must be a number of bytes, not {history_bytes!r}.")
        sharing = snapshot.can.before_stepping
        with sharing(graph) if callable(sharing) else nullcontext():
            name, chosen = snapshot.graph_name(graph), snapshot.graph(graph)
            executor = snapshot.subject.executor(chosen)
        last: tuple[Node | None, int] = None, 0

        def on_move(run: Run) -> None:
            nonlocal last
            if name not in self.runs or self.runs[name].run is not run:
                return
            node = run.error.node if run.error else run.node
            is_followed = self.active is self.runs[name]
            if is_followed and node is not None and (node, run.position) != last:
                self.selection = Selection.of(name, node)
            last = node, run.position
            self._events.emit(RunChanged())

        run = Run(chosen, executor, history_bytes, on_move)
        carried = self._carry(breakpoints, chosen)
        for each in carried:
            if each.placed and each.placed not in run.breakpoints:
                run.breakpoints.append(each.placed)
        self.active = ActiveRun(run, name, snapshot.base.inputs, carried)
        self.next_breakpoints = ()
        self.runs = {**self.runs, name: self.active}
        self._events.emit(RunChanged())
        return run
