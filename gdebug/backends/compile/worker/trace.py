"""All that is known of the model on one input: its tapes, its graphs and its switches."""

import contextlib
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from gdebug.backend.optimized import Effect
from gdebug.backends.compile.messages import Asked, Compiled, DynamoCapture, Level, Switch
from gdebug.backends.compile.private import dynamo, inductor
from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.private.watch import SwitchRecord, Watch
from gdebug.backends.compile.switches import DRAWS
from gdebug.backends.compile.worker.calling import Program, Slot, routine_of
from gdebug.backends.compile.worker.graphs.assembly import Assembled, Assembler, Lineage, Setting
from gdebug.backends.compile.worker.guards import fixes_a_float, grouped
from gdebug.backends.compile.worker.scratch import with_scratch
from gdebug.backends.compile.worker.tape import Finished, Replayer, Tape, TapeRecorder
from gdebug.cache import Cache
from gdebug.errors import ModelError, OptimizerError, RunError
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Break, Tracing, Trait
from gdebug.tables import counted

_RANDOM = (
    "The model draws random numbers, and Inductor draws other ones than eager mode, so verdicts "
    f"compile it a second time with {DRAWS} off, which is fallback_random=True."
)
_HOOKED = (
    "A hook on a parameter is left out, as it runs after accumulation or cannot be pickled. The "
    "gradients are those without it."
)
_UNDECLARED = (
    'The custom op "{}" writes to an argument that is not in its mutates_args. The compiler may '
    "ignore that write, so declare it before you trust a blame."
)
_SUPPRESSED = "A function does not compile, and suppress_errors runs it eagerly. See the breaks."
_NO_GRAPH = "Dynamo captured no graph, so all of the model runs in eager mode. See the breaks."
_SWITCHED_OFF = "torch.compile is switched off in this process, so the model runs in eager mode."
_STANCE = 'The stance "{}" is not followed: this is what the default one compiles.'
_GRADIENTS = (
    "An input requires a gradient, so the backward pass is compiled and compared too. Without a "
    "loss, that is for a weighted sum of the outputs."
)


