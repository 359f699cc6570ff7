"""How a paused run describes itself."""

from collections.abc import Collection

from gdebug.execution.machine import moment_of
from gdebug.execution.playhead import Playhead
from gdebug.tables import Row, Table


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(f'"{name}"' for name in list(names)[:5]) + more


def warnings_of(head: Playhead) -> list[str]:
    now, replaced = moment_of(head.state.frames), list(head.replaced)  # another thread may move
    past = dict.fromkeys(name for moment, name in replaced if moment <= now)
    ahead = dict.fromkeys(name for moment, name in replaced if moment > now)
    notes = (
        past and f"Not the model's own run: you replaced {listed(past)}.",
        ahead and f"Further on, the run takes your {listed(ahead)} again.",
        head.has_drawn_anew and "The runtime was restarted, so random nodes have drawn anew.",
    )
    return [note for note in notes if isinstance(note, str)]


def table_of(head: Playhead, *last_notes: object) -> Table:
    """What the last node read and wrote, and where the run is."""
    state = head.state
    node, outermost = state.node, state.frames[0]
    results = set(node.outputs if node else ())
    rows = [
        Row(
            (
                name,
                "result" if name in results else "input",
                h.dtype,
                str(list(h.shape or ())),
                h.device,
            )
        )
        for name, h in state.touched.items()
        if node
    ]
    where = f'after {node.op} "{node.name}"' if node else "before the first node"
    inside = [
        f"in {n.name}, {key}" + ("" if at is None else f", iteration {at}")
        for n, key, at in state.stack
    ]
    source = node and node.source and f"{node.source}: {node.source.code}"
    return Table(
        f"{'Done' if state.done else 'Paused'} at {outermost.index:,} "
        f"of {len(outermost.graph.nodes):,}, {where}",
        ("value", "role", "dtype", "shape", "device"),
        rows,
        notes=[str(note) for note in (*inside, source, *warnings_of(head), *last_notes) if note],
    )
