from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gdebug.backend.capabilities import Capabilities, Inputs, Unavailable
from gdebug.backend.executor import Placement
from gdebug.backend.optimized import Effect, Optimized, PassInfo, StageInfo
from gdebug.backend.protocol import BackendInfo, Exported
from gdebug.graph.model import Graph, Node, Provenance, Value
from gdebug.tensors.deviation import deviation
from gdebug.tensors.summary import count_nonfinite, summarize
from gdebug.tensors.window import cut_window

NO_CLOCK = "The fake backend has no clock."


def _cancel_negations(steps):
    kept = []
    for step in steps:
        if kept and kept[-1][1] == step[1] == "negative":
            kept.pop()
        else:
            kept.append(step)
    return kept


def _sin_to_cos(steps):
    return [(name, "cos" if op == "sin" else op) for name, op in steps]


_REWRITES = {"CancelNegations": _cancel_negations, "SinToCos": _sin_to_cos}
_STAGES = (
    StageInfo("tidy", (PassInfo("CancelNegations", "tidy", "Drops two negations in a row."),)),
    StageInfo("break", (PassInfo("SinToCos", "break", "A planted fault.", default=False),)),
)


def _graph(steps, shape, provenance=None):
    names = ["x", *(f"{name}_out" for name, _ in steps[:-1]), "y"]
    kinds = {"x": "input", "y": "output"}
    values = {
        name: Value(name, "float32", shape, kinds.get(name, "activation"), shape, origin=name)
        for name in names
    }
    nodes = tuple(
        Node(name, op, (a,), (b,), origins=(name,), signature=op, provenance=provenance)
        for (name, op), a, b in zip(steps, names, names[1:], strict=False)
    )
    return Graph(nodes, values, ("x",), ("y",), "chain", program=steps)


@dataclass(frozen=True, eq=False)
class FakeHandle:
    data: np.ndarray
    device = "cpu"
    dtype = property(lambda self: self.data.dtype.name)
    shape = property(lambda self: self.data.shape)
    nbytes = property(lambda self: self.data.nbytes)


class FakeExecutor:
    held_bytes = 0

    def __init__(self, graph, inputs):
        self._inputs = inputs

    def given(self, graph, name):
        return FakeHandle(self._inputs.values[name])

    def run_node(self, node, values):
        return [FakeHandle(getattr(np, node.op)(values[node.inputs[0]].data))]

    def placement(self, node):
        return Placement("cpu")

    def fetch(self, handle):
        return handle.data.copy()

    def put(self, data):
        return FakeHandle(data)

    def summary(self, handle):
        return summarize(handle.data)

    def nonfinite(self, handle):
        return count_nonfinite(handle.data)

    def slice(self, handle, request):
        return cut_window(handle.data, **request)

    def deviation(self, expected, actual, tolerance):
        return deviation(expected.data, actual.data, tolerance)


class FakeBackend:
    info = BackendInfo("chain")

    def __init__(self, ops):
        self._ops, self._graphs = ops, {}
        self.before_optimizing = lambda config: None
        self.can = Capabilities(
            new_inputs=lambda config, inputs: {},
            run=self._runner,
            step=FakeExecutor,
            profile=Unavailable(NO_CLOCK),
        )

    def resolve(self, config):
        return config

    def stages(self, config):
        return _STAGES

    def export(self, config):
        x, ops = np.asarray(config.inputs.data, np.float32), self._ops * config.options.copies
        if (ops, x.shape) not in self._graphs:
            steps = [(f"{op}{at}", op) for at, op in enumerate(ops)]
            self._graphs[ops, x.shape] = _graph(steps, x.shape)
        return Exported(self._graphs[ops, x.shape], Inputs({"x": x}), lambda: repr(self._ops))

    def optimize(self, config):
        self.before_optimizing(config)
        graph, provenance = self.export(config).graph, Provenance()
        graphs, effects, removers = {}, {}, {}
        for stage in (stage for stage in _STAGES if stage.is_on(config.disabled)):
            name, old = stage.passes[0].name, graph.program
            new = _REWRITES[name](old)
            if new != old:
                effects[name] = Effect({op: 1 for _, op in set(old) - set(new)}, {})
                removers |= {node: name for node, _ in set(old) - set(new)}
            graph = graphs[stage.name] = _graph(new, graph.values["x"].shape, provenance)
        earlier = dict(list(graphs.items())[:-1])
        result = Optimized(replace(graph), provenance, None, tuple(effects), effects)
        return replace(result, removers=removers, earlier=earlier)

    def _runner(self, asked):
        config = asked.config
        steps = (self.optimize(config) if asked.optimize else self.export(config)).graph.program
        return nullcontext(
            lambda inputs: {
                "y": reduce(lambda x, s: getattr(np, s[1])(x), steps, inputs.values["x"])
            }
        )

    def close(self):
        self._graphs.clear()


def open_backend(request, config):
    return FakeBackend(request.model)
