"""A provider's partitions, as their panel lists them and as boxes over the exported nodes."""

from dataclasses import replace

from gdebug.backend.capabilities import Unavailable
from gdebug.engine.partitions import partitions_of, seconds_of, stored_profile
from gdebug.engine.snapshot import Snapshot
from gdebug.graph.model import Graph
from gdebug.graph.outline import Paths, outline
from gdebug.graph.partitions import Partitions
from gdebug.ui.protocol.partitions import PartitionsDoc

_MOST_UNBOXED = 3
"""A fallback of so few nodes shows them, since they are what one looks for."""


def partitions_document(now: Snapshot) -> PartitionsDoc | None:
    """None on the CPU, where there is only one."""
    if now.base.device == "cpu":
        return None
    if now.optimize().result.partitions is None and isinstance(now.can.partitions, Unavailable):
        return None
    partitions, profile = partitions_of(now), stored_profile(now)
    seconds = seconds_of(partitions, profile) if profile else {}
    return {
        "headline": partitions.headline,
        "caveat": partitions.caveat,
        "note": partitions.note,
        "parts": [
            {
                "name": part.name,
                "provider": part.provider,
                "nodes": list(part.nodes),
                "steps": list(part.steps),
                "isFallback": part.is_fallback,
                "reason": part.reason,
                "seconds": seconds.get(part.name),
            }
            for part in partitions
        ],
    }


def partition_outline(exported: Graph, partitions: Partitions) -> Paths:
    """A node that a pass removed goes with the first partition that needs its result."""
    places = {name: at for at, part in enumerate(partitions) for name in part.nodes}
    for node in reversed(exported.nodes):
        users = (user.name for name in node.writes for user in exported.consumers.get(name, ()))
        if needing := [places[user] for user in users if user in places]:
            places.setdefault(node.name, min(needing))

    def scope(name: str, own: tuple[str, ...]) -> tuple[str, ...]:
        if name not in places:
            return own
        part = partitions[places[name]]
        is_boxed = not part.is_fallback or len(part.nodes) > _MOST_UNBOXED
        return (part.name, *own) if is_boxed else ()

    nodes = tuple(replace(node, scope=scope(node.name, node.scope)) for node in exported.nodes)
    kinds = {part.name: part.is_fallback for part in partitions}
    return {
        name: tuple(
            replace(box, kind="fallback" if kinds[box.id] else "partition")
            if box.id in kinds
            else box
            for box in path
        )
        for name, path in outline(replace(exported, nodes=nodes)).items()
    }
