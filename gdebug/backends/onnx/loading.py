"""Reading an ONNX file, and putting a model into the shape that the rest relies on."""

import heapq
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto

from gdebug.backends.onnx import protos
from gdebug.errors import ModelError, suggestion

_NOT_ONNX = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"<!doctype": "is a web page, not a model. Download the raw file",
    b"<html": "is a web page, not a model. Download the raw file",
    b"pk\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Load it and pass the module",
    b"\x80": "is a pickle, such as a PyTorch checkpoint. Load it and pass the module",
    b"gguf": "is a GGUF file, not ONNX",
}


def read_model(path: Path) -> ModelProto:
    """The model in a file, without the tensors that it keeps in other files."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        near = suggestion(path.name, (other.name for other in path.parent.glob("*.onnx")))
        raise ModelError(f"There is no file {path}.{near}") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    if not start:
        raise ModelError(f"{path} is empty.")
    for mark, what in _NOT_ONNX.items():
        if start.lstrip().lower().startswith(mark):
            raise ModelError(f"{path} {what}.")
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    try:
        return onnx.load(path, format=form or "protobuf", load_external_data=False)
    except Exception as error:
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short ({str(error)[:200]})."
        ) from None


def normalize(model: ModelProto) -> None:
    """Give every node a name of its own, and put the nodes in an order that can run."""
    if not model.graph.output:
        raise ModelError("The model has no graph, or its graph has no outputs.")
    name_nodes(model)
    _sort(model.graph, set())


def name_nodes(model: ModelProto) -> set[str]:
    """Name the unnamed and rename repeats. Returns the names that were made up."""
    nodes = [node for graph in protos.graphs(model.graph) for node in graph.node]
    taken, seen, made = {node.name for node in nodes}, set(), set()
    counts: dict[str, int] = {}
    for node in nodes:
        if not node.name or node.name in seen:
            # After its result, which lasts from one setting to the next as a position would not.
            result = next(iter(node.output), "").strip("/").replace("/", ".")  # a slash is a scope
            stem = name = node.name or f"{node.op_type}_{result}"
            while name in taken:
                counts[stem] = counts.get(stem, 1) + 1
                name = f"{stem}_{counts[stem]}"
            node.name = name
            taken.add(name)
            made.add(name)
        seen.add(node.name)
    return made


def _sort(graph: GraphProto, outer: set[str]) -> None:
    given = outer | {value.name for value in graph.input} | protos.stored_names(graph) | {""}
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs: list[set[int]] = []
    for node in graph.node:
        for _, body in protos.bodies(node):
            _sort(body, given | makers.keys())
        reads = [*node.input, *protos.captures(node)]
        for name in reads:
            if name not in makers and name not in given:
                raise ModelError(
                    f'The node "{node.name}" reads "{name}", which nothing in the model provides.'
                    + suggestion(name, [*makers, *given - {""}])
                )
        needs.append({makers[name] for name in reads if name in makers})
    for value in graph.output:
        if value.name not in makers and value.name not in given:
            raise ModelError(f'No node makes the output "{value.name}".')
    if any(max(need) >= at for at, need in enumerate(needs) if need):
        nodes = [graph.node[at] for at in _stable_order(graph, needs)]
        ordered = GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(ordered.node)


def _stable_order(graph: GraphProto, needs: list[set[int]]) -> list[int]:
    users: list[list[int]] = [[] for _ in needs]
    for at, need in enumerate(needs):
        for maker in need:
            users[maker].append(at)
    ready, order = [at for at, need in enumerate(needs) if not need], []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            needs[user].discard(order[-1])
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) < len(needs):
        path: dict[int, None] = {}
        at = next(at for at, need in enumerate(needs) if need)
        while at not in path:
            path[at] = None
            at = min(needs[at])
        cycle = [graph.node[i].name for i in reversed(list(path)[list(path).index(at) :])]
        raise ModelError(f"The graph has a cycle: {' → '.join([*cycle[:8], cycle[0]])}.")
    return order
