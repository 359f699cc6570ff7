"""Part of an ATen graph as a graph of its own, and as a script that needs only PyTorch."""

import operator
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from gdebug.backend.reference import written
from gdebug.backends.aten.capture import Captured, hold
from gdebug.backends.aten.passes.fusion import Chain
from gdebug.backends.aten.program import AtenProgram, OpCall, bound
from gdebug.backends.aten.shapes import FORM, forms_of
from gdebug.backends.aten.tensors import to_tensor
from gdebug.backends.pytorch.private import HigherOrderOperator, schema_of
from gdebug.backends.strides import strided_copy
from gdebug.errors import UsageError
from gdebug.graph.model import Graph, Node

_ENDING = """
tensors = torch.load(Path(__file__).with_name("tensors.pt"))
failed = False
with torch.no_grad():
    sides = [(run, copy.deepcopy(tensors)) for run in (exported, optimized)]
    results = [[*run(own), *(own[name] for name in written)] for run, own in sides]
for want, got, (atol, rtol) in zip(*results, tolerances):
    wide = torch.complex128 if want.is_complex() or got.is_complex() else torch.float64
    if want.shape != got.shape or not torch.allclose(got.to(wide), want.to(wide), rtol, atol, True):
        failed = True
        print(f"expected\\n{want}\\ngot\\n{got}")
print("The optimized model is wrong." if failed else "The optimized model agrees.")
raise SystemExit(int(failed))
"""


def cut(whole: Graph, nodes: Sequence[Node], values: Mapping[str, Any]) -> Captured:
    program: AtenProgram = whole.program
    graph, root, inputs = fx.Graph(), torch.nn.Module(), {}
    made = {name for node in nodes for name in node.writes}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    wired: dict[str, Any] = {}
    for name in (name for name in read if name not in made):
        data = (
            program.stored[name]
            if name in program.stored
            else to_tensor(values[name], program.device)
        )
        label = "v_" + re.sub(r"\W", "_", name)
        if name in whole.constants:
            wired[name] = hold(graph, root, label, data, name)
        else:
            wired[name] = graph.placeholder(label)
            wired[name].meta[FORM], inputs[wired[name].name] = forms_of(data, []), data

    def body(item: Any) -> Any:
        if not isinstance(item, torch.nn.Module):
            return item
        root.add_module(name := f"body_{len(graph.nodes)}", item)
        return graph.get_attr(name)

    for node in nodes:
        step = program.steps[node.name]
        args, kwargs = bound(step, wired)
        call = graph.call_function(step.target, tuple(map(body, args)), kwargs, name=node.name)
        call.meta.update(step.meta)
        for at, name in enumerate(step.results):
            wired[name] = (
                graph.call_function(operator.getitem, (call, at)) if step.is_tuple else call
            )
        wired.update({after: wired[before] for before, after in step.renewed})
    ends = (
        n
        for node in nodes
        for n in node.writes
        if n in whole.outputs or (n not in read and n in whole.consumers)
    )
    graph.output(tuple(wired[name] for name in ends))
    return Captured(fx.GraphModule(root, graph), inputs)


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _call(step: OpCall, names: Mapping[str, Any]) -> str:
    if isinstance(step.target, Chain):
        inner: dict[str, Any] = {str(at): name for at, name in enumerate(bound(step, names)[0])}
        for part in step.target.steps:
            inner[""] = _Code(_call(part, inner))
        return str(inner[""])
    if schema_of(step.target):
        function = f"torch.ops.{step.target}"
    elif isinstance(step.target, HigherOrderOperator):
        function = f"torch.ops.higher_order.{step.target.__name__}"
    elif getattr(step.target, "__module__", "") in ("torch", "_operator"):
        function = f"{step.target.__module__.lstrip('_')}.{step.target.__name__}"
    else:
        raise UsageError(f"A script cannot hold {step.target}, which is no operator of PyTorch.")
    args, kwargs = bound(step, names)
    return (
        f"{function}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
    )


def _function(head: str, graph: Graph, *first: str) -> str:
    names = {name: _Code(f"v[{name!r}]") for name in graph.values}
    lines = list(first)
    for node in graph.nodes:
        step, titles = graph.program.steps[node.name], {}
        for at, body in enumerate(node.subgraphs.values()):
            titles[id(body.program.module)] = title = _Code(f"body_{at}")
            given = f"v.update(zip({body.inputs}, inputs))"
            lines.append(_function(f"{title}(*inputs)", body, given))
        step = replace(step, args=tuple(titles.get(id(item), item) for item in step.args))
        results = ", ".join(names[name] for name in step.results) + ", *_" * step.is_tuple
        lines.append(f"{results or '_'} = {_call(step, names)}")
        lines += [f"{names[after]} = {names[before]}" for before, after in step.renewed]
    lines.append(f"return [{', '.join(names[name] for name in graph.outputs)}]")
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ")


def write_script(
    folder: Path, exported: Graph, optimized: Graph, tolerances: Mapping[str, tuple[float, float]]
) -> None:
    bodies = (b for g in (exported, optimized) for n in g.walk() for b in n.subgraphs.values())
    tensors = {n: t for g in (*bodies, exported, optimized) for n, t in g.program.stored.items()}
    tensors |= exported.program.inputs
    mutated = sorted(tensors.keys() & (exported.program.mutated | optimized.program.mutated))
    compared = (*exported.outputs, *map(written, mutated))
    parts = [
        '"""Runs a graph before and after the passes. Exits with 1 if the results differ."""\n\n'
        "import copy\nimport operator\nfrom math import inf, nan\nfrom pathlib import Path\n\n"
        "import torch\nfrom torch import device",
        _function("exported(v)", exported),
        _function("optimized(v)", optimized),
        f"written = {mutated}\n"
        f"tolerances = {[tolerances.get(name, (0, 0)) for name in compared]}{_ENDING}",
    ]
    torch.save({name: strided_copy(data) for name, data in tensors.items()}, folder / "tensors.pt")
    (folder / "repro.py").write_text("\n\n\n".join(parts), encoding="utf-8")
