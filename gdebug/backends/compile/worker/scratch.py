"""What a library's kernel allocates while it runs, found by trying it on zeros."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from gdebug.backends.compile.worker.graphs.assembly import Assembled
from gdebug.backends.pytorch.private import bytes_held
from gdebug.graph.model import Graph, Node, Value

_WITH_SCRATCH = ("conv", "attention", "mkldnn", "_mkl_", "rnn")


def _zeros(value: Value, device: torch.device) -> Any:
    assert value.dtype and value.sizes is not None
    dtype, sizes = getattr(torch, value.dtype), value.sizes
    if value.strides is None:
        return torch.zeros(sizes, dtype=dtype, device=device)
    extent = 1 + sum((size - 1) * step for size, step in zip(sizes, value.strides, strict=True))
    return torch.zeros(extent, dtype=dtype, device=device).as_strided(sizes, value.strides)


def with_scratch(program: Assembled, device: torch.device, known: dict[str, int]) -> Graph:
    """`known` has the calls that were tried before."""
    graph = program.graph

    def key_of(node: Node) -> str:
        values = [graph.values[name] for name in node.reads]
        is_known = all(value.dtype and value.sizes is not None for value in values)
        if node.code or not is_known or not any(word in node.op for word in _WITH_SCRATCH):
            return ""
        call = node.attributes["call"].partition("(")[2]
        for variable in program.steps[node.name].reads:
            call = call.replace(variable, "")
        return repr((node.op, call, [(it.type, it.strides) for it in values]))

    keys = {node.name: key_of(node) for node in graph.nodes}
    new = {key: name for name, key in keys.items() if key and key not in known}

    def try_each() -> None:
        for name in new.values():
            step = program.steps[name]
            variables = {
                variable: program.given[value]
                if value in program.given and not step.copies
                else _zeros(graph.values[value], device)
                for variable, value in step.reads.items()
            }
            tolerant = contextlib.suppress(RuntimeError, AssertionError)  # a real run reports it
            with torch.profiler.record_function(f"node {name}"), torch.no_grad(), tolerant:
                step.run(variables)

    held = bytes_held(try_each, device.type) if new else {}
    known |= {key: held[name][1] - held[name][2] for key, name in new.items()}
    nodes = (replace(node, scratch_bytes=known.get(keys[node.name], 0)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))
