"""An installed plan against per-layer checkpointing, and what `watch` adds to a step.

Peaks are measured by torch's profiler, and FLOPs by its counter. Times are the medians of steps
that take turns, so a change in the machine's load falls on all alike.
"""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import gdebug
from benchmarks.measure import show
from benchmarks.training_models import Task, bert, gpt2, llama, measured_peak, resnet
from gdebug.backends.aten.running import synchronize

_LAYERS = ("BertLayer", "GPT2Block", "LlamaDecoderLayer", "ResNetBottleNeckLayer")
_ATTENTION: Any = {  # torch's counter leaves out the CPU's kernel
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)  # type: ignore[no-untyped-call]
    )
}


def step(task: Task, module: Any) -> None:
    task.step(module)
    module.zero_grad()
    synchronize(torch.device(task.device))


def cost(task: Task, module: Any) -> tuple[int, int]:
    """The peak and the FLOPs of a step."""
    with FlopCounterMode(display=False, custom_mapping=_ATTENTION) as counter:
        step(task, module)
    return measured_peak(partial(step, task, module), task.device), counter.get_total_flops()


def seconds(work: Callable[[], object]) -> float:
    """On one thread, the process's own time is the step's, whatever else the machine runs."""
    is_alone = torch.get_num_threads() == 1 and not torch.accelerator.is_available()
    clock = time.process_time if is_alone else time.perf_counter
    started = clock()
    work()
    return clock() - started


def in_turns(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    times = [[seconds(work) for work in works] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def checkpointed(task: Task) -> Any:
    model = copy.deepcopy(task.model)
    for layer in model.modules():
        if type(layer).__name__ in _LAYERS:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


def planned(task: Task, recompute: gdebug.Recompute) -> Any:
    with recompute.install():
        return copy.deepcopy(task.model)


def compare(name: str, task: Task) -> None:
    task.model.config.use_cache = False
    session = gdebug.debug(task.model, task.inputs, train=True, loss=task.loss, device=task.device)
    recompute, theirs = session.recompute, checkpointed(task)
    (plain_peak, plain_flops), (peak, flops) = cost(task, task.model), cost(task, theirs)
    ours = planned(task, recompute.fit(peak))
    our_peak, our_flops = cost(task, ours)
    show(
        f"{name}: checkpointing's peak, against plain",
        peak / 2**20,
        plain_peak / 2**20,
        None,
        "MiB",
    )
    show(f"{name}: our peak, against checkpointing's", our_peak / 2**20, peak / 2**20, None, "MiB")
    extra = (our_flops - plain_flops) / 1e9, (flops - plain_flops) / 1e9
    show(f"{name}: extra FLOPs at that peak", *extra, 0.35, "G")
    modules = task.model, theirs, ours
    plain_time, their_time, our_time = in_turns([partial(step, task, m) for m in modules], 15)
    show(f"{name}: step time, against checkpointing", our_time, their_time, 1)
    show(f"{name}: step time, against plain", our_time, plain_time, None)

    errors, points = [our_peak / recompute.peak_bytes - 1], recompute.frontier()
    for point in (*points[:: len(points) // 4 + 1], points[-1]):
        recompute.plan = point
        errors.append(cost(task, planned(task, recompute))[0] / point.peak_bytes - 1)
    worst = max(errors, key=abs)
    verdict = "met" if abs(worst) <= 0.03 else "MISSED"
    print(f"{name}: measured against predicted peak: at worst {worst:+.2%} (goal 3%: {verdict})")

    corner = {1: (slice(2),), 2: (slice(2), slice(4)), 4: (slice(2), ..., slice(16), slice(16))}
    cut = {name: tensor[corner[tensor.ndim]] for name, tensor in task.inputs.items()}
    tiny = Task(task.model, cut, task.loss and (lambda output: output.logits.sum()))
    count = forward_ops(tiny)
    plain_time, their_time, our_time = in_turns([partial(step, tiny, m) for m in modules], 41)
    print(
        f"{name}: on a tiny batch, for each of {count} forward ops: plain "
        f"{1e6 * plain_time / count:.0f} µs, checkpointing {1e6 * their_time / count:.0f} µs, "
        f"the plan {1e6 * our_time / count:.0f} µs"
    )


def forward_ops(task: Task) -> int:
    ran = []

    class Counter(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            ran.append(op)
            return op(*args, **(kwargs or {}))

    with Counter():  # type: ignore[no-untyped-call]
        task.model(**task.inputs)
    return len(ran)


def watching(name: str, task: Task) -> None:
    """Two whole steps differ by more than `watch` adds, so its hooks are timed inside the step."""
    optimizer, hooks = torch.optim.AdamW(task.model.parameters(), 1e-5), list[float]()

    def timed(hook: Callable[..., Any], *args: Any) -> Any:
        results = []
        hooks.append(seconds(lambda: results.append(hook(*args))))
        return results[0]

    def iteration() -> None:
        task.step()
        optimizer.step()
        optimizer.zero_grad()

    def watched() -> None:
        with gdebug.watch(task.model, optimizer):
            for owner in (task.model, optimizer):
                for table in (t for n, t in vars(owner).items() if n.endswith("_hooks")):
                    table.update({key: partial(timed, hook) for key, hook in table.items()})
            hooks.clear()
            iteration()
        added.append(sum(hooks))

    added: list[float] = []
    plain, whole = in_turns([iteration, watched], 15)
    show(f"{name}: time in watch's hooks, against a step", statistics.median(added), plain, 0.02)
    show(f"{name}: a watched step, against a plain one", whole, plain, None)


def main() -> None:
    torch.set_num_threads(1)
    eager = partial(llama, attn_implementation="eager")
    for name, make in (
        ("BERT", bert),
        ("GPT-2", gpt2),
        ("Llama", llama),
        ("Llama, eager attention", eager),
        ("Llama, eager attention with dropout", partial(eager, attention_dropout=0.1)),
        ("ResNet", resnet),
    ):
        task = make()
        compare(name, task)
        watching(name, task)


if __name__ == "__main__":
    main()
