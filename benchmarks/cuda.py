"""Stepping, memory and recompute on an NVIDIA GPU, at sizes that keep one busy.

The weights are random, so it needs no download. Name `onnx`, `aten` or `recompute` for one part.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

import gdebug
from benchmarks import training
from benchmarks.measure import seconds, show
from benchmarks.recompute import compare
from benchmarks.training_models import Task, bert, gpt2, resnet


def _encoder() -> Task:
    task = bert(12, 768, 32, 512)
    del task.inputs["labels"]
    return Task(task.model.eval(), task.inputs)


def _step_through(name: str, session: gdebug.Session, plain_seconds: float) -> None:
    def every_node() -> None:
        run = session.run()
        while not run.done:
            run.step()
        run.value(run.graph.outputs[0])

    every_node()
    show(f"{name}: every node, against a plain run", seconds(every_node, 3), plain_seconds, None)
    memory = session.memory()
    if measured := memory.measured():
        peaks = memory.peak_bytes / 2**20, measured.peak_bytes / 2**20
        show(f"{name}: predicted peak, against measured", *peaks, None, "MiB")


def onnx() -> None:
    task = _encoder()
    feeds = {name: tensor.numpy() for name, tensor in task.inputs.items()}
    with (
        gdebug.debug(task.model, task.inputs) as session,
        tempfile.TemporaryDirectory() as folder,
    ):
        session.configure(level="disable")
        session.save_model(path := Path(folder, "model.onnx"))
        session.configure(level="all", device="cuda")
        plain = ort.InferenceSession(path, providers=["CUDAExecutionProvider"])
        _step_through("ONNX Runtime", session, seconds(lambda: plain.run(None, feeds), 9))


def aten() -> None:
    task = _encoder().to("cuda")

    @torch.no_grad()
    def forward() -> Any:
        return task.model(**task.inputs).logits.cpu()

    with gdebug.debug(task.model, task.inputs, target="torch", device="cuda") as session:
        _step_through("ATen", session, seconds(forward, 9))


def recompute() -> None:
    for name, make, sizes in (
        ("BERT", bert, (12, 768, 32, 512)),
        ("GPT-2", gpt2, (12, 768, 16, 1024)),
        ("ResNet", resnet, (4, 256, 128, 224)),
    ):
        task = make(*sizes).to("cuda")
        training.compare(name, task)
        compare(name, task, (0.5, 0.1))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch finds none.")
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "onnxruntime", ort.__version__)
    for part in (onnx, aten, recompute):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()


if __name__ == "__main__":
    main()
