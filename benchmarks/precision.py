"""`tune` on all-MiniLM-L6-v2 in int8, and on t5-small's encoder in fp16.

The search sees every other sentence, and is judged on the rest: by plain ONNX Runtime on one
thread, and for float16 by onnx.reference. `python -m benchmarks.precision int8` runs one half.
"""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

import gdebug
from benchmarks.measure import seconds, show

Inputs = Mapping[str, Any]
_MINILM, _T5 = "Xenova/all-MiniLM-L6-v2", "google-t5/t5-small"
_MARGIN = 0.9
"""Of the limit, since other sentences are further off than the worst that the search saw."""
_ROUNDS = 7


def sentences(repository: str, *more: str) -> tuple[list[Inputs], list[Inputs]]:
    """Those to tune on, and those held out. `more` are inputs of zeros."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    found: list[Inputs] = []
    for line in Path(__file__).with_name("sentences.txt").read_text().splitlines():
        ids = np.array([tokenizer.encode(line).ids])
        zeros = dict.fromkeys(more, np.zeros_like(ids))
        found.append({"input_ids": ids, "attention_mask": np.ones_like(ids), **zeros})
    return found[::2], found[1::2]


def one_thread(model: Path | str) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(model, options)


def errors(wide: Any, narrow: Any, samples: Sequence[Inputs]) -> list[float]:
    pairs = ((wide.run(None, each)[0], narrow.run(None, each)[0]) for each in samples)
    return [float(np.linalg.norm(b - a) / np.linalg.norm(a)) for a, b in pairs]


def tuned(
    model: Path | str, samples: Sequence[Inputs], target: Path, **asked: Any
) -> gdebug.Tuning:
    with gdebug.debug(model, samples[0], precision=asked.pop("precision")) as session:
        started = time.perf_counter()
        found = session.tune(samples, **asked)
        print(f"{found}\n{found.trials} trials in {time.perf_counter() - started:.0f} s")
        session.save_model(target, graph="precision")
    return found


def int8(folder: Path) -> None:
    model = hf_hub_download(_MINILM, "onnx/model.onnx")
    seen, unseen = sentences(_MINILM, "token_type_ids")
    quantize_dynamic(onnx.load(model), folder / "default.onnx")
    wide, default = one_thread(model), one_thread(folder / "default.onnx")
    limit = _MARGIN * max(errors(wide, default, seen)) / 2
    tuned(model, seen, folder / "tuned.onnx", precision="int8", limit=limit)
    ours = one_thread(folder / "tuned.onnx")
    for name, samples in (("seen", seen), ("held-out", unseen)):
        mine, theirs = (errors(wide, session, samples) for session in (ours, default))
        show(f"MiniLM, worst error on {name} sentences", max(mine), max(theirs), 0.5, "")
        show(f"MiniLM, mean error on {name} sentences", sum(mine) / 32, sum(theirs) / 32, 0.5, "")

    def timed(session: Any) -> list[float]:
        return [seconds(lambda: session.run(None, each)) for each in unseen]  # noqa: B023

    rounds = np.array([list(map(timed, (wide, default, ours))) for _ in range(_ROUNDS)])
    float_time, default_time, our_time = rounds.min(0).sum(1)
    show("MiniLM, the default quantizer against float32", default_time, float_time, None)
    show("MiniLM, tuned against float32", our_time, float_time, None)
    show("MiniLM, gain in time given up", our_time - default_time, float_time - default_time, 0.5)


def t5_encoder() -> Path:
    """Exported once, and kept in the temporary folder."""
    path = Path(tempfile.gettempdir(), "exports-for-gdebug-benchmarks", "t5-encoder.onnx")
    if not path.exists():
        import torch
        import transformers

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                kind = transformers.T5EncoderModel
                self.model = kind.from_pretrained(_T5, attn_implementation="eager")

            def forward(self, input_ids: Any, attention_mask: Any) -> Any:
                return self.model(input_ids, attention_mask).last_hidden_state

        names, ids = ["input_ids", "attention_mask"], torch.arange(3, 15)[None]
        path.parent.mkdir(exist_ok=True)
        torch.onnx.export(
            Encoder().eval(),
            (ids, torch.ones_like(ids)),
            path,
            dynamo=False,
            input_names=names,
            dynamic_axes={name: {0: "batch", 1: "seq"} for name in names},
            opset_version=17,
        )
    return path


def fp16(folder: Path) -> None:
    model, (seen, unseen) = t5_encoder(), sentences(_T5)
    found = tuned(model, seen[:16], folder / "half.onnx", precision="fp16", limit=0.01)
    half, names = (
        onnx.load(folder / "half.onnx"),
        {node.name for node in onnx.load(model).graph.node},
    )
    types = {value.name: value.type.tensor_type.elem_type for value in half.graph.value_info}
    wide = sum(
        node.name in names and onnx.TensorProto.FLOAT in map(types.get, node.output)
        for node in half.graph.node
    )
    print(f"{len(found.overflows)} values do not fit, and {len(found.block)} nodes are blocked")
    show("t5-small, nodes in float32", wide, 91, 1, "nodes")
    with np.errstate(all="ignore"):  # its masks, and the logarithm of a distance of 0
        worst = max(errors(one_thread(model), ReferenceEvaluator(half), unseen[::4]))
    show("t5-small, worst held-out error in true float16", worst, 0.01, 1, "")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for half in (int8, fp16):
            if half.__name__ in (sys.argv[1:] or [half.__name__]):
                half(Path(folder))


if __name__ == "__main__":
    main()
