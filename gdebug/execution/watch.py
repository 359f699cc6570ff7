"""Going forwards until a breakpoint is hit, and what the watch for NaN and Inf saw on the way."""

from collections.abc import Callable, Sequence

from gdebug.execution.breakpoints import Breakpoint
from gdebug.execution.nonfinite import fresh_in_last_node, is_harmless, nonfinite_output
from gdebug.execution.playhead import Playhead
from gdebug.execution.run_table import listed
from gdebug.graph.model import Node


class BreakpointWatch:
    def __init__(self, head: Playhead) -> None:
        self._head = head
        self.harmless: dict[str, None] = {}
        """The values whose NaN or Inf the model masks or replaces."""
        self._has_stopped_for_nonfinite = False

    def advance(
        self,
        points: Sequence[Breakpoint],
        run: object,
        arrived: Callable[[], bool],
        last: Node | None,
    ) -> str | None:
        """Until a breakpoint, whose reason it returns, or until it has `arrived`, at `last` if
        that is known. A Python condition is given `run`."""
        head = self._head

        def watched(inner: Node) -> bool:
            return any(point.covers(inner) for point in points)

        def may_stop(node: Node) -> bool:
            return node is last or any(p.covers(node) for p in points if not p.nonfinite)

        while not head.state.done:
            watches_nan = any(point.nonfinite for point in points)
            if head.skip(may_stop if last or points else None, only_finite=watches_nan):
                continue
            previous = head.state.node
            head.forward(bool(points) and head.would_enter(watched))
            reason = next(filter(None, (self._hit(p, previous, run) for p in points)), None)
            if reason or arrived():
                return reason
        return None

    def _hit(self, point: Breakpoint, previous: Node | None, run: object) -> str | None:
        node, reason = self._head.state.node, str(point)
        assert node is not None
        if not point.covers(node):
            return None
        if point.is_scope_only and previous and point.covers(previous):
            return None
        if point.nonfinite:
            reason = self._head.surely(self._fresh_nonfinite)
        is_hit = bool(reason and (point.when is None or point.when(run)))
        self._has_stopped_for_nonfinite |= is_hit and point.nonfinite
        return reason if is_hit else None

    def _fresh_nonfinite(self) -> str:
        head = self._head
        if len(head.history.moment(head.position - 1)) > len(head.moment):
            return ""  # its body was watched node by node
        for name, reason in fresh_in_last_node(head).items():
            if not is_harmless(head, name):
                return reason
            self.harmless[name] = None
        return ""

    def conclude(self, points: Sequence[Breakpoint]) -> tuple[str, str | None]:
        """At the end: the finding, and a reason to stop if the watch let a NaN or Inf through."""
        found = self._head.surely(lambda: nonfinite_output(self._head))
        finding = f"{found or 'No NaN or Inf was found in the outputs'}."
        if self.harmless and not found:
            finding += f" The model masks or replaces those of {listed(self.harmless)}."
        is_missed = Breakpoint(nonfinite=True) in points and not self._has_stopped_for_nonfinite
        return finding, found if is_missed else None
