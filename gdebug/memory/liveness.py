"""Which storage a run allocates, and for how long."""

from collections.abc import Mapping
from dataclasses import dataclass

from gdebug.gc_pause import gc_paused
from gdebug.graph.model import SCRATCH, Graph, Value
from gdebug.graph.sizes import UNKNOWN, bits_of
from gdebug.memory.buffers import Buffer


@dataclass(frozen=True)
class Liveness:
    """Step i is the running of node i, during which its inputs and results are all live."""

    buffers: tuple[Buffer, ...]
    unknown: tuple[Buffer, ...]
    """Lives whose size is not known. Their `nbytes` means nothing."""
    bases: Mapping[str, str]
    """value → the value that owns its storage"""


@gc_paused()
def liveness(graph: Graph, sizes: Mapping[str, int | None]) -> Liveness:
    bases = graph.bases
    lives: dict[str, list[int]] = {}
    for step, node in enumerate(graph.nodes):
        for name in node.writes:
            if bases[name] == name and not graph.values[name].is_constant:
                lives[name] = [step, step + 1]
        for name in node.reads + node.writes + node.holds:
            if life := lives.get(bases.get(name, name)):
                life[1] = step + 1
    for name in graph.outputs:
        if life := lives.get(bases.get(name, name)):
            life[1] = len(graph.nodes)
    buffers = [
        Buffer(name, start, end, graph.values[name].storage_bytes or sizes[name] or 0)
        for name, (start, end) in lives.items()
    ]
    buffers += [
        Buffer(node.name + SCRATCH, step, step + 1, nbytes or 0)
        for step, node in enumerate(graph.nodes)
        if (nbytes := sizes.get(node.name + SCRATCH, node.scratch_bytes)) != 0
    ]
    return Liveness(
        tuple(buffer for buffer in buffers if sizes.get(buffer.name, 0) is not None),
        tuple(buffer for buffer in buffers if sizes.get(buffer.name, 0) is None),
        bases,
    )


def formula(value: Value) -> str:
    """A value's size as a product, such as `batch × seq × 3072 × 4`."""
    if value.storage_bytes:
        return "lies in a larger storage"
    bits = bits_of(value.dtype)
    if bits is None or value.shape is None or UNKNOWN in value.shape:
        return "depends on the data"
    dims = (f"({dim})" if set(str(dim)) & set("+-") else str(dim) for dim in value.shape)
    return " × ".join([*dims, f"{bits / 8:g}"])
