"""Finding a kernel's scratch space by running it once on zeros, under the allocator's eye."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gdebug.backends.aten import gpu_trials
from gdebug.backends.aten.program import AtenProgram, bound
from gdebug.backends.aten.shapes import Form
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import bytes_held, is_profiling
from gdebug.backends.pytorch.randomness import own_randomness
from gdebug.backends.strides import span
from gdebug.graph.model import Graph, Node
from gdebug.progress import check_cancelled, report

MOST_TRIED_BYTES = 384 << 20


class TriedScratch:
    """For inference. One op such as `einsum` or `lstm` runs many kernels, and cuDNN takes a
    workspace, which no rule foretells. Equal calls are tried once."""

    def __init__(self) -> None:
        self._found: dict[Hashable, int | None] = {}

    def of(self, graph: Graph) -> dict[str, int | None]:
        """None where it depends on the data."""
        program: AtenProgram = graph.program
        keys = {node: _key(program, node) for node in graph.nodes if _can_try(graph, node)}
        untried = {key: node for node, key in keys.items() if key not in self._found}
        if untried and not is_profiling():
            report("Trying each kind of kernel once")
            found = try_kernels(graph, list(untried.values()))
            self._found |= {key: found.get(node.name) for key, node in untried.items()}
        known = {node.name: self._found[key] for node, key in keys.items() if key in self._found}
        return known | {node.name: None for node in graph.nodes if _selects(graph, node)}


def _selects(graph: Graph, node: Node) -> bool:
    """It lists the places that a mask or its data picks."""
    if node.op.removesuffix("_") in ("index", "index_put", "masked_select"):
        return any(graph.values[name].dtype == "bool" for name in node.inputs)
    return "unique" in node.op


def _key(program: AtenProgram, node: Node) -> Hashable:
    forms = (program.forms[name].unshared() for name in node.inputs)
    return program.steps[node.name].target, node.signature, torch.get_num_threads(), *forms


def _can_try(graph: Graph, node: Node) -> bool:
    """A custom op may do anything, and a kernel may trust its integers to be lengths or offsets."""
    program: AtenProgram = graph.program
    forms = [program.forms.get(name) for name in (*node.inputs, *node.writes)]
    dense = [form for form in forms if form and len(form.stride) == len(form.shape)]
    takes_integers = any(f.dtype in (torch.int32, torch.int64) for f in dense[: len(node.inputs)])
    return (
        node.domain in ("aten", "gdebug")
        and node.attributes["runs as"] != "view"
        and bool(node.inputs and node.writes)
        and len(dense) == len(forms)
        and (not takes_integers or ops.is_pointwise(program.steps[node.name].target))
        and is_safe_to_try(graph, node, dense)
    )


def is_safe_to_try(graph: Graph, node: Node, forms: Sequence[Form]) -> bool:
    """On the devices of `forms`, which are those of its inputs and results."""
    size = sum(form.nbytes for form in forms)
    if (gpu := _gpu_of(forms)) is None:
        return size <= MOST_TRIED_BYTES
    return gpu_trials.forerunners(graph, node) is not None and size < gpu_trials.room_on(gpu)


def _gpu_of(forms: Iterable[Form]) -> torch.device | None:
    return next((form.device for form in forms if form.device.type != "cpu"), None)


def blank(
    program: AtenProgram, names: Sequence[str], device: str | None = None
) -> Mapping[str, torch.Tensor]:
    def zeros(form: Form) -> torch.Tensor:
        if len(form.stride) < len(form.shape):  # it is sparse
            return torch.zeros(form.shape, dtype=form.dtype, device=device or form.device)
        length = max(span(form.shape, form.stride), 0)
        storage = torch.zeros(length, dtype=form.dtype, device=device or form.device)
        return storage.as_strided(form.shape, form.stride)

    return {name: zeros(program.forms[name]) for name in names if name in program.forms}


def try_kernels(graph: Graph, nodes: Sequence[Node]) -> dict[str, int]:
    """node → what its kernel holds at most, beyond its results"""
    program: AtenProgram = graph.program
    failed = set()

    def call(node: Node, values: Mapping[str, Any]) -> Any:
        step = program.steps[node.name]
        args, kwargs = bound(step, values)
        result = step.target(*args, **kwargs)
        return result if step.is_tuple else [result]

    def attempt(node: Node) -> None:
        values, results = dict(blank(program, node.inputs)), []
        if _gpu_of(program.forms[n] for n in (*node.inputs, *node.writes) if n in program.forms):
            for name, (maker, made) in (gpu_trials.forerunners(graph, node) or {}).items():
                at = program.steps[maker.name].results.index(made)
                values[name] = call(maker, blank(program, maker.inputs))[at]
            call(node, values)  # the first call makes cuBLAS's workspace, and may try every plan
        with torch.profiler.record_function(f"node {node.name}"):
            results.append(call(node, values))

    def work() -> None:
        for node in nodes:
            check_cancelled()
            try:
                attempt(node)
            except (RuntimeError, IndexError, ValueError):  # zeros are no valid input for it
                failed.add(node.name)

    plain = torch.autocast(program.device.type, enabled=False)
    with torch.no_grad(), plain, own_randomness(program.device):
        held = bytes_held(work, program.device.type)
    return {name: most - after for name, (_, most, after) in held.items() if name not in failed}
