"""What was recorded of a rank's step, as a `Graph` with costs."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.program import AtenProgram, OpCall, Ref
from gdebug.backends.aten.shapes import Form
from gdebug.backends.aten.training.costs import Costs
from gdebug.backends.aten.training.forecast.rank_recorder import RankOp, RankRecorder
from gdebug.backends.aten.training.forecast.ranks import RankJob
from gdebug.backends.aten.training.joint import without_gradient
from gdebug.backends.aten.training.keys import key_of
from gdebug.backends.aten.training.sums import SUM, summed_in_place
from gdebug.backends.frames import relative_scope, source_from
from gdebug.backends.pytorch import ops, private
from gdebug.graph.model import Graph, Node, Training, Trait

_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast")


def rank_graph(recorder: RankRecorder, job: RankJob, facts: Training, costs: Costs) -> Graph:
    """`facts` has what the recorder does not know."""
    prices, values = _prices(recorder.ops, costs), recorder.values
    nodes = tuple(_node(op, *prices.get(op.name, (0, 0))) for op in recorder.ops)
    if not job.setup.for_card:  # gloo reduces a copy of the whole input
        nodes = tuple(
            replace(n, scratch_bytes=n.attributes["bytes"]) if n.op == "reduce_scatter" else n
            for n in nodes
        )
    forward = [op for op in recorder.ops if op.phase == "forward"]
    keys = {
        n: key for op in forward for n, at in op.results.items() if (key := key_of(op.meta, at))
    }
    pinned = recorder.pinned | recorder.written | recorder.gathered
    for op in forward:
        is_steady = recorder.written.isdisjoint(values[n].alias_of or n for n in op.inputs)
        pinned.update(name for name in op.outputs if name not in keys or not is_steady)
    training = replace(
        facts,
        loss=recorder.loss,
        gradients=recorder.gradients,
        without_gradient=without_gradient(job.module, recorder.gradients),
        pinned=frozenset(pinned & values.keys()),
        keys=keys,
        gathered=frozenset(recorder.gathered),
    )
    inputs = tuple(name for name, value in values.items() if value.kind == "input")
    outputs = (recorder.loss, *recorder.gradients.values())
    used = {*inputs, *(name for node in nodes for name in node.reads + node.writes)}
    values = {name: replace(value, origin=name) for name, value in values.items() if name in used}
    graph = Graph(nodes, values, inputs, outputs, job.title, training=training)
    return summed_in_place(graph, {op.name for op in recorder.ops if op.meta.get(SUM)})


def _forms(tree: Any) -> list[Form]:
    return [leaf for leaf in private.pytree.tree_leaves(tree) if isinstance(leaf, Form)]


def _node(op: RankOp, flops: int, scratch: int) -> Node:
    kind, domain, attributes = op.op, op.call[0].namespace if op.call else "", dict[str, Any]()
    if op.call and "c10d" in domain:
        words = kind.replace("_", "")
        kind = next((name for name in _COLLECTIVES if name.replace("_", "") in words), kind)
        domain = "c10d"
        attributes["bytes"] = max((form.nbytes for form in _forms(op.call[1:])), default=0)
    is_random = op.call is not None and ops.is_random(*op.call[:3])
    return Node(
        op.name,
        kind,
        tuple(op.inputs),
        tuple(op.outputs),
        domain,
        attributes,
        relative_scope(op.place.get("nn_module_stack", ())),
        source_from(op.place.get("stack_trace", "")),
        origins=(op.name,),
        traits=ops.traits_of(kind) | (Trait.RANDOM if is_random else Trait.NONE),
        signature=(kind, repr(attributes)),
        scratch_bytes=scratch,
        phase=op.phase,
        forward=op.place.get("forward"),
        flops=flops,
        holds=tuple(dict.fromkeys(op.holds)),
    )


def _prices(recorded: list[RankOp], costs: Costs) -> dict[str, tuple[int, int]]:
    """`Costs` reads a program. In this one each tensor is named after its layout."""
    root = private.uncompiled(torch.nn.Module(), fx.Graph())
    program, nodes = AtenProgram(root, {}, torch.device("cpu")), []

    def named(form: Form) -> str:
        program.forms[name := repr(form)] = form
        return name

    for op in recorded:
        if op.call and op.call[0].namespace == "aten":
            func, args, kwargs, result = op.call
            results = result if isinstance(result, list | tuple) else [result]
            given = tuple(map(named, _forms((args, kwargs))))
            made = tuple(named(form) if isinstance(form, Form) else "" for form in results)
            wired = private.pytree.tree_map_only(Form, lambda f: Ref(repr(f)), (args, kwargs))
            program.steps[op.name] = OpCall(
                func, wired[0], wired[1], made, not isinstance(result, Form)
            )
            facts, signature = {"runs as": "allocates"}, (str(func), repr(wired))
            nodes.append(Node(op.name, op.op, given, made, "aten", facts, signature=signature))
    return costs.of(Graph(tuple(nodes), {}, (), (), program=program), try_kernels=True)
