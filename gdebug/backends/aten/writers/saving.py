"""A graph as an ExportedProgram with flat inputs and outputs, as `torch.export.load` reads it."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gdebug.backend.capabilities import Inputs
from gdebug.backends.aten import running
from gdebug.backends.aten.program import OpCall
from gdebug.backends.pytorch.modules import cause_of
from gdebug.backends.pytorch.sharing import cloned
from gdebug.backends.quiet import quiet
from gdebug.backends.strides import strided_copy
from gdebug.errors import ModelError
from gdebug.graph.model import Graph, Node

DEPLOYMENT = """\
import torch

session.save_model("optimized.pt2")
optimized = torch.export.load("optimized.pt2").module()  # its inputs and outputs are flat"""


def save_program(graph: Graph, inputs: Inputs, path: Path) -> None:
    example = tuple(map(strided_copy, inputs.values.values()))
    buffer = io.BytesIO()  # torch's own writer reports a full disk as a RuntimeError
    replay = _Replay(graph)
    try:
        with quiet("torch"):
            torch.export.save(torch.export.export(replay, example), buffer)
            buffer.seek(0)
            torch.export.load(buffer)  # it writes some programs that it cannot read
    except Exception as error:
        raise ModelError(f"PyTorch cannot save this graph. {cause_of(error)}") from error
    path.write_bytes(buffer.getbuffer())


class _Replay(torch.nn.Module):
    """Runs a graph's steps, for `torch.export` to record."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, program = graph, graph.program
        state = cloned({n: t for n, t in program.stored.items() if n in program.mutated})
        self.buffer_names = {n: f"state{at}_{n.replace('.', '_')}" for at, n in enumerate(state)}
        for name, tensor in state.items():
            self.register_buffer(self.buffer_names[name], tensor)

    def forward(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        state = {name: self.get_buffer(own) for name, own in self.buffer_names.items()}
        outputs = running.run_whole(self.graph, given, _run_node, in_place=given | state)
        return tuple(outputs[name] for name in self.graph.outputs)


def _run_node(node: Node, step: OpCall, values: Mapping[str, Any]) -> list[Any]:
    """A replay is under `no_grad` as a whole, and torch cannot load such a region within it."""
    if node.op == "wrap_with_set_grad_enabled":
        step = replace(step, target=step.args[1], args=step.args[2:])
    return running.invoke(step, values)
