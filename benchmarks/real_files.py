"""Published files and fresh exports, each put through every tool.

python -m benchmarks.real_files [NAME ...]
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers
from huggingface_hub import hf_hub_download

import gdebug

_FREE = torch.export.Dim.DYNAMIC


def _published(repository: str, file: str, _path: Path) -> Path:
    return Path(hf_hub_download(repository, file))


def _export(path: Path, model: Any, inputs: dict[str, Any], axes: Any, **options: Any) -> Path:
    options |= {"dynamic_shapes": axes, "optimize": False, "verbose": False}
    torch.onnx.export(model.eval(), (), path, kwargs=inputs, **options)
    return path


def _bart(path: Path) -> Path:
    model = transformers.AutoModel.from_pretrained("facebook/bart-large-mnli", use_cache=False)
    lengths = {"input_ids": 9, "attention_mask": 9, "decoder_input_ids": 5}
    inputs = {name: torch.ones(2, length, dtype=torch.long) for name, length in lengths.items()}
    return _export(path, model, inputs, {name: {0: _FREE, 1: _FREE} for name in inputs})


def _wav2vec2(path: Path) -> Path:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return _export(path, model, {"input_values": torch.randn(1, 16_000)}, ({1: "samples"},))


class _WithCache(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, attention_mask, position_ids, cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def _smollm2(path: Path) -> Path:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    lengths = {"input_ids": 3, "attention_mask": 8, "position_ids": 3}
    inputs = {name: torch.ones(2, length, dtype=torch.long) for name, length in lengths.items()}
    past = [f"past_key_values.{at}.{part}" for at in range(30) for part in ("key", "value")]
    return _export(
        path,
        _WithCache(model),
        {**inputs, "past": [torch.randn(2, 3, 5, 64) for _ in past]},
        (*({0: _FREE, 1: _FREE} for _ in inputs), [{0: _FREE, 2: _FREE} for _ in past]),
        input_names=[*inputs, *past],
    )


_MINILM, _KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FILES: dict[str, Callable[[Path], Path]] = {
    "minilm": partial(_published, _MINILM, "onnx/model.onnx"),
    "minilm-quantized": partial(_published, _MINILM, "onnx/model_quantized.onnx"),
    "piper": partial(_published, "rhasspy/piper-voices", _VOICE),
    "kokoro": partial(_published, _KOKORO, "onnx/model.onnx"),
    "kokoro-quantized": partial(_published, _KOKORO, "onnx/model_quantized.onnx"),
    "bart": _bart,
    "wav2vec2": _wav2vec2,
    "smollm2": _smollm2,
}


def _plain(path: Path, inputs: dict[str, Any], level: str) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    return ort.InferenceSession(path, options).run(None, inputs)[0]


def _error(found: Any, expected: Any) -> str:
    if found.shape != expected.shape:
        return "another shape"
    return f"{np.abs(found - expected).max() / np.abs(expected).max():.1g}"


def examine(name: str, path: Path) -> None:
    # Piper draws the durations of its phonemes, unless its two noise scales are 0.
    quiet = {"input": [list(range(16))], "input_lengths": [16], "scales": [0, 1, 0]}
    with gdebug.debug(path, quiet if name == "piper" else None) as session:
        run = session.run().resume()
        inputs = {key: run.value(key) for key in session.exported.inputs}
        optimized, raw = (_plain(path, inputs, f"ORT_{on}_ALL") for on in ("ENABLE", "DISABLE"))
        stepped = run.outputs[session.exported.outputs[0]]
        print(
            f"{name}: {len(session.exported.nodes):,} → {len(session.optimized.nodes):,} nodes;",
            f"stepped against plain: {_error(stepped, optimized)};",
            f"plain, optimized against not: {_error(optimized, raw)};",
            f"compare: {session.compare().first_bad or 'agrees'};",
            f"peak {session.memory().peak_bytes:,} bytes",
            flush=True,
        )


def main() -> None:
    for name in sys.argv[1:] or FILES:
        with tempfile.TemporaryDirectory() as folder:
            examine(name, FILES[name](Path(folder, "model.onnx")))


if __name__ == "__main__":
    main()
