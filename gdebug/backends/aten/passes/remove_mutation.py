from typing import Any

from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, replace
from gdebug.backends.aten.shapes import form_of, storage_groups
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import schema_of


def _needed_defaults(node: fx.Node, variant: Any) -> dict[str, Any]:
    """`bernoulli_` may leave out p=0.5, and `bernoulli` may not."""
    pairs = zip(schema_of(node.target).arguments, schema_of(variant).arguments, strict=True)
    return {
        own.name: own.default_value
        for own, other in list(pairs)[len(node.args) :]
        if own.has_default_value() and not other.has_default_value()
    }


def remove_mutation(module: fx.GraphModule, context: Context) -> bool:
    """Turns an in-place op into its plain form where no alias could see the difference."""
    owners, changed = storage_groups(module.graph), False
    position = {node: at for at, node in enumerate(owners)}
    members: dict[fx.Node, list[fx.Node]] = {}
    for node, owner in owners.items():
        members.setdefault(owner, []).append(node)
    for node in calls(module):
        variant = ops.functional_variant(node.target)
        if variant is None or owners[node].op != "call_function":  # the caller sees its own tensors
            continue
        earlier = (alias for alias in members[owners[node]] if position[alias] < position[node])
        if any(position[user] > position[node] for alias in earlier for user in alias.users):
            continue
        given = _needed_defaults(node, variant) | dict(node.kwargs)
        plain = context.insert(module, node, variant, *node.args, **given)
        was, now = form_of(node), form_of(plain)
        if was is None or now is None or not was.is_laid_out_as(now):  # types would be promoted
            module.graph.erase_node(plain)
            continue
        plain.meta = node.meta | {"gdebug_seen": None} | plain.meta
        position[plain] = position[node]
        members[owners[node]] = [
            plain if alias is node else alias for alias in members[owners[node]]
        ]
        replace(node, plain)
        changed = True
    return changed
