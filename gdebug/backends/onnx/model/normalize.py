"""Putting a model into the shape that the rest relies on."""

import heapq
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import GraphProto, ModelProto

from gdebug.backends.onnx.model import protos, reader
from gdebug.backends.onnx.model.bounds import check_bounds
from gdebug.backends.onnx.model.validation import check_nodes, mend_text
from gdebug.errors import GdebugError, ModelError, suggestion
from gdebug.gc_pause import gc_paused
from gdebug.limits import Limits

_DEFAULT_DOMAIN = "ai.onnx"  # another name of ""


def check_file(path: Path, limits: Limits) -> None:
    """Raise what opening it would, as far as that is known without its weights or a runtime."""
    with reader.opened(path) as file, blaming_the_model(path.name):
        if not reader.is_ort_format(file):
            model = reader.read(path, file, limits)[0]
            check_bounds(model, limits)
            normalize(model)


@contextmanager
def blaming_the_model(title: str) -> Iterator[None]:
    """A damaged message can hold anything in any field, so no list of checks is complete."""
    try:
        yield
    except (GdebugError, OSError, MemoryError):
        raise
    except RecursionError:
        raise ModelError(f"{title} nests its graphs too deeply for Python's stack.") from None
    except Exception as error:
        raise ModelError(
            f"{title} is damaged, or is not valid ONNX: {type(error).__name__}: {str(error)[:200]}"
        ) from error


@gc_paused()
def normalize(model: ModelProto) -> set[str]:
    """Give every node a name of its own, and put the nodes in an order that can run. Returns the
    names that were made up."""
    if not model.graph.output:
        raise ModelError("The model has no graph, or its graph has no outputs.")
    mend_text(model)
    _use_one_default_domain(model)
    made_up = name_nodes(model)
    check_nodes(model)
    _sort(model.graph, ChainMap({"": None}))
    return made_up


def _use_one_default_domain(model: ModelProto) -> None:
    """Of two imports of it, ONNX Runtime takes the last."""
    for owner in (model, *model.functions):
        imports = [opset for opset in owner.opset_import if opset.domain in ("", _DEFAULT_DOMAIN)]
        if len(imports) > 1 or any(opset.domain for opset in imports):
            imports[-1].domain = ""
            others = [opset for opset in owner.opset_import if opset not in imports]
            kept = ModelProto(opset_import=[imports[-1], *others])
            del owner.opset_import[:]
            owner.opset_import.extend(kept.opset_import)
    for part in (*protos.nodes(model), *model.functions):
        if part.domain == _DEFAULT_DOMAIN:
            part.domain = ""


def drop_repeated_constants(model: ModelProto) -> None:
    """ONNX Runtime saves a Constant in a nested body as a weight too, and then refuses that.
    Some builds save a body's weight twice."""
    for body in list(protos.graphs(model.graph))[1:]:
        stored = protos.stored_names(body)
        places = {tensor.name: at for at, tensor in enumerate(body.initializer)}
        for at in reversed(range(len(body.initializer))):
            if places[body.initializer[at].name] != at:
                del body.initializer[at]
        for at, node in reversed(list(enumerate(body.node))):
            if node.op_type == "Constant" and stored.issuperset(node.output):
                del body.node[at]


@gc_paused()
def name_nodes(model: ModelProto) -> set[str]:
    """Name the unnamed and rename repeats. Returns the names that were made up."""
    nodes = [node for graph in protos.graphs(model.graph) for node in graph.node]
    taken, seen, made = {node.name for node in nodes}, set(), set[str]()
    if len(taken) == len(nodes) and "" not in taken:
        return made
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


def _sort(graph: GraphProto, outer: ChainMap[str, None]) -> None:
    ends = (*(value.name for value in graph.input), *protos.stored_names(graph))
    given = outer.new_child(dict.fromkeys(ends))
    if _is_flat_and_sorted(graph, given):
        return
    makers: dict[str, int] = {}
    for at, node in enumerate(graph.node):
        for name in filter(None, node.output[:]):
            if makers.setdefault(name, at) != at:
                first = graph.node[makers[name]].name
                raise ModelError(f'The nodes "{first}" and "{node.name}" both make "{name}".')
    visible = given.new_child(dict.fromkeys(makers))
    needs: list[set[int]] = []
    for node in graph.node:
        reads = node.input[:]
        if bodies := list(protos.bodies(node)):
            for _, body in bodies:
                _sort(body, visible)
            reads += protos.captures(node)
        for name in reads:
            if name not in makers and name not in given:
                raise ModelError(
                    f'The node "{node.name}" reads "{name}", which nothing in the model provides.'
                    + suggestion(name, filter(None, visible))
                )
        needs.append({makers[name] for name in reads if name in makers})
    for value in graph.output:
        if not value.name or (value.name not in makers and value.name not in given):
            raise ModelError(f'No node makes the output "{value.name}".')
    if any(max(need) >= at for at, need in enumerate(needs) if need):
        nodes = [graph.node[at] for at in _stable_order(graph, needs)]
        ordered = GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(ordered.node)


def _is_flat_and_sorted(graph: GraphProto, given: ChainMap[str, None]) -> bool:
    """As exporters write it. One pass tells, without working out what each node needs."""
    if len(given.maps) > 2:  # a body, which sees all the names around it
        return False
    known = set().union(*given.maps)
    for node in graph.node:
        if not known.issuperset(node.input[:]) or (node.attribute and any(protos.bodies(node))):
            return False
        for name in filter(None, node.output[:]):
            if name in known:
                return False
            known.add(name)
    return all(value.name and value.name in known for value in graph.output)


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
