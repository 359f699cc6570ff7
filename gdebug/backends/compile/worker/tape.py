"""The graphs that one call runs, in order, and where each of their arguments comes from."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.worker.calling import Driver, Slot, Stop
from gdebug.backends.compile.worker.graphs.fx_routines import dynamo_routine
from gdebug.backends.compile.worker.graphs.routines import (
    Routine,
    Variable,
    plain_tensors,
    variable_for,
    with_own_storage,
)
from gdebug.backends.compile.worker.model import InputCopy, Results, SentModel
from gdebug.backends.frames import relative_scope
from gdebug.backends.pytorch.private import storage_id, version_of
from gdebug.backends.pytorch.randomness import random_state, set_random_state
from gdebug.errors import RunError

OTHER_PATH = "With these values, Python takes another path than the one that was recorded."
End = tuple[int, Literal["output", "argument"], int]
"""A visit, and one of its outputs or arguments."""


@dataclass(frozen=True)
class Link:
    """What is known of where a value comes from."""

    variable: Variable
    given: str | None = None
    """The input or weight that it is."""
    same: End | None = None
    shares: End | None = None
    """What has the same storage."""
    number: Any = None
    """Itself, if it is no tensor."""


@dataclass(frozen=True)
class Visit:
    callee: Slot | Unit
    slot: Slot
    turn: int
    """Which call of a Dynamo graph it belongs to."""
    is_backward: bool
    feeds: list[Link]
    random_state: torch.Tensor
    routine: Routine | None
    """Of a Dynamo graph, which is read off this run."""


@dataclass
class Tape:
    visits: list[Visit] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    """By turn."""
    results: dict[str, Link] = field(default_factory=dict)
    forward: tuple[str, ...] = ()
    """The results that are there before the backward pass."""

    def scope_of(self, turn: int, scope: tuple[str, ...]) -> tuple[str, ...]:
        """One graph serves all modules of a class. Its weights tell which one a turn is in."""
        first = self.slots.index(self.slots[turn])
        if first == turn:
            return scope
        visits = [next((v for v in self.visits if v.turn == at), None) for at in (first, turn)]
        pairs = zip(*(visit.feeds if visit else () for visit in visits), strict=False)
        paths = [".".join(scope[: end + 1]) for end in range(len(scope))]
        for old, new in ((a.given, b.given) for a, b in pairs if a.given and b.given):
            if (
                paths
                and old != new
                and old.startswith(f"{paths[0]}.")
                and old.count(".") == new.count(".")
            ):
                parts = new.split(".")
                inside = (p for p in paths if old.startswith(f"{p}."))
                depth = max(path.count(".") + 1 for path in inside)
                moved = ([*parts[:depth], *p.split(".")[depth:]][: p.count(".") + 1] for p in paths)
                return relative_scope(map(".".join, moved))
        return scope


def _identity(data: Any) -> Hashable:
    if not isinstance(data, torch.Tensor) or not any(True for _ in plain_tensors(data)):
        return id(data) if isinstance(data, torch.Tensor) else None
    place = data.storage_offset(), data.shape, data.stride(), data.dtype, data.is_conj()
    return storage_id(data), place, version_of(data)


class TapeRecorder(Driver):
    def __init__(self, model: SentModel) -> None:
        self._model, self.tape = model, Tape()

    def begin(self, example: InputCopy) -> None:
        named = self._model.weights | example.tensors
        self._given = {_identity(tensor): name for name, tensor in reversed(named.items())}
        self._ends: dict[Hashable, End] = {}
        self._storages: dict[int, End] = {}
        self._alive: list[Any] = []
        """So that no storage takes the address of another."""
        self._waiting: dict[Any, list[int]] = {}
        self.tape = Tape()

    def enter(self, slot: Slot, args: Sequence[Any]) -> None:
        """AOTAutograd counts a write to an argument before the graph runs, so link them now."""
        self.tape.slots.append(slot)
        self._entered = {id(arg): self._link(arg) for arg in args if isinstance(arg, torch.Tensor)}

    def _link(self, data: Any) -> Link:
        if (key := _identity(data)) is None:
            return Link(variable_for(data), number=data)
        shares = next((self._storages.get(storage_id(t)) for t in plain_tensors(data)), None)
        return Link(variable_for(data), self._given.get(key), self._ends.get(key), shares)

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        feeds = [self._entered.get(id(arg)) or self._link(arg) for arg in args]
        state, self._entered = random_state(self._model.device), {}
        turn, routine, given = len(self.tape.slots) - 1, None, list(args)
        is_backward = isinstance(callee, Unit) and callee.is_backward
        outputs: Sequence[Any]
        if isinstance(callee, Slot):
            routine, outputs = dynamo_routine(callee.module, args, self._model.device)
        else:
            outputs, turns = run(args), self._waiting.setdefault(callee.owner, [])
            turn = turns.pop() if is_backward and turns else turn
            turns += [] if is_backward else [turn]
        at, slot = len(self.tape.visits), self.tape.slots[turn]
        self.tape.visits.append(Visit(callee, slot, turn, is_backward, feeds, state, routine))
        ends: list[tuple[End, Any]] = [((at, "argument", n), it) for n, it in enumerate(given)]
        ends += [((at, "output", n), it) for n, it in enumerate(outputs)]
        for end, data in ends:
            self._alive.append(data)
            self._ends[_identity(data)] = end
            self._storages |= {storage_id(tensor): end for tensor in plain_tensors(data)}
        return outputs

    def forward(self, results: Results) -> None:
        self.tape.forward = tuple(results)

    def end(self, results: Results) -> None:
        self.tape.results = {role: self._link(data) for role, data in results.items()}
        self._alive = []


@dataclass(frozen=True)
class Finished:
    """What a visit left."""

    outputs: Sequence[Any]
    arguments: dict[int, Any]
    """Those that it wrote to."""
    random_state: torch.Tensor | None


class Replayer(Driver):
    """Runs only Python: each graph gives what it gave before, until the first that has not run."""

    def __init__(self, tape: Tape, past: Sequence[Finished], device: torch.device) -> None:
        self._tape, self._past, self._device = tape, past, device
        self.arguments: list[Any] = []
        self.results: Results = {}

    def begin(self, example: InputCopy) -> None:
        self._count = 0

    def enter(self, slot: Slot, args: Sequence[Any]) -> None:
        self._slot = slot

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        visit = next(iter(self._tape.visits[self._count :]), None)
        if visit is None or not (visit.is_backward or self._slot is visit.slot):
            raise RunError(OTHER_PATH)
        if self._count == len(self._past):
            self._keep(args, self.results)
            raise Stop
        done, self._count = self._past[self._count], self._count + 1
        with torch.no_grad():
            for at, data in done.arguments.items():
                args[at].data.copy_(data)
        if done.random_state is not None:
            set_random_state(self._device, done.random_state)
        outputs: Sequence[Any] = with_own_storage(list(done.outputs), done.outputs)
        return outputs

    def forward(self, results: Results) -> None:
        self.results = results

    def end(self, results: Results) -> None:
        if self._count != len(self._tape.visits) or list(results) != list(self._tape.results):
            raise RunError(OTHER_PATH)
        self._keep([], results)

    def _keep(self, arguments: list[Any], results: Results) -> None:
        """The model's buffers are about to be put back, so these get storage of their own."""
        kept = list(arguments), dict(results)
        is_weight = torch.nn.Parameter
        changing = [tensor for tensor in plain_tensors(kept) if not isinstance(tensor, is_weight)]
        self.arguments, self.results = with_own_storage(kept, changing)
        self.random_state = random_state(self._device)
