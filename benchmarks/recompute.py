"""Recompute plans against `activation_memory_budget`, and against every plan.

Peaks are measured by torch's profiler, and FLOPs by its counter in a separate run.
"""

import copy
import itertools
import resource
import statistics
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import config as partitioner
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.flop_counter import FlopCounterMode

import gdebug
from benchmarks.measure import seconds, show
from benchmarks.training import cost, planned
from benchmarks.training_models import Task, bert, gpt2, measured_peak, resnet
from gdebug.recompute.problem import problem_of
from gdebug.recompute.search import PlanSearch


def budgeted(task: Task, budget: float) -> tuple[int, int]:
    """Peak and FLOPs under torch.compile's partitioner, whose graphs run on the same kernels."""
    flops: list[int] = []
    is_counting = True

    def run_plainly(graph: Any, inputs: Any) -> Any:
        boxed = boxed_nop(graph, inputs)

        def run(arguments: list[Any]) -> Any:
            if not is_counting:
                return boxed(arguments)
            with FlopCounterMode(display=False) as counter:
                results = boxed(arguments)
            flops.append(counter.get_total_flops())
            return results

        vars(run)["_boxed_call"] = True
        return run

    model = copy.deepcopy(task.model)
    for part in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        # Below a budget of 1, the partitioner's backward pass fails on running statistics.
        part.track_running_stats, part.running_mean, part.running_var = False, None, None
    torch.compiler.reset()
    backend = aot_autograd(
        fw_compiler=run_plainly, partition_fn=min_cut_rematerialization_partition
    )
    with partitioner.patch(activation_memory_budget=budget):
        module: Any = torch.compile(model, backend=backend)
        task.step(module)
        module.zero_grad()
        is_counting = False
        return measured_peak(partial(task.step, module), task.device), sum(flops)


def compare(name: str, task: Task, budgets: Sequence[float] = (1, 0.7, 0.5, 0.3, 0.1, 0)) -> None:
    task.model.config.use_cache = False
    session = gdebug.debug(task.model, task.inputs, train=True, loss=task.loss, device=task.device)
    recompute, plain_flops = session.recompute, cost(task, task.model)[1]
    for budget in budgets:
        peak, flops = budgeted(task, budget)
        theirs, extra = (
            flops - plain_flops,
            cost(task, planned(task, recompute.fit(peak)))[1] - plain_flops,
        )
        print(
            f"{name}: activation_memory_budget={budget}: {peak / 2**20:.1f} MiB for "
            f"{theirs / 1e9:.3f} GFLOP; ours {extra / 1e9:.3f} "
            f"({'met' if extra <= theirs else 'MISSED'})"
        )


def against_exhaustive_search() -> None:
    """The search as large graphs get it, on graphs that are small enough to try every plan."""
    ratios, missed = [], 0
    for seed in range(8):
        torch.manual_seed(seed)
        widths = (8 * torch.randint(1, 17, (8,))).tolist()
        pairs = itertools.pairwise(widths)
        model = nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair), nn.GELU())))
        graph = gdebug.debug(
            model, torch.randn(512, widths[0]), train=True, loss=torch.sum
        ).optimized
        exact, search = (PlanSearch(problem_of(graph), [], most) for most in (99, 0))
        for best in (best for best in exact.trace() if best.flops):
            found = search.fit(best.peak)
            missed += found.peak > best.peak
            ratios += [found.flops / best.flops] * (found.peak <= best.peak)
    print(
        f"against exhaustive search: optimal at {ratios.count(1)} of {len(ratios) + missed} "
        f"budgets, no plan at {missed}; mean {statistics.mean(ratios):.3f}×, "
        f"worst {max(ratios):.2f}× the FLOPs"
    )


def fitting_time() -> None:
    task, sessions = bert(12, 768, 8, 512, vocab_size=30522), []
    capture = seconds(lambda: sessions.append(gdebug.debug(task.model, task.inputs, train=True)))
    recompute = sessions[0].recompute
    fit = seconds(lambda: recompute.fit(recompute.peak_bytes // 3))
    show("fit on BERT-base, with the passes, against capturing it", fit, capture, 1)


_WEIGHTLESS = """
import torch, transformers, gdebug
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
tokens = torch.zeros(4, 2048, dtype=torch.long)
s = gdebug.debug(model, {"input_ids": tokens, "labels": tokens}, train=True)
s.recompute.fit(total="64 GiB")
s.memory()
"""


def main() -> None:
    time = seconds(lambda: subprocess.run([sys.executable, "-c", _WEIGHTLESS], check=True))
    held = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"Llama 7B without weights: {held:.2f} GB of RAM (goal 4), {time:.0f} s with imports")
    for name, task in (("BERT", bert), ("GPT-2", gpt2), ("ResNet", resnet)):
        compare(name, task())
    against_exhaustive_search()
    fitting_time()


if __name__ == "__main__":
    main()
