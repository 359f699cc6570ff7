"""The exact memory curve of a plan, updated for a change at the cost of that change.

It follows the schedule of `gdebug.graph.recompute`. A place in it is `step * width + node`: the
repeat of a forward node before that step or, where both are equal, the step itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

import numpy as np
from numpy.typing import NDArray

from gdebug.recompute.problem import NEVER, Problem

Curve = NDArray[np.float64]
_NOWHERE = -1


@dataclass(slots=True)
class Trial:
    """A change that has been priced, and can be accepted."""

    flops: int
    curve: Curve
    """The most that is held during each step and the repeats before it."""
    flips: Mapping[int, bool]
    when: dict[int, int]
    lives: dict[int, tuple[int, int, bool]]
    events: dict[int, dict[int, int]]
    change: Curve
    rise: Curve


class Timeline:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._width = steps = len(problem.nodes)
        self._scratch = [node.scratch_bytes for node in problem.nodes]
        self.cost = [node.flops for node in problem.nodes]
        self.dropped = [False] * len(problem.size)
        self.when = [NEVER] * steps
        """By forward step: the backward step before which it is repeated."""
        self.lives = [(_NOWHERE, _NOWHERE, False)] * len(problem.size)
        """By buffer: where it and its copy are freed, and whether the backward pass reads it."""
        self._events = [{step: freed} for step, freed in enumerate(problem.frees)]
        """By step: the nodes that run, each with the bytes that are freed after it."""
        self._change = np.array([0, *problem.allocates], float) - np.array([0, *problem.frees])
        self._rise = np.array(problem.allocates, float) + np.array(self._scratch)
        self.flops, self.curve = 0, np.zeros(steps)
        self.accept(self.trial(dict.fromkeys(range(len(problem.size)), False)))

    @property
    def peak(self) -> int:
        return int(self.curve.max())

    def plan(self) -> list[int]:
        """The dropped buffers that the backward pass needs."""
        return [at for at, life in enumerate(self.lives) if life[2] and self.dropped[at]]

    def move_to(self, plan: Iterable[int]) -> None:
        wanted = set(plan)
        flips = {at: not now for at, now in enumerate(self.dropped) if now != (at in wanted)}
        self.accept(self.trial(flips))

    def trial(self, flips: Mapping[int, bool]) -> Trial:
        problem, width, old_when = self.problem, self._width, self.when
        when: dict[int, int] = {}
        lives: dict[int, tuple[int, int, bool]] = {}
        flops = self.flops
        seen = {problem.maker[buffer] for buffer in flips}
        queue = [-step for step in seen]
        heapify(queue)
        while queue:  # latest first, so a node's readers are settled before it is
            step = -heappop(queue)
            due, lasts = NEVER, []
            for buffer in problem.made[step]:
                first, last = problem.first_use[buffer], problem.last_use[buffer] * (width + 1)
                for reader in problem.readers[buffer]:
                    time = when.get(reader, old_when[reader])
                    if time != NEVER:
                        first = time if time < first else first
                        last = max(last, time * width + reader)
                is_dropped = flips.get(buffer, self.dropped[buffer])
                due = first if is_dropped and first < due else due
                lasts.append((buffer, last, is_dropped))
            at_once = _NOWHERE if due == NEVER else due * width + step
            for buffer, last, is_dropped in lasts:
                early = problem.forward_end[buffer] * (width + 1)
                if last < 0:
                    life = early, at_once, False
                else:
                    life = (early, last, True) if is_dropped else (last, at_once, True)
                if life != self.lives[buffer]:
                    lives[buffer] = life
            if due != old_when[step]:
                when[step] = due
                flops += self.cost[step] * ((due != NEVER) - (old_when[step] != NEVER))
                for buffer in problem.reads[step]:
                    if (maker := problem.maker[buffer]) not in seen:
                        seen.add(maker)
                        heappush(queue, -maker)
        events = self._moved_events(when, lives)
        change, rise = self._change.copy(), self._rise.copy()
        for step, running in events.items():
            level = top = 0
            for node in sorted(running):
                level += problem.allocates[node]
                top = max(top, level + self._scratch[node])
                level -= running[node]
            change[step + 1], rise[step] = level, top
        return Trial(flops, change.cumsum()[:-1] + rise, flips, when, lives, events, change, rise)

    def _moved_events(
        self, when: Mapping[int, int], lives: Mapping[int, tuple[int, int, bool]]
    ) -> dict[int, dict[int, int]]:
        events: dict[int, dict[int, int]] = {}

        def at(step: int) -> dict[int, int]:
            if step not in events:
                events[step] = self._events[step].copy()
            return events[step]

        for node, due in when.items():
            if due != NEVER:
                at(due)[node] = 0
        for buffer, life in lives.items():
            size, old = self.problem.size[buffer], self.lives[buffer]
            for place, amount in (
                (old[0], -size),
                (old[1], -size),
                (life[0], size),
                (life[1], size),
            ):
                if place != _NOWHERE:
                    step, node = divmod(place, self._width)
                    at(step)[node] += amount
        for node in when:
            if self.when[node] != NEVER:
                del at(self.when[node])[node]
        return events

    def accept(self, trial: Trial) -> None:
        for buffer, is_dropped in trial.flips.items():
            self.dropped[buffer] = is_dropped
        for step, due in trial.when.items():
            self.when[step] = due
        for buffer, life in trial.lives.items():
            self.lives[buffer] = life
        for step, running in trial.events.items():
            self._events[step] = running
        self.flops, self.curve = trial.flops, trial.curve
        self._change, self._rise = trial.change, trial.rise
