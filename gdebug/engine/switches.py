"""`session.passes`: the optimizer's passes, each with a switch."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.executor import KERNEL_STATE
from gdebug.backend.optimized import Effect, PassInfo
from gdebug.engine.analyses import ANALYSES
from gdebug.engine.attribution import Attribution
from gdebug.engine.engine import Engine
from gdebug.engine.near_misses import WhyNot, why_not
from gdebug.errors import CrashError, OptimizerError, UsageError, suggestion
from gdebug.execution.profile import profile
from gdebug.faster.choice import FasterChoice
from gdebug.progress import holding
from gdebug.tables import Result, Row, Table

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass or rewrite rule, under its own tool's name. It follows the session's setting."""

    name: str
    stage: str
    description: str
    inside: str | None
    """For a rewrite rule, the pass that applies it."""
    required: bool
    """The runtime runs it even when it is switched off."""
    _list: "PassList" = field(repr=False)

    @property
    def enabled(self) -> bool:
        """Whether it is switched on."""
        return self.name not in self._list.disabled

    @property
    def fired(self) -> bool:
        """Whether it changed the graph. The first use waits for attribution."""
        return self._list._attribution().fired(self.name)

    @property
    def why_not(self) -> WhyNot:
        """The few places where its pattern came nearest to matching, and what stopped it."""
        return why_not(self._list._engine.snapshot(), self.name)

    @property
    def effect(self) -> Effect | None:
        """The ops that it removes and adds, or None if it did not fire."""
        return self._list._attribution().effect(self.name)


class WholeStage(Pass):
    """All the passes of a stage as one."""

    def _members(self) -> list[Pass]:
        return [member for member in self._list if member.stage == self.name]

    @property
    def enabled(self) -> bool:
        """Whether any of them is on."""
        return any(member.enabled for member in self._members())

    @property
    def fired(self) -> bool:
        """Whether any of them changed the graph."""
        return any(member.fired for member in self._members())

    @property
    def effect(self) -> Effect | None:
        """From the graph that the stage was given to the one that it made."""
        if not self.fired:
            return None
        graphs = self._list._engine.snapshot().graphs
        at = list(graphs).index(self.name)
        was, now = (Counter(n.op for n in g.walk()) for g in list(graphs.values())[at - 1 : at + 1])
        return Effect(dict(was - now), dict(now - was), "rewrites without adding or removing ops")


