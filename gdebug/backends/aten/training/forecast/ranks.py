"""The step of one rank. A worker records it, so that the user's model and process group are left
alone: it gets a copy without data, and shards that in a process group with no other process."""

import io
import pickle
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import torch

from gdebug.backends.aten.training.indices import is_index
from gdebug.backends.aten.training.joint import Setup, input_names
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call, borrowed, cause_of
from gdebug.errors import ModelError, SetupError
from gdebug.graph.model import Graph
from gdebug.progress import report
from gdebug.workers.process import Worker, WorkerSpec
from gdebug.workers.workspace import Workspace

_SPEC = WorkerSpec("The rank's worker", "gdebug.backends.aten.training.forecast.rank_worker:start")


@dataclass(frozen=True)
class RankJob:
    title: str
    module: torch.nn.Module
    call: Call
    setup: Setup
    parallelize: Any


class Ranks:
    def __init__(self) -> None:
        self._started: tuple[Workspace, Worker] | None = None

    def record(self, job: RankJob, world_size: int) -> tuple[Graph, list[str]]:
        """The graph, and its notices."""
        if not torch.distributed.is_available():
            raise SetupError("world_size= needs a build of PyTorch that has torch.distributed.")
        data = _pickled(replace(job, call=job.call.sorted(), setup=replace(job.setup, moment=None)))
        if self._started is None:
            workspace = Workspace()
            self._started = workspace, Worker(workspace, _SPEC)
        if not self._started[1].alive:
            report(f"Sharding a copy of the model over {world_size} ranks")
        found: tuple[Graph, list[str]] = self._started[1].call(
            "recording a sharded step", "record", data, job.setup.for_card, world_size
        )
        return found

    def close(self) -> None:
        if self._started is not None:
            self._started[0].close()


def _pickled(job: RankJob) -> bytes:
    """Each tensor goes as its layout. Only masks and indices among the inputs take their data."""
    pairs = zip(input_names(job.module, job.call), job.call.tensors(), strict=True)
    with_data = {
        id(t) for n, t in pairs if private.has_elements(t) and (is_index(t) or "mask" in n)
    }

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return None
            data = pickle.dumps(item.cpu()) if id(item) in with_data else None
            layout = tuple(item.shape), item.stride(), item.dtype
            return id(item), layout, item.requires_grad, isinstance(item, torch.nn.Parameter), data

    with borrowed(job.module, train=True):
        try:
            Pickler(file := io.BytesIO()).dump(job)
        except Exception as error:
            raise ModelError(
                "world_size= copies the model, loss= and parallelize= to another process, and "
                f"they cannot be pickled. Use the mesh that parallelize is given. {cause_of(error)}"
            ) from None
    return file.getvalue()