class Trace:
    def __init__(self, program: Program, asked: Asked) -> None:
        self.program = program
        self._plain = plain = replace(asked, disabled=frozenset(), early=frozenset(), budget=None)
        model, recorder = program.model, TapeRecorder(program.model)
        try:
            _, heard = program.call(plain, "dynamo", recorder, is_fresh=True)
        except RunError as error:
            raise ModelError(
                f"The model runs in eager mode, but not under Dynamo. {error}"
            ) from None
        self.heard, self.tape, example = heard, recorder.tape, model.example(asked.inputs)
        self.tracing, places = _tracing(heard, self.tape)
        self._is_specialized = bool(heard.breaks) and any(map(fixes_a_float, heard.guards))
        """A graph may hold a number that an earlier one computed, as by `item`. It is then
        another graph wherever that number is rounded in another way."""
        self.lineage = Lineage()
        self._setting = Setting(
            model, example.tensors, places, self.lineage, program.draws_as_eager
        )
        self._scratch: dict[str, int] = {}
        self._loaded: Hashable = None
        self._tapes: Cache[Hashable, Tape] = Cache(8)
        self._graphs: Cache[Hashable, Assembled] = Cache(24)
        self._differentiates = model.differentiates(example, asked.train)
        self.level: Level = "autograd" if self._differentiates else "dynamo"
        """Of the exported graph."""
        self.exported = self._assemble(plain, self.level)
        self._drawing = [n.name for n in self.exported.graph.nodes if Trait.RANDOM in n.traits]

    def captured(self) -> DynamoCapture:
        graph = replace(self.exported.graph, tracing=self.tracing)
        described = [(n.name, n.op, n.reads, n.attributes, n.source) for n in graph.nodes]
        text = repr((described, graph.values, self.tracing.breaks))
        around = self.program.model.surroundings
        notices = (
            not self.tape.slots and (_SWITCHED_OFF if around.is_switched_off else _NO_GRAPH),
            around.stance not in ("default", "force_eager") and _STANCE.format(around.stance),
            bool(self.heard.suppressed) and _SUPPRESSED,
            bool(self._drawing) and _RANDOM,
            self._differentiates and not self._plain.train and _GRADIENTS,
        )
        lacks_hooks = self._differentiates and self.program.model.has_lost_hooks
        routines = (visit.routine for visit in self.tape.visits if visit.routine)
        writers = dict.fromkeys(_UNDECLARED.format(op) for it in routines for op in it.undeclared)
        return DynamoCapture(
            graph,
            hashlib.sha256(text.encode()).hexdigest(),
            self.lineage.results,
            bool(self.tape.slots),
            tuple(notice for notice in (*notices, *writers) if notice),
            frozenset(random_values(graph)),
            (*[_HOOKED] * lacks_hooks, *[_SUPPRESSED] * bool(self.heard.suppressed), *writers),
        )

    @contextlib.contextmanager
    def configured(self, asked: Asked) -> Iterator[None]:
        with (
            self.program.model.surrounded(),
            inductor.configured(self.program.options, asked.disabled, asked.budget),
        ):
            yield

    def tape_of(self, asked: Asked, level: Level) -> Tape:
        """That of the ATen graphs serves all later levels, and needs no C++."""
        if level == "dynamo":
            return self.tape
        if self._is_specialized:
            return self._tapes.get(
                (level, asked.disabled, asked.budget), partial(self._record, asked, level)
            )
        first: Level = "autograd" if level == "autograd" else "aten"
        made = [slot.compilation(asked, first) for slot in self.tape.slots]
        if all(made) and (known := self._tapes.peek((first, *made))):
            return known
        tape = self._record(asked, first)
        made = [slot.compilation(asked, first) for slot in self.tape.slots]
        return self._tapes.get((first, *made), lambda: tape)

    def _record(self, asked: Asked, level: Level) -> Tape:
        self.program.call(asked, level, recorder := TapeRecorder(self.program.model))
        return recorder.tape

    def assembled(self, asked: Asked, level: Level) -> Assembled:
        if level == self.level:
            return self.exported
        key = level, asked.disabled, asked.budget
        return self._graphs.get(key, partial(self._assemble, asked, level))

    def _assemble(self, asked: Asked, level: Level) -> Assembled:
        tape = self.tape_of(asked, level)
        with self.configured(asked):
            routines = [
                visit.routine or routine_of(_unit(visit.callee), asked, level)
                for visit in tape.visits
            ]

        def replay(past: Sequence[Finished]) -> Replayer:
            replayer = Replayer(tape, past, self.program.model.device)
            self.program.call(asked, level, replayer)
            return replayer

        function = self.program.model.function
        title = getattr(function, "__name__", type(function).__name__)
        setting = self._setting
        setting = replace(setting, draws_as_eager=True) if DRAWS in asked.disabled else setting
        return Assembler(setting, tape, routines, replay, level == self.level).assemble(title)

    def load(self, asked: Asked, level: Level) -> None:
        """Compiles the C++ that a level needs."""
        if level == "kernels" and (key := (asked.disabled, asked.budget)) != self._loaded:
            units = [_unit(visit.callee) for visit in self.tape_of(asked, level).visits]
            with self.configured(asked):
                for unit in units:
                    unit.build(asked.disabled).load()
            self._loaded = key

    def compiled(self, asked: Asked) -> Compiled:
        levels: tuple[Level, ...] = ("kernels", "post_grad", "aten")
        graphs = {level: self.assembled(asked, level).graph for level in levels}
        with self.configured(asked):
            kernels = self.assembled(asked, "kernels")
            graphs["kernels"] = with_scratch(kernels, self.program.model.device, self._scratch)
        nodes = [(node.op, node.code, node.attributes) for node in graphs["kernels"].nodes]
        return Compiled(
            graphs, self.switches(asked), hashlib.sha256(repr(nodes).encode()).hexdigest()
        )

    def switches(self, asked: Asked) -> dict[str, Switch]:
        """As far as the compiler got."""
        slots = self.tape.slots
        with contextlib.suppress(OptimizerError, RunError):
            slots = self.tape_of(asked, "aten").slots
        has_failed = any((made := slot.compilation(asked, "aten")) and made.error for slot in slots)
        merged: dict[str, SwitchRecord] = {}
        if self._drawing:
            acted = () if DRAWS in asked.disabled else self._drawing
            merged[DRAWS] = SwitchRecord("option", places=[(name,) for name in acted])
        for turn, watch in self._watches(slots, asked):
            for name, changes in watch.seen.items():
                whole = merged.setdefault(name, SwitchRecord(changes.kind))
                whole.removed += changes.removed
                whole.added += changes.added
                whole.variants |= changes.variants
                whole.places += (self.lineage.origins(turn, it) for it in changes.places)
        return {
            name: Switch(changes.kind, _effect(changes), tuple(filter(None, changes.places)))
            for name, changes in merged.items()
            if changes.places or changes.kind != "decomposition" or has_failed
        }

    def _watches(self, slots: Sequence[Slot], asked: Asked) -> Iterator[tuple[int, Watch]]:
        for turn, slot in enumerate(slots):
            if compilation := slot.compilation(asked, "aten"):
                yield turn, compilation.watch
                with self.configured(asked):
                    builds = [unit.build(asked.disabled) for unit in compilation.units]
                yield from ((turn, build.watch) for build in builds)


