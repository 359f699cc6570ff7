"""A chain of ops as one node that works in one buffer. Each op still runs its own kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, replace
from gdebug.backends.aten.program import OpCall, Ref, bound
from gdebug.backends.aten.shapes import form_of, mutated_groups, storage_groups
from gdebug.backends.pytorch import ops


@dataclass(frozen=True)
class Chain:
    """Its inputs are "0", "1", …; "" is the result so far."""

    steps: tuple[OpCall, ...]
    __name__: str
    namespace = "gdebug"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        return repr([(step.target, step.args, step.kwargs) for step in self.steps])

    def __call__(self, *inputs: Any) -> Any:
        values = {str(at): data for at, data in enumerate(inputs)}
        for step in self.steps:
            args, kwargs = bound(step, values)
            values[""] = step.target(*args, **kwargs)
        return values[""]


def fuse_chains(
    module: fx.GraphModule,
    context: Context,
    begins: Callable[[fx.Node], bool],
    follows: Callable[[fx.Node], bool],
) -> bool:
    owners, changed = storage_groups(module.graph), False
    mutated = mutated_groups(owners)
    fused: set[fx.Node] = set()

    def is_steady(node: fx.Node) -> bool:
        """The chain runs where its last op did, so nothing that it reads may be written to."""
        is_clear = all(owners.get(given) not in mutated for given in node.all_input_nodes)
        return is_clear and not ops.is_random(node.target, node.args, node.kwargs)

    for first in calls(module):
        form = form_of(first)
        if (
            first in fused
            or form is None
            or form.shares is not None
            or not begins(first)
            or not is_steady(first)
        ):
            continue
        chain = [first]
        while len(chain[-1].users) == 1:
            (user,) = chain[-1].users
            result = form_of(user)
            fits = result is not None and result.is_laid_out_as(form) and user.args[0] is chain[-1]
            if not (
                fits and follows(user) and ops.in_place_variant(user.target) and is_steady(user)
            ):
                break
            chain.append(user)
        if len(chain) > 1:
            _fuse(module, context, chain)
            fused.update(chain)
            changed = True
    return changed


def _fuse(module: fx.GraphModule, context: Context, chain: Sequence[fx.Node]) -> None:
    inputs = list(
        dict.fromkeys(n for node in chain for n in node.all_input_nodes if n not in chain)
    )
    steps = []

    def refer(given: fx.Node) -> Any:
        return Ref("" if given in chain else str(inputs.index(given)))

    for node in chain:
        target = node.target if node is chain[0] else ops.in_place_variant(node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), refer)
        steps.append(OpCall(target, args, kwargs))
    name = "_".join(ops.name_of(node.target) for node in chain)
    replace(chain[-1], context.insert(module, chain[-1], Chain(tuple(steps), name), *inputs))
    for node in reversed(chain[:-1]):
        module.graph.erase_node(node)
