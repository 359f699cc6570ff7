"""One graph for a whole call: the routine of each visit, and a node for the Python between two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gdebug.backends.compile.private.lineage import BACKWARD
from gdebug.backends.compile.worker.graphs.between import PAST, RANDOM, python_step
from gdebug.backends.compile.worker.graphs.routines import (
    Instruction,
    Routine,
    Variable,
    variable_for,
)
from gdebug.backends.compile.worker.graphs.values import BoundStep, Draft, Renamer
from gdebug.backends.compile.worker.model import LOSS, SentModel
from gdebug.backends.compile.worker.tape import End, Finished, Link, Replayer, Tape, Visit
from gdebug.backends.pytorch.randomness import random_state, set_random_state
from gdebug.graph.model import Break, Graph, Node, Phase, Training, Trait
from gdebug.graph.tracing import BREAK, GRADIENT, NOT_FUSED, OWN_LOOPS, PYTHON


@dataclass
class Lineage:
    """From the names of Dynamo's nodes, by turn, to the exported graph's."""

    nodes: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    values: dict[tuple[int, str], str] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)

    def origins(self, turn: int, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(n for name in names for n in self.nodes.get((turn, name), ())))


@dataclass(frozen=True)
class Setting:
    """What all graphs of one call share."""

    model: SentModel
    inputs: Mapping[str, torch.Tensor]
    breaks: Mapping[int, Sequence[tuple[Break, bool]]]
    """By the turn that follows: each break there, and whether it is its own place."""
    lineage: Lineage
    draws_as_eager: bool


@dataclass(frozen=True)
class Assembled:
    graph: Graph
    steps: Mapping[str, BoundStep]
    given: Mapping[str, Any]
    names: Sequence[Sequence[str]]
    """By visit: the node of each instruction."""
    between: Mapping[int, str]
    """By the visit that follows: the node for the Python before it."""


class Assembler:
    def __init__(
        self,
        setting: Setting,
        tape: Tape,
        routines: Sequence[Routine],
        replay: Callable[[Sequence[Finished]], Replayer],
        is_exported: bool,
    ) -> None:
        self._setting, self._tape, self._routines = setting, tape, routines
        self._replay, self._is_exported, self._draft = replay, is_exported, Draft()
        self._ends: dict[End, str] = {}
        self._results: dict[str, str] = {}
        self._given: dict[str, str] = {}
        self._left: dict[str, str] = {}
        """What the last visit left for Python: a key → its value."""
        self._turn, self._names, self._between = 0, list[list[str]](), dict[int, str]()

    def assemble(self, title: str) -> Assembled:
        draft, setting, tape = self._draft, self._setting, self._tape
        for name, tensor in setting.inputs.items():
            self._given[name] = draft.add(name, variable_for(tensor), "input")
        for at, (visit, routine) in enumerate(zip(tape.visits, self._routines, strict=True)):
            self._visit(at, visit, routine)
        self._python(len(tape.visits), {}, self._place_results(list(tape.results)))
        results = {role: self._results[role] for role in tape.results}
        if self._is_exported:
            setting.lineage.results.update(results)
            draft.values = {name: replace(it, origin=name) for name, it in draft.values.items()}
        for role, name in results.items():
            origin = setting.lineage.results.get(role)
            draft.values[name] = replace(
                draft.values[name], origin=origin, layout=None, kind="output"
            )
        training = None
        if LOSS in results:
            gradients = {
                r[len(GRADIENT) :]: n for r, n in results.items() if r.startswith(GRADIENT)
            }
            size = sum(t.numel() * t.element_size() for t in setting.model.weights.values())
            training = Training(results[LOSS], gradients, weight_bytes=size)
        inputs = tuple(self._given[name] for name in setting.inputs)
        nodes, outputs = tuple(draft.nodes), tuple(results.values())
        graph = Graph(nodes, draft.values, inputs, outputs, title, training=training)
        tensors = {**setting.model.weights, **setting.inputs}
        given = draft.constants | {value: tensors[name] for name, value in self._given.items()}
        return Assembled(graph, draft.steps, given, self._names, self._between)

    def _place_results(self, roles: Sequence[str]) -> list[str]:
        """Gives those that only Python has. After a break, it may have changed any of them."""
        is_direct, rest = len(self._tape.slots) not in self._setting.breaks, []
        for role in (role for role in roles if role not in self._results):
            end = self._tape.results[role].same
            name = self._ends.get(end) if end and end[1] == "output" else None
            is_fresh = end and (end[0] + 1 == len(self._names) or role.startswith(GRADIENT))
            is_made = any(name in node.outputs for node in reversed(self._draft.nodes))
            if name and is_direct and is_fresh and is_made and name not in self._results.values():
                self._results[role] = name
            else:
                rest.append(role)
        return rest

    def _feed(self, at: int, visit: Visit, link: Link, wanted: str) -> str | None:
        """None if it comes from Python."""
        is_first = at == 0 and 0 not in self._setting.breaks
        if link.given is not None and (
            is_first or visit.is_backward or link.given not in self._setting.inputs
        ):
            if link.given not in self._given:
                self._given[link.given] = self._draft.add(link.given, link.variable, "weight")
                name = self._given[link.given]
                self._draft.values[name] = replace(self._draft.values[name], origin=name)
            return self._given[link.given]
        if visit.is_backward and link.same in self._ends:
            return self._ends[link.same]
        if is_first and link.number is not None:
            return self._draft.constant(wanted, link.variable, link.number)
        return None

    def _visit(self, at: int, visit: Visit, routine: Routine) -> None:
        draft = self._draft
        prefix = (f"g{visit.turn}." if visit.turn else "") + "backward." * visit.is_backward
        now = {
            n: draft.constant(prefix + n, variable_for(d), d) for n, d in routine.constants.items()
        }
        missing: dict[str | int, tuple[str, Link]] = {}
        for number, (name, link) in enumerate(zip(routine.inputs, visit.feeds, strict=True)):
            if (value := self._feed(at, visit, link, prefix + name)) is None:
                missing[number] = prefix + name, link
            else:
                now[name] = value
        draws = any(Trait.RANDOM in step.traits for step in routine.instructions)
        state = Link(variable_for(visit.random_state))
        missing |= {RANDOM: (prefix + RANDOM, state)} if draws and (at or missing) else {}
        roles = self._place_results(self._tape.forward) if visit.is_backward else []
        made = self._python(at, missing, roles, set(now.values()))
        now |= {routine.inputs[key]: made[key] for key in missing if isinstance(key, int)}
        drawn = made.get(RANDOM)
        if draws and drawn is None:
            drawn = draft.constant(RANDOM, state.variable, visit.random_state)
        before, renamer = dict(now), Renamer(draft, routine, prefix, now)
        for role, link in self._tape.results.items():
            if link.same and link.same[:2] == (at, "output") and role.startswith(GRADIENT):
                renamer.wanted[str(routine.outputs[link.same[2]])] = _name_of(role)
        self._names.append([])
        for number, step in enumerate(routine.instructions):
            self._names[-1].append(name := draft.node_name(prefix + step.name))
            bound, unread = renamer.bind(number, step, name)
            if drawn and Trait.RANDOM in step.traits:
                bound, drawn = self._drawing(bound, drawn, name)
            draft.steps[name] = bound
            holds = tuple(now[held] for held in step.holds if held in now)
            draft.nodes.append(self._node(visit, step, name, bound, unread, holds))
            whole = (name for name in step.gives if not routine.variables[name].is_in_parts)
            self._note_values(visit, routine, {name: bound.gives[name] for name in whole})
        joined = (n for n, it in routine.variables.items() if it.is_in_parts and not it.view_of)
        self._note_values(visit, routine, {name: now[name] for name in joined if name in now})
        self._ends |= {(at, "argument", n): now[name] for n, name in enumerate(routine.inputs)}
        ends = {n: now[end] for n, end in enumerate(routine.outputs) if isinstance(end, str)}
        self._ends |= {(at, "output", number): value for number, value in ends.items()}
        changed = {n: now[it] for n, it in enumerate(routine.inputs) if now[it] != before[it]}
        self._left |= {f"output {number}": value for number, value in ends.items()}
        self._left |= {f"argument {number}": value for number, value in changed.items()}
        self._left |= {RANDOM: drawn} if drawn else {}

    def _drawing(self, bound: BoundStep, state: str, node: str) -> tuple[BoundStep, str]:
        """The generator's state is an edge, so that going back draws the same numbers again."""
        device, old = self._setting.model.device, self._draft.values[state]
        after = self._draft.add(f"{RANDOM}@{node}", Variable(old.dtype, old.sizes), "constant")

        def run(variables: dict[str, Any]) -> None:
            set_random_state(device, variables[RANDOM])
            bound.run(variables)
            variables[RANDOM] = random_state(device)

        reads, gives = {**bound.reads, RANDOM: state}, {**bound.gives, RANDOM: after}
        return BoundStep(run, reads, gives, bound.copies), after

    def _node(
        self,
        visit: Visit,
        step: Instruction,
        name: str,
        bound: BoundStep,
        unread: Sequence[str],
        holds: tuple[str, ...],
    ) -> Node:
        lineage, places = self._setting.lineage, visit.slot.places
        own = [it for origin in step.origins if (it := places.get(origin.removesuffix(BACKWARD)))]
        scope, source = next((place for place in reversed(own) if place[1]), ((), None))
        for origin in step.origins if self._is_exported else ():
            lineage.nodes.setdefault((visit.turn, origin), []).append(name)
        attributes = dict(step.attributes)
        for other, why in step.apart:
            key = NOT_FUSED + self._names[-1][other]
            key = OWN_LOOPS if key == NOT_FUSED + name else key
            if why not in attributes.setdefault(key, why):
                attributes[key] += f" {why}"
        is_repeat = step.origins and not any(it.endswith(BACKWARD) for it in step.origins)
        phase: Phase = "recompute" if is_repeat and step.flops else "backward"
        return Node(
            name,
            step.op,
            tuple(value for value in bound.reads.values() if value not in unread),
            tuple(bound.gives.values()),
            attributes=attributes,
            scope=self._tape.scope_of(visit.turn, scope),
            source=source,
            captures=tuple(unread),
            origins=(name,) if self._is_exported else lineage.origins(visit.turn, step.origins),
            traits=step.traits & ~Trait.RANDOM if self._setting.draws_as_eager else step.traits,
            signature=(step.op, str(step.code or step.attributes)),
            phase=phase if visit.is_backward else "forward",
            flops=step.flops,
            holds=holds,
            code=step.code,
        )

    def _note_values(self, visit: Visit, routine: Routine, made: Mapping[str, str]) -> None:
        known, values = self._setting.lineage.values, self._draft.values
        for name, value in () if visit.is_backward else made.items():
            variable = routine.variables[name]
            if variable.equals and self._is_exported:
                known[visit.turn, variable.equals] = value
            elif origin := known.get((visit.turn, variable.equals or "")):
                layout = (
                    None if variable.reshaped is None else f"a view of {list(variable.reshaped)}"
                )
                values[value] = replace(values[value], origin=origin, layout=layout)

    def _python(
        self,
        at: int,
        missing: Mapping[str | int, tuple[str, Link]],
        roles: Sequence[str],
        direct: frozenset[str] | set[str] = frozenset(),
    ) -> dict[str | int, str]:
        """The nodes before visit `at`. They give its `missing` arguments, and these results."""
        tape, draft = self._tape, self._draft
        visit = tape.visits[at] if at < len(tape.visits) else None
        until = visit.turn if visit and not visit.is_backward else len(tape.slots)
        breaks = [
            b for turn in range(self._turn, until + 1) for b in self._setting.breaks.get(turn, ())
        ]
        self._turn = until + 1
        if not (missing or roles or breaks or (at and visit)):
            return {}
        shown: list[tuple[Break | None, bool]] = [it for it in breaks if it[1]] or [*breaks[:1]]
        *earlier, (found, is_own) = shown or [(None, False)]
        for other, _ in earlier:
            self._add_python(other, True, {}, {}, lambda _variables: None, "forward")
        wanted = dict(missing)
        wanted.update((role, (_name_of(role), tape.results[role])) for role in roles)
        made: dict[str | int, str] = {}
        for key, (name, link) in wanted.items():
            alias = (
                self._ends.get(link.shares) if link.shares else self._given.get(link.given or "")
            )
            made[key] = draft.add(
                name, link.variable, "constant" if key == RANDOM else "activation", alias
            )
        self._results |= {role: made[role] for role in roles}
        outputs = self._routines[at - 1].outputs if at else []
        run = python_step(self._replay, outputs if at else None, list(made))
        gives = {str(key): value for key, value in made.items()}
        phase: Phase = "backward" if at and tape.visits[at - 1].is_backward else "forward"
        reads, self._left = self._left, {}
        if visit:
            self._left[PAST] = gives[PAST] = draft.add(PAST + f"_{at}", Variable("uint8", (0,)))
        self._between[at] = self._add_python(found, is_own, reads, gives, run, phase, direct)
        return made

    def _add_python(
        self,
        found: Break | None,
        is_own: bool,
        reads: Mapping[str, str],
        gives: Mapping[str, str],
        run: Callable[[dict[str, Any]], None],
        phase: Phase,
        undrawn: frozenset[str] | set[str] = frozenset(),
    ) -> str:
        draft, op = self._draft, BREAK if is_own else PYTHON
        count = sum(node.op == op for node in draft.nodes) + 1
        name = draft.node_name(f"{'break' if is_own else 'python'}_{count}")
        attributes = {"reason": found.reason} if found else {}
        attributes |= {"hint": " ".join(found.hints)} if found and found.hints else {}
        values = dict.fromkeys(reads.values())
        draft.steps[name] = BoundStep(run, reads, gives)
        known = self._setting.lineage.nodes
        if self._is_exported:
            known[-1, name] = [name]
        draft.nodes.append(
            Node(
                name,
                op,
                tuple(value for value in values if value not in undrawn),
                tuple(gives.values()),
                attributes=attributes or {"reason": "Python or autograd runs here, uncompiled."},
                source=found.source if found else None,
                captures=tuple(value for value in values if value in undrawn),
                origins=tuple(known.get((-1, name), ())),
                signature=op,
                phase=phase,
            )
        )
        return name


def _name_of(role: str) -> str:
    return f"{role[len(GRADIENT) :]}.grad" if role.startswith(GRADIENT) else role.replace(" ", "_")