def _unit(callee: object) -> Unit:
    assert isinstance(callee, Unit)
    return callee


def _effect(changes: SwitchRecord) -> Effect | None:
    if not changes.places:
        return None
    removed, added = changes.removed, changes.added
    notes = {
        "decomposition": f"spells out {counted(len(changes.places), 'call')}",
        "lowering": f"lowers {counted(len(changes.places), 'node')}",
        "fusion": "makes one loop of two",
        "option": "changes the result",
    }
    note = notes.get(changes.kind, "" if removed or added else "changes the order or the wiring")
    if changes.variants:
        note = f"{', '.join(changes.variants)} matched {counted(len(changes.places), 'time')}"
    return Effect(dict(removed), dict(added), note)


def _tracing(
    heard: dynamo.Heard, tape: Tape
) -> tuple[Tracing, dict[int, list[tuple[Break, bool]]]]:
    """A break in a callee ends the graph of each frame around it. Its own place is where
    the callee itself is compiled, or else the last."""
    turns = []
    for _, compilation, count in heard.breaks:
        has_graph = count < len(tape.slots) and tape.slots[count].born == compilation
        turns.append(count + has_graph)
    keys = [
        (found.source and (found.source.file, found.source.line)) for found, _, _ in heard.breaks
    ]
    breaks: dict[Hashable, Break] = {}
    for key, (found, _, _) in zip(keys, heard.breaks, strict=True):
        first = breaks.setdefault(key or found, found)
        breaks[key or found] = replace(first, skips_frame=first.skips_frame or found.skips_frame)
    own = {key: at for at, key in enumerate(keys)}
    own |= {key: at for at, key in enumerate(keys) if at not in heard.inlined}
    places: dict[int, list[tuple[Break, bool]]] = {}
    for at, (key, turn, (found, _, _)) in enumerate(zip(keys, turns, heard.breaks, strict=True)):
        places.setdefault(turn, []).append((breaks[key or found], own[key] == at or not key))
    if not any(is_own for _, is_own in places.get(0, ())):
        places.pop(0, None)
    for turn, slot in enumerate(tape.slots):  # a graph that is called again ends as it did
        if again := places.get(tape.slots.index(slot) + 1):
            places.setdefault(turn + 1, [(again[0][0], False)])
    return Tracing(tuple(breaks.values()), grouped(heard.guards)), places
