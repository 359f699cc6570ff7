"""A script that shows a fault with plain PyTorch, on as few of Dynamo's nodes as still fail."""

import contextlib
import runpy
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from gdebug.backends.compile.messages import Asked
from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.private.lineage import BACKWARD
from gdebug.backends.compile.script import DEFAULT_BOUNDS, Sources
from gdebug.backends.compile.switches import options_without
from gdebug.backends.compile.worker.calling import Driver, Slot, Stop, reset_dynamo
from gdebug.backends.compile.worker.graphs.routines import plain_tensors, with_own_storage
from gdebug.backends.compile.worker.trace import Trace
from gdebug.backends.pytorch.modules import cause_of
from gdebug.errors import UsageError

_SCRIPT = '''\
"""Runs a few ops in eager mode and under torch.compile, and fails if they differ."""

import copy
from pathlib import Path

import torch
{imports}

{function}


def results(function, inputs):
    """The outputs, the arguments after the call, and any gradients."""
    inputs = copy.deepcopy(inputs)
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = list(function(*inputs))
    ends = [y for y in outputs if y.requires_grad]
    torch.manual_seed(0)
    weights = [torch.rand(y.shape, device=y.device).to(y.dtype) + 0.5 for y in ends]
    gradients = ends and torch.autograd.grad(ends, leaves, weights, materialize_grads=True)
    return [*outputs, *(x for x in inputs if isinstance(x, torch.Tensor)), *gradients]


def main():
    inputs = torch.load(Path(__file__).with_name("tensors.pt"))
    expected = results(forward, inputs)
    actual = results(torch.compile(forward, {arguments}), inputs)
    for a, e in zip(actual, expected, strict=True):
        {bounds}
        torch.testing.assert_close(a, e, atol=atol, rtol=rtol, equal_nan=True)


if __name__ == "__main__":
    main()
    print("They agree.")
'''


class _Catcher(Driver):
    """Takes the arguments of one call of a Dynamo graph."""

    def __init__(self, turn: int) -> None:
        self._left, self.arguments = turn, list[Any]()

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        if self._left:
            self._left -= 1
            return run(args)
        self.originals, self.arguments = list(args), _leaves(args)
        raise Stop


def _leaves(values: list[Any]) -> list[Any]:
    own = with_own_storage(values, values)
    pairs = zip(own, values, strict=True)
    return [
        it.requires_grad_() if getattr(old, "requires_grad", False) else it for it, old in pairs
    ]


class _Until(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, stop: fx.Node) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._stop = stop

    def run_node(self, node: fx.Node) -> Any:
        if node is self._stop:
            raise Stop
        return super().run_node(node)


def _windows(calls: list[fx.Node], middle: int) -> Iterator[list[fx.Node]]:
    reach = 0
    while reach < len(calls):
        yield calls[max(0, middle - reach) : middle + reach + 1]
        reach = 2 * reach + 1
    yield calls


def _cut(
    module: fx.GraphModule, nodes: list[fx.Node], arguments: list[Any]
) -> tuple[Any, list[fx.Node], list[Any]]:
    """The code of these nodes as a function, the nodes that it reads, and their values."""
    runner = _Until(module, nodes[0])
    with contextlib.suppress(Stop):
        runner.run(*_leaves(arguments))
    graph, inside = fx.Graph(), set(nodes)
    reads = list(dict.fromkeys(r for n in nodes for r in n.all_input_nodes if r not in inside))
    copies = {read: graph.placeholder(read.name) for read in reads}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    tensors = (n for n in nodes if isinstance(n.meta.get("example_value"), torch.Tensor))
    graph.output(tuple(copies[n] for n in tensors if not n.users or set(n.users) - inside))
    values = [runner.env[r] if r in runner.env else runner.fetch_attr(str(r.target)) for r in reads]
    return graph.python_code("self"), reads, _leaves(values)


