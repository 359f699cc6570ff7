"""MiniLM, exported by dynamo with SDPA, through both fusion stages. Plain sessions are the judge.

With `--search`, it runs `choose_faster()` too.
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

import gdebug
from benchmarks.measure import seconds

_NAMES = ("input_ids", "attention_mask")


def exported_minilm() -> Path:
    """Made once, and kept in the temporary folder."""
    path = Path(tempfile.gettempdir(), "exports-for-gdebug-benchmarks", "minilm-sdpa.onnx")
    if not path.exists():
        import torch
        import transformers

        name = "sentence-transformers/all-MiniLM-L6-v2"
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa").eval()
        example = {key: torch.tensor(data) for key, data in padded_batch(12).items()}
        axes = {key: {0: "batch", 1: "seq"} for key in _NAMES}
        program = torch.onnx.export(model, kwargs=example, dynamic_shapes=axes, verbose=False)
        assert program is not None
        path.parent.mkdir(exist_ok=True)
        program.save(path)
    return path


def padded_batch(tokens: int) -> dict[str, Any]:
    """Two rows, the second of which is half padding."""
    mask = np.ones((2, tokens), np.int64)
    mask[1, tokens // 2 :] = 0
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, tokens))
    return dict(zip(_NAMES, (ids * mask, mask), strict=True))


def _session(path: Path) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


def _ratio(new: Any, old: Any, inputs: dict[str, Any]) -> str:
    def timed(session: Any) -> float:
        return seconds(lambda: session.run(None, inputs))

    low, middle, high = statistics.quantiles([timed(new) / timed(old) for _ in range(21)])
    return f"{middle:.2f}× ({low:.2f} to {high:.2f})"


def main() -> None:
    path, inputs = exported_minilm(), padded_batch(16)
    expected: Any = ReferenceEvaluator(str(path)).run(None, inputs)
    plain = _session(path)
    with gdebug.debug(path, inputs) as s, tempfile.TemporaryDirectory() as folder:
        for stage, fusion in (
            ("transformers", "FusionAttention"),
            ("ort_fusions", "fuse_attention"),
        ):
            s.passes.reset()
            s.passes.enable(stage)
            started = time.perf_counter()
            s.save_model(fused := Path(folder, f"{stage}.onnx"), graph=stage)
            took, session = time.perf_counter() - started, _session(fused)
            ops = Counter(node.op_type for node in onnx.load(fused).graph.node)
            error = np.linalg.norm(session.run(None, inputs)[0] - expected[0])
            print(f"{stage}: {ops['Attention']} Attention nodes, made and saved in {took:.1f} s")
            print(f"  error against onnx.reference: {error / np.linalg.norm(expected[0]):.1e}")
            for tokens in (16, 128):
                print(
                    f"  time at 2 × {tokens} tokens: {_ratio(session, plain, padded_batch(tokens))}"
                )
            for miss in s.passes[fusion].why_not:
                print(f"  {fusion}: {miss}, and {len(miss.others)} alike")
        if "--search" in sys.argv:
            s.passes.reset()
            s.configure(inputs=padded_batch(64))
            started = time.perf_counter()
            print(s.choose_faster(), f"It took {time.perf_counter() - started:.0f} s.", sep="\n")


if __name__ == "__main__":
    main()
