"""One of two real ranks. The plans that were made for it come as code."""

import copy
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gdebug
from benchmarks.training_models import bert, llama, measured_curve

TASKS = {
    "llama": lambda: llama(2, 64, 4, 48, vocab_size=200, attention_dropout=0.1),
    "bert": lambda: bert(2, 64, 4, 48),
}


def fsdp(model, mesh):
    for layer in model.modules():
        if type(layer).__name__ in ("LlamaDecoderLayer", "BertLayer"):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    styles = {f"{name}_proj": ColwiseParallel() for name in columns}
    styles |= {f"{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradients(task, model, pending=False):
    """With `pending`, the weights are gathered again while a first pass still needs them."""
    torch.manual_seed(1)
    sum(model(**task.inputs).loss for _ in range(1 + pending)).backward()
    found = [local(p.grad).clone() for p in model.parameters()]
    model.zero_grad()
    return found


def assert_same_gradients(task, plain):
    for pending in (False, True):
        ours, theirs = (gradients(task, model, pending) for model in (task.model, plain))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def collectives(task):
    """As the process group itself ran them."""
    with torch.profiler.profile() as profiler:
        task.step()
    task.model.zero_grad()
    events = [event for event in profiler.events() if event.name.startswith("c10d::")]
    # An op that passes through a dispatch mode is listed again, within itself.
    spans = [event.time_range for event in events]
    names = (
        event.name
        for event, span in zip(events, spans, strict=True)
        if not any(other.start < span.start < other.end for other in spans)
    )
    return Counter(name[6:].replace("base", "").replace("_", "") for name in names)


def whole_peak(iteration):
    """The peak of an iteration in which the profiler saw every free, so that it ends at zero.

    It misses a free when one of gloo's threads is the last to let go of a buffer.
    """
    peak = None
    for _ in range(400):
        if (curve := measured_curve(iteration))[-1] == 0:
            peak = max(curve)
        waiting = torch.tensor(int(peak is None))
        distributed.all_reduce(waiting)
        if not waiting:
            return peak
    raise AssertionError(f"Each iteration left memory behind, the last {curve[-1]} bytes")


def total(task, accumulate):
    optimizer = torch.optim.AdamW(task.model.parameters(), foreach=False)

    def iteration():
        for _ in range(accumulate):
            task.step()
        optimizer.step()
        optimizer.zero_grad()

    iteration()
    state = (t for each in optimizer.state.values() for t in each.values())
    held = (*task.model.parameters(), *task.model.buffers(), *task.inputs.values(), *state)
    return sum(local(t).nbytes for t in held) + whole_peak(iteration)


def train(mesh, shard, code):
    task = TASKS["llama"]()
    plain = copy.deepcopy(task.model)
    for model in (plain, task.model):
        shard(model, mesh)
    exec(code, {"model": task.model})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The recompute plan")
        assert_same_gradients(task, plain)
    return {"collectives": collectives(task), "totals": [total(task, n) for n in (1, 2)]}


def with_an_unsharded_plan(mesh, name, shard):
    """It repeats all that it can, also across the layers, whose weights FSDP frees."""
    task = TASKS[name]()
    plain = copy.deepcopy(task.model)
    with gdebug.debug(task.model, task.inputs, train=True) as session:
        session.recompute.plan = session.optimized.values
        for model in (plain, task.model):
            shard(model, mesh)
        session.recompute.install()
    assert_same_gradients(task, plain)


def refused(mesh, shard):
    task, errors = TASKS["llama"](), []
    model, plain = task.model, copy.deepcopy(task.model)
    for each in (model, plain):
        shard(each, mesh)
    for given, options in (
        (model, {"train": True}),
        (model, {"train": True, "world_size": 2}),
        (model, {"target": "torch"}),
        (lambda **inputs: model(**inputs).loss, {"train": True}),
    ):
        try:
            gdebug.debug(given, task.inputs, **options)
        except gdebug.ModelError as error:
            errors.append(str(error))
    torch.testing.assert_close(gradients(task, model), gradients(task, plain), rtol=0, atol=0)
    return errors


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh, cases = init_device_mesh("cpu", (2,)), json.loads((folder / "cases").read_text())
    found = {"refused": refused(mesh, fsdp) + refused(mesh, tensor_parallel)}
    found |= {shard: train(mesh, globals()[shard], code) for shard, code in cases.items()}
    with_an_unsharded_plan(mesh, "bert", fsdp)
    with_an_unsharded_plan(mesh, "llama", tensor_parallel)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()
