"""Stepping and recompute on an NVIDIA GPU, at sizes that keep one busy.

    python -m benchmarks.cuda [--device cpu] [onnx | aten | bert | gpt2 | resnet ...]

The weights are random, so it needs no download. On the CPU the models are tiny: that only
rehearses the benchmark.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import gdebug
from benchmarks.measure import seconds, show
from benchmarks.scale import alone
from gdebug.backends.onnx.ort import installs

MODELS = ("bert", "gpt2", "resnet")
_LARGE = {"bert": (12, 768, 32, 512), "gpt2": (12, 768, 16, 1024), "resnet": (4, 256, 128, 224)}
_TINY = {"bert": (1, 64, 2, 32), "gpt2": (1, 64, 2, 32), "resnet": (1, 32, 4, 64)}
_FOR_INFERENCE = {"bert": (12, 768, 8, 512), "gpt2": (4, 768, 8, 512), "resnet": (2, 256, 32, 224)}


def _task(name: str, sizes: tuple[int, ...]) -> Any:
    from benchmarks import training_models  # PyTorch's CUDA libraries stay out of `plain_runs`

    task = getattr(training_models, name)(*sizes)
    task.model.config.use_cache = False
    return task


def inference(name: str, device: str) -> Any:
    """A task on the host, of a size that suits `device`. "bert" is BERT-base."""
    task = _task(name, (_TINY if device == "cpu" else _FOR_INFERENCE)[name])
    task.inputs.pop("labels", None)
    task.model.eval()
    return task


def exported_encoder(device: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    import torch

    task, path = inference("bert", device), folder / "bert.onnx"
    torch.onnx.export(task.model, (), path, kwargs=task.inputs, dynamo=True, verbose=False)
    return path, {name: tensor.numpy() for name, tensor in task.inputs.items()}


def bytes_in_use(device: str) -> int:
    """On the cards, by all processes. On the CPU, by this process's children."""
    if device == "cpu":
        return sum(child.memory_info().rss for child in psutil.Process().children())
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) << 20


@dataclass(frozen=True)
class PlainRuns:
    seconds: float
    held_bytes: int
    outputs: list[Any]
    version: str


def plain_runs(path: Path, feeds: dict[str, Any], device: str) -> PlainRuns:
    """Of the build that gdebug takes for the device. Call it in a process of its own."""
    build, before = installs.choose(None, device), bytes_in_use(device)
    sys.path[:0] = [str(build.folder)] if build and build.folder else []
    import onnxruntime as ort

    if device != "cpu" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    provider = f"{device.upper()}ExecutionProvider"
    session = ort.InferenceSession(path, providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"A plain session does not start on {device}.")
    outputs = session.run(None, feeds)
    time = seconds(lambda: session.run(None, feeds), 9)
    return PlainRuns(time, bytes_in_use(device) - before, outputs, ort.__version__)


def _runs(name: str, session: gdebug.Session, plain_seconds: float) -> None:
    def finish(move: Callable[[gdebug.Run], object]) -> None:
        run = session.run()
        while not run.done:
            move(run)
        run.value(run.graph.outputs[0])

    for what, move in (("every node", gdebug.Run.step), ("resume()", gdebug.Run.resume)):
        finish(move)
        time = seconds(partial(finish, move), 3)
        show(f"{name}: {what}, against a plain run", time, plain_seconds, None)


def onnx(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, feeds = exported_encoder(device, Path(folder))
        plain, before = alone(plain_runs, path, feeds, device), bytes_in_use(device)
        with gdebug.debug(path, feeds, device=device) as session:
            _runs(f"ONNX Runtime {plain.version}", session, plain.seconds)
            more = bytes_in_use(device) - before - plain.held_bytes
            print(f"ONNX Runtime: stepping holds {more / 2**20:,.0f} MiB more than a plain session")


def aten(device: str) -> None:
    import torch

    task = inference("bert", device).to(device)

    @torch.no_grad()
    def forward() -> Any:
        return task.model(**task.inputs).logits.cpu()

    with gdebug.debug(task.model, task.inputs, target="torch", device=device) as session:
        _runs("ATen", session, seconds(forward, 9))


def recompute(name: str, device: str) -> None:
    from benchmarks import training

    training.compare(name, _task(name, (_TINY if device == "cpu" else _LARGE)[name]).to(device))


PARTS: dict[str, Callable[[str], None]] = {
    "onnx": onnx,
    "aten": aten,
    **{name: partial(recompute, name) for name in MODELS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("parts", nargs="*")
    asked = parser.parse_args()
    if unknown := [name for name in asked.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    for name in asked.parts or PARTS:
        PARTS[name](asked.device)


if __name__ == "__main__":
    main()
