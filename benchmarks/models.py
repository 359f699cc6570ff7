"""The pretrained models that the benchmarks and the slower tests use."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

REPOSITORIES = {
    "bert": "google-bert/bert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
}


def example_inputs(name: str) -> dict[str, Any]:
    random = np.random.default_rng(0)
    if name in ("vit", "resnet"):
        return {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32)}
    tokens = {"input_ids": random.integers(1000, 20_000, (1, 128))}
    return tokens | ({"attention_mask": np.ones((1, 128), np.int64)} if name == "bert" else {})


def pretrained(name: str) -> Any:
    import transformers

    return transformers.AutoModel.from_pretrained(REPOSITORIES[name])


def exported(name: str) -> Path:
    """The unoptimized export, made once and kept in the temporary folder."""
    path = Path(tempfile.gettempdir(), "exports-for-gdebug-benchmarks", f"{name}.onnx")
    if not path.exists():
        import torch

        model = pretrained(name).eval()
        model.config.use_cache = False
        inputs = {key: torch.tensor(data) for key, data in example_inputs(name).items()}
        program = torch.onnx.export(model, kwargs=inputs, optimize=False, verbose=False)
        assert program is not None
        path.parent.mkdir(exist_ok=True)
        program.save(path, external_data=True)
    return path
