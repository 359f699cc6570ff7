"""A run that writes its results into planned storage, to show that the plan holds."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from gdebug.backend.capabilities import Inputs
from gdebug.backend.measurements import PlacedRun
from gdebug.backends.aten.program import AtenProgram, OpCall, bound
from gdebug.backends.aten.running import invoke, run_whole
from gdebug.backends.aten.tensors import to_python
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import storage_id
from gdebug.graph.model import Graph, Node, Trait


def run_in_arena(graph: Graph, inputs: Inputs, offsets: Mapping[str, int], size: int) -> PlacedRun:
    program: AtenProgram = graph.program
    arena = torch.zeros(size, dtype=torch.uint8, device=program.device)
    placed: list[str] = []
    made: dict[str, weakref.ref[torch.Tensor]] = {}

    def place(node: Node, step: OpCall, values: Mapping[str, Any]) -> list[Any]:
        name = next(iter(step.results), "")
        if (
            node.attributes["runs as"] == "out variant"
            and name in offsets
            and Trait.RANDOM not in node.traits
        ):
            form = program.forms[name]
            args, kwargs = bound(step, values)
            try:
                start = offsets[name] // form.dtype.itemsize
                out = arena.new_empty(0, dtype=form.dtype)
                out.set_(arena.untyped_storage(), start, form.shape, form.stride)
                ops.out_variant(step.target)(*args, **kwargs, out=out)
            except RuntimeError:  # this out variant refuses these strides or types
                pass
            else:
                placed.append(name)
                return [out]
        results = invoke(step, values)
        for result, data in zip(step.results, results, strict=True):
            if isinstance(data, torch.Tensor) and not graph.values[result].alias_of:
                made[result] = weakref.ref(data)
        return results

    plain = _on_host(run_whole(graph, inputs.values))
    outputs = run_whole(graph, inputs.values, place)
    kept = {storage_id(data) for data in outputs.values() if isinstance(data, torch.Tensor)}
    held = [
        name
        for name, ref in made.items()
        if (data := ref()) is not None and storage_id(data) not in kept
    ]
    return PlacedRun(plain, _on_host(outputs), tuple(placed), tuple(held))


def _on_host(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_python(data) for name, data in outputs.items()}
