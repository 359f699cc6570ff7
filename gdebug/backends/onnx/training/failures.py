"""The training build's errors, with the node that they are about and its source line."""

import re

from gdebug.errors import OptimizerError
from gdebug.graph.model import Graph, Node

_UNREGISTERED = re.compile(r"gradient builder has not been registered:? (\w+)", re.IGNORECASE)
_NO_KERNEL = re.compile(r"Could not find an implementation for \w+Grad")


def explained(error: OptimizerError, graph: Graph) -> OptimizerError | None:
    """None if it is about no node of `graph`, which is the forward pass."""
    text = str(error)
    node = _named(text, graph) or _described(text, graph)
    if node is None:
        return None
    if _UNREGISTERED.search(text):
        what = "has no gradient for"
    elif _NO_KERNEL.search(text):
        what = "has no CPU kernel for the gradient of"
    else:
        what = f"failed ({text.strip().rstrip('.')}) at"
    where = f"\n  at {node.source}: {node.source.code}" if node.source else ""
    return OptimizerError(
        f'onnxruntime-training {what} the {node.op} node "{node.name}".{where}\n'
        'target="torch" differentiates whatever PyTorch does.'
    )


def _named(text: str, graph: Graph) -> Node | None:
    names = (word.partition("_Grad/")[0] for word in re.findall(r"[^\s\"'(),]+", text))
    return next((graph.by_name[name] for name in names if name in graph.by_name), None)


def _described(text: str, graph: Graph) -> Node | None:
    unregistered = _UNREGISTERED.search(text)

    def fits(node: Node) -> bool:
        if node.op == "Pad" and "Pad gradient" in text:
            return bool(node.attributes.get("mode", "constant") != "constant")
        if node.op == "Pow" and "Pow's input exponent" in text:
            exponent = graph.values[node.inputs[1]]
            return exponent.literal is None or bool(exponent.shape)
        return unregistered is not None and node.op == unregistered[1]

    return next(filter(fits, graph.walk()), None)