def write(
    trace: Trace, asked: Asked, near: str | None, bounds: tuple[float, float] | None, folder: Path
) -> tuple[list[str], list[str]]:
    known, program = trace.lineage.nodes, trace.program
    places = [(t, n.removesuffix(BACKWARD)) for (t, n), names in known.items() if near in names]
    options = program.options | options_without(asked.disabled)
    dynamic = program.arguments.get("dynamic")
    for turn in dict.fromkeys([*(t for t, _ in places if t >= 0), *range(len(trace.tape.slots))]):
        program.call(asked, "dynamo", catcher := _Catcher(turn))
        module = trace.tape.slots[turn].module
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        middle = next((at for at, node in enumerate(calls) if (turn, node.name) in places), None)
        for nodes in [calls] if middle is None else _windows(calls, middle):
            with trace.configured(asked), torch.set_grad_enabled(trace.level == "autograd"):
                code, reads, values = _cut(module, nodes, catcher.arguments)
                if trace.level != "autograd":
                    values = [it.detach() if isinstance(it, torch.Tensor) else it for it in values]
                torch.save(values, folder / "tensors.pt")
                (folder / "repro.py").write_text(_script(code, nodes, options, dynamic, bounds))
                if not _fails(folder / "repro.py"):
                    continue
            given = dict(
                zip(module.graph.find_nodes(op="placeholder"), catcher.originals, strict=True)
            )
            used = {id(tensor) for read in reads for tensor in plain_tensors(given.get(read))}
            weights = [name for name, it in program.model.weights.items() if id(it) in used]
            return [name for node in nodes for name in known.get((turn, node.name), ())], weights
    raise UsageError(
        "No graph of Dynamo's shows the fault by itself, so no script was written. It may need "
        "several graphs, autocast, a symbolic size, or a setting that is not in compile_options."
    )


def _script(
    code: Any, nodes: list[fx.Node], options: dict[str, Any], dynamic: bool | None, bounds: Any
) -> str:
    source = code.src.strip().replace("def forward(self, ", "def forward(").replace("(self)", "()")
    lines = (line.partition(";  ")[0] for line in source.splitlines())
    function = "\n".join(line for line in lines if line.strip())
    helpers = {
        "inf": "from math import inf",
        "nan": "from math import nan",
        "device": "from torch import device",
        "math_": "from math import ceil as math_ceil, floor as math_floor, sqrt as math_sqrt",
    }
    own = Sources(line for word, line in helpers.items() if word in function)
    try:
        for node in nodes:
            own.define_op(node.target)
        listed = ", ".join(f"{name!r}: {own.expression(it)}" for name, it in options.items())
    except (OSError, SyntaxError, TypeError) as error:
        raise UsageError(f"The source of your op or pass cannot be written: {error}.") from None
    if own.objects:
        raise UsageError(
            f'Your op or pass reads "{min(own.objects)}", which cannot be written as code, so no '
            "script was written."
        )
    return _SCRIPT.format(
        imports="".join(f"{line}\n" for line in own.imports if line != "import torch"),
        function="\n\n\n".join([*own.definitions, function]),
        arguments=f"dynamic={dynamic!r}, options={{{listed}}}",
        bounds=f"atol, rtol = {bounds!r}" if bounds else DEFAULT_BOUNDS,
    )


def _fails(script: Path) -> bool:
    """Only under the compiler: a script that cannot run in eager mode shows nothing."""
    try:
        names = runpy.run_path(str(script))
        names["results"](names["forward"], torch.load(script.with_name("tensors.pt")))
    except Exception:
        return False
    reset_dynamo()
    try:
        names["main"]()
    except Exception:
        return True
    finally:
        reset_dynamo()
    return False


def why_not_failing(script: Path) -> str | None:
    """None if a script for a fault of Dynamo's runs both ways, and finds a difference."""
    reset_dynamo()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        is_compared = isinstance(error, AssertionError) and "_results" not in frames
        return None if is_compared else cause_of(error)
    finally:
        reset_dynamo()
    return "It agrees with eager mode."
