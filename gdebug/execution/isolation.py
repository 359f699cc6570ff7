"""Following one source's NaN and Inf alone, where a node is given those of several."""

from collections.abc import Mapping

import numpy as np

from gdebug.backend.executor import Executor, Handle
from gdebug.errors import RunError
from gdebug.graph.model import Node, Trait


def isolated(
    executor: Executor, node: Node, touched: Mapping[str, Handle], followed: Mapping[str, Handle]
) -> Mapping[str, Handle]:
    """The node's results with `followed` as those inputs, and no NaN or Inf in the others.

    `touched` is what it really read and gave, which is the answer where it cannot run again.
    """
    real = {name: touched[name] for name in node.writes}
    if node.subgraphs or Trait.RANDOM in node.traits:
        return real
    try:
        fed = {
            n: followed[n] if n in followed else _finite(executor, touched[n]) for n in node.reads
        }
        if all(handle is touched[name] for name, handle in fed.items()):
            return real
        return dict(zip(node.writes, executor.run_node(node, fed), strict=True))
    except RunError:
        return real


def _finite(executor: Executor, handle: Handle) -> Handle:
    if not any(executor.nonfinite(handle)):
        return handle
    data = executor.fetch(handle)
    if not isinstance(data, np.ndarray):
        return handle
    return executor.put(np.where(np.isfinite(data), data, np.ones((), data.dtype)))
