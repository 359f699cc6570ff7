"""`session.passes[name].why_not`."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from gdebug.backend.optimized import NearMiss, PassInfo
from gdebug.engine.snapshot import Snapshot
from gdebug.graph.model import Graph
from gdebug.tables import Result, Row, Table, counted, plain

_MOST_OF_A_STAGE = 5


class WhyNot(Result, list[NearMiss]):
    """A list of near misses, the nearest first. One with no node says why there are none."""

    def __init__(self, title: str, misses: Iterable[NearMiss], exported: Graph) -> None:
        list.__init__(self, misses)
        self._title, self._exported = title, exported

    def table(self) -> Table:
        def row(miss: NearMiss) -> Row:
            source = (node := self._exported.by_name.get(miss.node or "")) and node.source
            alike = f"+{len(miss.others)}" if miss.others else None
            return Row((miss.node, alike, miss.reason, miss.matched, source and str(source)))

        return Table(
            self._title,
            ("node", "alike", "reason", "ops that fit", "source"),
            [row(miss) for miss in self if miss.node],
            notes=[miss.reason for miss in self if not miss.node],
        )

    def to_dict(self) -> dict[str, Any]:
        return {"headline": self._title, "misses": [plain(asdict(miss)) for miss in self]}

    def __repr__(self) -> str:
        return str(self.table())


def without_reason(info: PassInfo, known: Iterable[PassInfo]) -> str:
    """For a pass whose matching was not watched."""
    if not info.is_native:
        return "It gives no reason: no attempts of it to match a pattern were recorded."
    sentence = "It is a native pass, and gives no reason: the runtime tells only whether it fired."
    similar = info.similar and next((p for p in known if p.name == info.similar), None)
    if not similar:
        return sentence
    return f'{sentence} For a reason, enable "{similar.stage}" and ask its {similar.name}.'


def why_not(now: Snapshot, name: str) -> WhyNot:
    """`name` is of a pass or of a stage."""
    members = [info for info in now.passes if name in (info.name, info.stage)]
    on = [info for info in members if info.required or info.name not in now.disabled]
    exported = now.exported.graph
    if not on:
        stage = members[0].stage
        is_stage_on = any(p.stage == stage and p.name not in now.disabled for p in now.passes)
        advice = f'passes.enable("{name if is_stage_on else stage}") has it tried.'
        return WhyNot(f"{name} did not run.", [NearMiss(None, f"It is off. {advice}")], exported)
    optimized = now.optimized
    watched, fired = optimized.result.near_misses, optimized.attribution.fired
    if on[0].name != name and any(info.name in watched for info in on):
        misses = [
            replace(miss, reason=f"{miss.reason} ({info.name})")
            for info in sorted(on, key=lambda info: fired(info.name))
            for miss in watched.get(info.name, ())
            if miss.is_close and " must fire first" not in miss.reason
        ]
        misses = sorted(misses, key=lambda miss: -miss.matched)[:_MOST_OF_A_STAGE]
        title = f"The stage {name} has {counted(len(misses), 'close miss', 'close misses')}."
        return WhyNot(title, misses, exported)
    has_fired = on[0].name == name and fired(name)
    title = f"{name} fired." if has_fired else f"{name} did not fire."
    if name not in watched:
        title = title if on[0].name == name else f"The stage {name} ran."
        silent = [] if has_fired else [NearMiss(None, without_reason(on[0], now.passes))]
        return WhyNot(title, silent, exported)
    if any(miss.node for miss in watched[name]):
        is_close = any(miss.is_close for miss in watched[name])
        title += " It came close here:" if is_close else " The nearest that it came:"
    elif not watched[name] and not has_fired:
        title += " No near miss was found."
    return WhyNot(title, watched[name], exported)