class PassList(Result):
    """Iterate over it, or index it by name. A stage's name stands for all its passes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def _listed(self) -> Sequence[PassInfo]:
        return self._engine.snapshot().passes

    def _attribution(self) -> Attribution:
        return self._engine.snapshot().optimized.attribution

    @property
    def disabled(self) -> frozenset[str]:
        """The names of the passes that are off."""
        return self._engine.snapshot().disabled

    def __iter__(self) -> Iterator[Pass]:
        for info in self._listed():
            yield Pass(info.name, info.stage, info.description, info.inside, info.required, self)

    def __len__(self) -> int:
        return len(self._listed())

    def __contains__(self, name: object) -> bool:
        return any(info.name == getattr(name, "name", name) for info in self._listed())

    def __getitem__(self, name: str | int) -> Pass:
        if isinstance(name, int):
            return list(self)[name]
        if name not in self and any(info.stage == name for info in self._listed()):
            return WholeStage(name, name, f'The stage "{name}".', None, False, self)
        if name not in self:
            raise self._unknown(name)
        return next(found for found in self if found.name == name)

    def _unknown(self, name: object) -> UsageError:
        known = [text for info in self._listed() for text in (info.name, info.stage)]
        near = suggestion(name, known) or " print(session.passes) lists them."
        return UsageError(f'There is no pass or stage "{name}".{near}')

    def _switch(self, names: Sequence[Any], on: bool) -> None:
        chosen: dict[str, bool] = {}
        for given in (
            n for item in names for n in (item if isinstance(item, list | tuple | set) else [item])
        ):
            name = given.name if isinstance(given, Pass) else given
            found = [info for info in self._listed() if name in (info.name, info.stage)]
            if not found:
                raise self._unknown(name)
            if not on and found[0].name == name and found[0].required:
                warnings.warn(f"The runtime runs {name} even when it is off.", stacklevel=3)
            chosen.update(dict.fromkeys((info.name for info in found), on))
        self._engine.switch(chosen)

    def disable(self, *names: str) -> None:
        """Switch passes or stages off. One unknown name changes nothing."""
        self._switch(names, on=False)

    def enable(self, *names: str) -> None:
        """Switch passes or stages on. One unknown name changes nothing."""
        self._switch(names, on=True)

    def register(self, function: Function, name: str | None = None) -> Function:
        """Add an FX pass of your own, for `target="torch"`. It works as a decorator too.

        It is given the `GraphModule`, and edits it or returns a new one. Its weights are your
        module's own, so it must not write to them. The same name again replaces it.
        """
        if not callable(function):
            raise UsageError(f"A pass is a function of a GraphModule, not {function!r}.")
        about = (function.__doc__ or "A pass of your own.").strip().splitlines()[0]
        name = name or getattr(function, "__name__", type(function).__name__)
        self._engine.add_pass(function, name, about)
        return function

    def reset(self) -> None:
        """Go back to the defaults."""
        self._engine.switch(None)

    def to_dict(self) -> dict[str, Any]:
        snapshot, error = self._engine.snapshot(), None
        disabled = snapshot.disabled
        try:
            attribution = snapshot.optimized.attribution
        except (OptimizerError, CrashError) as failure:
            attribution, error = None, str(failure)
        passes = []
        for info in snapshot.passes:
            effect = attribution.effect(info.name) if attribution else None
            passes.append(
                {name: getattr(info, name) for name in ("name", "stage", "description", "inside")}
                | {"enabled": info.name not in disabled, "fired": None if error else bool(effect)}
                | {"nodes": effect and effect.nodes, "effect": effect and str(effect)}
            )
        return {"passes": passes, "error": error}

    def table(self) -> Table:
        found = self.to_dict()
        passes = sorted(found["passes"], key=lambda entry: not entry["fired"])

        def row(entry: dict[str, Any]) -> Row:
            cells = [entry[key] for key in ("name", "stage", "enabled", "fired", "nodes")]
            rules = [row(rule) for rule in passes if rule["inside"] == entry["name"]]
            changes = (
                [Row(("changed", *[None] * 4, entry["effect"][:160]))] if entry["effect"] else []
            )
            return Row((*cells, entry["description"]), changes + rules)

        return Table(
            f"Passes: {sum(bool(entry['fired']) for entry in passes)} of {len(passes)} fired",
            ("pass", "stage", "enabled", "fired", "nodes", "description"),
            [row(entry) for entry in passes if entry["inside"] is None],
            {"nodes": "{:+,}".format},
            [found["error"]] if found["error"] else [],
        )

    def __repr__(self) -> str:
        return str(self.table())


def choose_faster(engine: Engine, **parameters: Any) -> FasterChoice:
    """Search, and switch. The result is stored with the setting that it led to."""
    now = engine.snapshot()
    if isinstance(now.can.run, Unavailable):  # a file may hold the result
        return cast(FasterChoice, engine.analyze("faster", now))
    shares_state = engine.request.is_pytorch or now.backend.info.runs_in_kernel
    with holding(KERNEL_STATE) if shares_state else nullcontext():
        question = engine.question("faster", now, "optimized")
        found: FasterChoice = ANALYSES["faster"].run(question, **parameters)
    switches = {
        info.name: on
        for name, on in found.kept.items()  # a stage comes before its passes
        for info in now.passes
        if name in (info.name, info.stage)
    }
    chosen = replace(now, switches={**now.switches, **switches})
    engine.store("faster", chosen, "optimized", found, {})
    if switches:
        engine.switch(switches)
    return found


def choose_faster_of(engine: Engine, name: str, repeats: int) -> dict[bool, float]:
    """The seconds with one pass or stage off and on. The faster is kept."""
    now, name, seconds = engine.snapshot(), PassList(engine)[name].name, {}
    own = {info.name for info in now.passes if name in (info.name, info.stage)}
    for is_on, disabled in ((False, now.disabled | own), (True, now.disabled - own)):
        other = now.under(disabled)
        seconds[is_on] = profile(other.subject, other.optimize().result.graph, 2, repeats).seconds
    engine.switch(dict.fromkeys(own, seconds[True] < seconds[False]))
    return seconds
