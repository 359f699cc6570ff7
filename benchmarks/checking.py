"""30 sentences through MiniLM and its int8 copy, against a plain ONNX Runtime script.

Each is a program of its own, so imports, the worker process and loading all count.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.measure import show

_MINILM, _SENTENCES, _ROUNDS = "Xenova/all-MiniLM-L6-v2", 30, 3
_TEXT = (
    "A compiler may fold constants, fuse neighbouring operators and choose other layouts, and none "
    "of that should change what a network computes. Quantization is different: it trades accuracy "
    "for speed on purpose, and how much is lost depends on the data. One sentence may come through "
    "almost untouched while the next, with a rare word or an unusual length, loses much of its "
    "meaning. So a model has to be tried on many inputs before anyone ships it."
)
_PLAIN = """
import glob, json, sys, time, numpy as np, onnxruntime as ort
started = time.perf_counter()
first, second = (ort.InferenceSession(path) for path in sys.argv[1:])
errors = []
for file in sorted(glob.glob("*.npz")):
    inputs = dict(np.load(file))
    a, b = (session.run(None, inputs)[0] for session in (first, second))
    errors.append(float(np.linalg.norm(a - b) / np.linalg.norm(a)))
print(json.dumps([time.perf_counter() - started, errors]))
"""
_OURS = """
import json, sys, time, gdebug
with gdebug.debug(sys.argv[1], against=sys.argv[2], level="all") as session:
    started = time.perf_counter()
    errors = [row.error for row in session.check(".").rows]
    print(json.dumps([time.perf_counter() - started, errors]))
"""


def write_sentences(folder: Path) -> None:
    tokenizer, words = (
        Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json")),
        _TEXT.split(),
    )
    tokenizer.no_padding()
    for at, length in enumerate(np.linspace(2, len(words) - 8, _SENTENCES, dtype=int)):
        ids = np.array([tokenizer.encode(" ".join(words[at % 8 :][:length])).ids])
        np.savez(
            folder / f"{at:02}.npz",
            input_ids=ids,
            attention_mask=np.ones_like(ids),
            token_type_ids=np.zeros_like(ids),
        )


def run(program: str, models: list[str], folder: Path) -> tuple[Any, ...]:
    """Its seconds on the clock and of CPU, the seconds that it timed itself, and the errors."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, used = time.perf_counter(), cpu()
    printed = subprocess.check_output([sys.executable, "-c", program, *models], cwd=folder)
    return time.perf_counter() - started, cpu() - used, *json.loads(printed)


def main() -> None:
    models = [
        hf_hub_download(_MINILM, f"onnx/{name}.onnx") for name in ("model", "model_quantized")
    ]
    with tempfile.TemporaryDirectory() as scratch:
        write_sentences(folder := Path(scratch))
        rounds = [[run(each, models, folder) for each in (_OURS, _PLAIN)] for _ in range(_ROUNDS)]
    ours, plain = zip(*rounds, strict=True)
    for at, what in enumerate(
        ("whole program", "its CPU time", "check() against loading and running")
    ):
        medians = [statistics.median(result[at] for result in side) for side in (ours, plain)]
        show(f"{_SENTENCES} sentences, {what}", medians[0], medians[1], 2)
    gap = np.abs(np.subtract(ours[0][3], plain[0][3])).max()
    print(f"Errors from {min(plain[0][3]):.3g} to {max(plain[0][3]):.3g}; ours differ by {gap:.1g}")


if __name__ == "__main__":
    main()
