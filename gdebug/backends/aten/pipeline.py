"""Running the passes in order, and reading from the graph what each one did."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from gdebug.backend.optimized import Effect, PassInfo
from gdebug.backends.aten.passes.channels_last import use_channels_last
from gdebug.backends.aten.passes.common_subexpressions import merge_common_subexpressions
from gdebug.backends.aten.passes.constant_propagation import propagate_constants
from gdebug.backends.aten.passes.context import REPLACES, Context
from gdebug.backends.aten.passes.dead_code import remove_dead_code
from gdebug.backends.aten.passes.fold_batch_norm import fold_batch_norm
from gdebug.backends.aten.passes.freezing import freeze
from gdebug.backends.aten.passes.fuse_linear_activation import fuse_linear_activation
from gdebug.backends.aten.passes.fuse_pointwise import fuse_pointwise
from gdebug.backends.aten.passes.inline import inline
from gdebug.backends.aten.passes.mixed_precision import O2, lower_all, mix_by_lists
from gdebug.backends.aten.passes.reinplace import reinplace
from gdebug.backends.aten.passes.remove_mutation import remove_mutation
from gdebug.backends.aten.passes.remove_no_ops import remove_no_ops
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import uncompiled
from gdebug.errors import GdebugError, OptimizerError
from gdebug.progress import check_cancelled

STAGE = "torch"
Rewrite = Callable[[fx.GraphModule, Context], bool]
Listed = tuple[PassInfo, Rewrite]


def _listed(name: str, rewrite: Rewrite, default: bool = True) -> Listed:
    return PassInfo(name, STAGE, rewrite.__doc__ or "", default), rewrite


CLEANING = (
    _listed("Inline", inline),
    _listed("RemoveNoOps", remove_no_ops),
    _listed("RemoveMutation", remove_mutation),
    _listed("ConstantPropagation", propagate_constants),
    _listed("Freeze", freeze),
    _listed("CommonSubexpressions", merge_common_subexpressions),
)
"""A user's passes come after these, where the graph is plain ATen."""
LOWERING = (
    _listed("DeadCode", remove_dead_code),
    _listed("FoldBatchNorm", fold_batch_norm),
    _listed("ChannelsLast", use_channels_last, default=False),
    _listed("MixedPrecisionO1", mix_by_lists),
    _listed(O2, lower_all, default=False),
    _listed("FuseLinearActivation", fuse_linear_activation),
    _listed("FusePointwise", fuse_pointwise),
    _listed("Reinplace", reinplace),
)


def users_pass(function: Callable[..., Any], name: str, description: str) -> Listed:
    def rewrite(module: fx.GraphModule, _context: Context) -> bool:
        before = _wiring(module)
        result = function(module)
        result = getattr(result, "graph_module", result)  # FX's own PassResult
        if isinstance(result, fx.GraphModule) and result is not module:
            for key, item in (*result.named_children(), *result.named_buffers(recurse=False)):
                setattr(module, key, item)
            module.graph = result.graph
        module.graph.lint()
        for node in module.graph.nodes:
            if node.op in ("call_method", "call_module"):
                raise TypeError(f'"{node.name}" is a {node.op}; only call_function nodes can run')
        return _wiring(module) != before

    return PassInfo(name, STAGE, description), rewrite


def _wiring(module: fx.GraphModule) -> dict[str, tuple[Any, str]]:
    return {node.name: (node.target, repr((node.args, node.kwargs))) for node in module.graph.nodes}


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return uncompiled(module, graph)


@dataclass
class Record:
    """By FX node name."""

    origins: dict[str, tuple[str, ...]]
    counterparts: dict[str, str] = field(default_factory=dict)
    makers: dict[str, str] = field(default_factory=dict)
    removers: dict[str, str] = field(default_factory=dict)
    effects: dict[str, Effect] = field(default_factory=dict)


_Snapshot = dict[str, tuple[str, Any, list[str], str]]


def _snapshot(module: fx.GraphModule, exact: bool) -> _Snapshot:
    def leaves(node: fx.Node) -> list[str]:
        found: list[str] = []
        fx.map_arg((node.args, node.kwargs), lambda given: found.append(given.name))
        return found

    def settings(node: fx.Node) -> str:
        return repr(fx.map_arg((node.args, node.kwargs), lambda _: None)) if exact else ""

    return {
        node.name: (node.op, node.target, leaves(node), settings(node))
        for node in module.graph.nodes
    }


def run_passes(
    module: fx.GraphModule, passes: Sequence[Listed], context: Context, users: Collection[str]
) -> Record:
    exact = bool(users)  # only a user's pass edits the settings of a node that it keeps
    before = _snapshot(module, exact)
    record = Record({name: (name,) for name in before})
    for info, rewrite in passes:
        check_cancelled()
        try:
            with torch.autocast(torch.device(context.config.device).type, enabled=False):
                if not rewrite(module, context):
                    continue
                context.shapes.refresh(module)
        except GdebugError:
            raise
        except Exception as error:
            raise OptimizerError(f"{info.name} failed: {type(error).__name__}: {error}") from error
        after = _snapshot(module, exact)
        stated = {n.name: n.meta[REPLACES] for n in module.graph.nodes if REPLACES in n.meta}
        _note(record, info.name, before, after, stated)
        before = after
    return record


def _note(
    record: Record, name: str, before: _Snapshot, after: _Snapshot, stated: dict[str, str]
) -> None:
    """A new node stands for an old one if it took its place in a user's arguments.

    It then came from the removed nodes behind that one. Any other new node serves its first user.
    """
    new = [node for node in after if node not in before]
    users = {given: user for user in reversed(after) for given in after[user][2]}
    replaced = {
        now: old
        for user in after.keys() & before.keys()
        for old, now in zip(before[user][2], after[user][2], strict=False)
        if now not in before and old not in users
    }
    replaced |= {node: old for node, old in stated.items() if node not in before and old in before}
    ends, order = set(replaced.values()), {node: at for at, node in enumerate(before)}
    for node in reversed(new):
        region = [replaced[node]] if node in replaced else []
        for old in region:
            region += [
                n for n in before[old][2] if n not in users and n not in ends and n not in region
            ]
        if region:
            record.counterparts[node] = record.counterparts.get(region[0], region[0])
        serves = users.get(node, "output")
        sources = sorted(region, key=order.__getitem__) or (
            after[node][2] if serves == "output" else [serves]
        )
        record.origins[node] = tuple(
            dict.fromkeys(o for n in sources for o in record.origins.get(n, ()))
        )
    edited = [
        n
        for n in after
        if n in before and (before[n][1], before[n][3]) != (after[n][1], after[n][3])
    ]
    record.makers.update(dict.fromkeys(new + edited, name))
    record.removers.update({node: name for node in before if node not in after})
    was_ops, now_ops = (
        Counter(
            ops.name_of(target) for kind, target, *_ in side.values() if kind == "call_function"
        )
        for side in (before, after)
    )
    record.effects[name] = Effect(
        dict(was_ops - now_ops), dict(now_ops - was_ops), "changes arguments only"
    )
