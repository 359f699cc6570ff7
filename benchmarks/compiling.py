"""The compile target against a plain torch.compile, and its blame against CompilerBisector.

`python -m benchmarks.compiling bert` runs one part: a model's name, or `blame`.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._inductor.compiler_bisector import CompilerBisector
from torch.utils import _pytree as pytree

import gdebug
from benchmarks.measure import seconds, show
from benchmarks.models import example_inputs, pretrained
from tests.compile.models import calls_of, with_calls
from tests.compile.test_blame import FAULTS


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/stock", XDG_CACHE_HOME=folder)
        yield


def against_stock(name: str) -> None:
    model = pretrained(name).eval()
    model.config.use_cache = False
    inputs = {key: torch.tensor(data) for key, data in example_inputs(name).items()}
    compiled, started = torch.compile(model), time.perf_counter()
    outputs, calls = with_calls(lambda: compiled(**inputs))
    cold, started = time.perf_counter() - started, time.perf_counter()
    with gdebug.debug(model, inputs, target="compile") as session:
        show(f"{name}: Dynamo's graph, the first picture", time.perf_counter() - started, cold, 0.5)
        graph = session.optimized
        show("  both graphs", time.perf_counter() - started, cold, None)
        lined = sum(node.source is not None for node in graph.nodes)
        print(f"  stock's kernels: {calls_of(graph) == calls}; {lined} of {len(calls)} have a line")
        fired = [each for each in session.passes if each.fired and each.stage in ("pass", "fusion")]
        kinds = {
            each.inside: each.name for each in fired if each.inside or "FX" in each.description
        }
        for switch in kinds.values():
            session.passes.disable(switch)
            show(f"  {switch} off", seconds(lambda: session.optimized), cold, 0.2)
            session.passes.reset()
        stepped = session.run().resume().outputs.values()
        pairs = zip(stepped, pytree.tree_leaves(outputs), strict=True)
        print(f"  stock's outputs, bit for bit: {all(np.array_equal(a, b) for a, b in pairs)}")

        def step_through() -> None:
            run = session.run()
            while not run.done:
                run.step()

        with torch.no_grad():
            times = [(seconds(step_through), seconds(lambda: compiled(**inputs))) for _ in range(7)]
        stepping, plain = np.median(times, axis=0)
        show("  stepping every kernel", stepping, plain, 1.5)
        measured = session.memory().measured(reuse=True)
        assert measured is not None
        show(
            "  the predicted peak", session.memory().peak_bytes, measured.peak_bytes, None, "bytes"
        )
        started = time.perf_counter()
        with gdebug.debug(model, inputs, target="compile") as second:
            assert second.optimized
            show("  both graphs, with the worker up", time.perf_counter() - started, cold, None)


def agrees(function: Callable[..., Any], make: Callable[[], Any]) -> bool:
    def results(call: Callable[..., Any]) -> list[torch.Tensor]:
        inputs = pytree.tree_leaves(make())
        outputs = pytree.tree_leaves(call(*inputs))
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        return [*outputs, *inputs, *(leaves and torch.autograd.grad(outputs[0].sum(), leaves))]

    torch.compiler.reset()
    pairs = zip(results(function), results(torch.compile(function)), strict=True)
    return all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)


def against_bisector() -> None:
    """Both begin with the compiler loaded, and with the faulty kernels built."""
    ours = theirs = 0.0
    with gdebug.debug(lambda x: x + 1, torch.ones(2), target="compile"):
        for stage, (function, make, _) in FAULTS.items():
            with gdebug.debug(function, make(), target="compile") as session:
                assert not (session.compare().ok or agrees(function, make))
                ours += (own := seconds(session.blame))
            with contextlib.redirect_stdout(io.StringIO()):
                other = seconds(
                    partial(CompilerBisector.do_bisect, partial(agrees, function, make))
                )
            theirs += other
            show(f"  {stage}", own, other, None)
    show("blame on all six faults", ours, theirs, 1)


def main() -> None:
    warnings.simplefilter("ignore")
    (part,) = sys.argv[1:] or [""]
    if not part:  # a cold compile needs a new process
        for name in ("bert", "distilgpt2", "resnet", "blame"):
            subprocess.run([sys.executable, "-m", "benchmarks.compiling", name], check=True)
        return
    with empty_caches():
        against_bisector() if part == "blame" else against_stock(part)


if __name__ == "__main__":
    main()
