"""The process in which a copy of the model is sharded, and makes one step on fake tensors."""

import contextlib
import gc
import io
import pickle
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import distributed
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from gdebug.backends.aten.training import caveats
from gdebug.backends.aten.training.costs import Costs
from gdebug.backends.aten.training.forecast.card import CardCosts, CardKernels
from gdebug.backends.aten.training.forecast.rank_graph import rank_graph
from gdebug.backends.aten.training.forecast.rank_recorder import RankRecorder
from gdebug.backends.aten.training.forecast.ranks import RankJob
from gdebug.backends.aten.training.holdings import Holdings, bytes_of
from gdebug.backends.aten.training.indices import RealIndices
from gdebug.backends.aten.training.joint import (
    failure,
    in_models_view,
    input_names,
    seeing_a_card,
)
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import cause_of
from gdebug.backends.pytorch.outputs import loss_of, tensors_of
from gdebug.errors import GdebugError, UsageError
from gdebug.graph.model import Graph, Training
from gdebug.workers.serve import Service

_COSTS = {False: Costs(), True: CardCosts()}
_DDP = (
    "DDP shards nothing: each rank holds the whole model. Leave out world_size= and parallelize=, "
    "and take footprint().gradient_bytes off the card's size, for DDP's buckets."
)
_FSDP1 = "FullyShardedDataParallel (FSDP1) is not supported. Shard with FSDP2's fully_shard."
_WHOLE = "parallelize= has sharded no parameter, so this rank holds the whole model."
_OFFLOADED = (
    "FSDP's CPU offload is not followed: the offloaded weights, gradients and optimizer state "
    "count as on the card, which needs up to that much less."
)


def start(_log: Path) -> Service:
    for kind, message in ((DistributedDataParallel, _DDP), (FullyShardedDataParallel, _FSDP1)):
        mock.patch.object(kind, "__init__", side_effect=UsageError(message)).start()
    # FSDP pins what it offloads, which takes a card.
    mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, device=None: tensor).start()
    return Service({"record": record})


def record(data: bytes, for_card: bool, world_size: int) -> tuple[Graph, list[str]]:
    if distributed.is_initialized() and distributed.get_world_size() != world_size:
        distributed.destroy_process_group()
    if not distributed.is_initialized():
        private.join_fake_group(world_size)
    (graph, notices), unseen = seeing_a_card(for_card, partial(_record, data, world_size))
    return caveats.added(graph, *unseen), [*notices, *unseen]


def _record(data: bytes, world_size: int, sees_card: bool) -> tuple[Graph, list[str]]:
    """Each attempt takes a new copy, since a step that fails leaves FSDP halfway."""
    gc.collect()
    mode, indices = private.FakeTensorMode(allow_non_fake_inputs=True), RealIndices(True)
    with _failing("The model cannot be rebuilt in another process. "):
        job: RankJob = _FakeUnpickler(data, mode, indices).load()
    job = replace(job, setup=replace(job.setup, sees_card=sees_card))
    module, setup, names = job.module, job.setup, input_names(job.module, job.call)
    _shard(job, world_size)
    checkpoints: list[bool] = []
    with (
        _failing(f"A step of the model fails without data, on one of {world_size} ranks. "),
        private.without_checkpoints(lambda: checkpoints.append(True)),
    ):
        recorder, facts = _step(job, mode, indices)
    graph = rank_graph(recorder, job, replace(facts, world_size=world_size), _COSTS[setup.for_card])
    found = caveats.of_recurrent_layers(module, setup.for_card)
    found += [_OFFLOADED] * private.offloads_to_host(module)
    found += [_WHOLE] * (not private.is_sharded(module))
    graph = caveats.added(graph, *found, *caveats.of_padding(module, job.call, names, graph))
    return graph, [caveats.OWN_CHECKPOINTS] * bool(checkpoints) + found


def _shard(job: RankJob, world_size: int) -> None:
    """Outside the fake mode, in which no mesh can be made."""
    mesh = init_device_mesh("cpu", (world_size,))
    with _failing(f"The model cannot be sharded over {world_size} ranks. "):
        sharded = (job.parallelize or _shard_layers)(job.module, mesh)
    if isinstance(sharded, torch.nn.Module) and sharded is not job.module:
        raise UsageError(
            "parallelize= must shard the model in place, as fully_shard and parallelize_module do, "
            f"and it gave a {type(sharded).__name__}."
        )


@contextlib.contextmanager
def _failing(problem: str) -> Iterator[None]:
    try:
        yield
    except GdebugError:
        raise
    except Exception as error:
        raise failure(problem, cause_of(error)) from None


class _FakeUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, mode: Any, indices: RealIndices) -> None:
        super().__init__(io.BytesIO(data))
        self._mode, self._indices = mode, indices
        self._made: dict[int, torch.Tensor] = {}

    def persistent_load(self, sent: Any) -> torch.Tensor:
        key, (shape, stride, dtype), requires_grad, is_parameter, data = sent
        if key not in self._made and data:
            self._made[key] = self._indices.copy_of(pickle.loads(data), torch.device("cpu"))
        elif key not in self._made:
            with self._mode:
                made = torch.empty_strided(shape, stride, dtype=dtype)
                made = torch.nn.Parameter(made, False) if is_parameter else made
                self._made[key] = made.requires_grad_(requires_grad)
        return self._made[key]


def _shard_layers(model: torch.nn.Module, mesh: Any) -> None:
    """FSDP2 on each block of the outermost lists of modules, and on the rest as one."""

    def blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            is_listed = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
            is_called = not isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            yield from [child] if is_listed and is_called else blocks(child)

    owned = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
    for block in dict.fromkeys(blocks(model)):
        own = [id(p) for _, p in block.named_parameters(remove_duplicate=False)]
        if own and sum(map(set(own).__contains__, owned)) == len(own):  # none is tied to another's
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _step(job: RankJob, mode: Any, indices: RealIndices) -> tuple[RankRecorder, Training]:
    module, call, setup = job.module, job.call, job.setup
    recorder, holdings, found = RankRecorder(module, sys._getframe()), Holdings(module), list[str]()
    for name, tensor in zip(input_names(module, call), call.tensors(), strict=True):
        recorder.resident(name, tensor, "input")
    with (
        mode,
        indices,
        CardKernels() if setup.for_card else contextlib.nullcontext(),
        saved_tensors_hooks(recorder.pack, recorder.unpack),
        recorder.following(module),
        in_models_view(setup, found),
    ):
        with torch.autocast("cpu", setup.autocast, setup.autocast is not None):
            output = module(*call.args, **call.kwargs)
            loss, output_bytes = loss_of(output, setup.loss), bytes_of(tensors_of(output))
            del output
        if not loss.requires_grad:
            raise UsageError("No gradient reaches a parameter: the loss has no requires_grad.")
        recorder.begin_backward(loss)
        loss.backward()  # type: ignore[no-untyped-call]
        recorder.end()
    if not recorder.gradients:
        raise UsageError("The sharded step leaves no gradient. Keep FSDP's gradient sync on.")
    return recorder, Training(
        "",
        {},
        weight_bytes=holdings.weight_bytes(recorder.outside.values()),
        planned_for="cuda" if setup.for_card else None,
        lasting_bytes=bytes_of(holdings.made(call.tensors())) + recorder.still_gathered,
        output_bytes=output_bytes,
        caveats=tuple(found),
    )
