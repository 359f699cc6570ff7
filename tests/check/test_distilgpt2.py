"""distilgpt2 with a key-value cache, exported by tracing, which bakes in what `int()` reads."""

import pytest
import torch
import transformers

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]
PAST = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]


class WithCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation="eager"
        )
        self.length_of = lambda size: size

    def forward(self, input_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        new, old = input_ids.shape[1], past[0].shape[2]
        positions = torch.arange(new)[None] + self.length_of(old)
        is_later = torch.arange(old + new) > torch.arange(new)[:, None] + old
        mask = torch.zeros(1, 1, new, old + new).masked_fill(is_later, -1e9)
        result = self.model(input_ids, cache, attention_mask=mask, position_ids=positions)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def trace(model, inputs, path):
    axes = {"input_ids": {1: "new"}} | {name: {2: "old"} for name in PAST}
    outputs = ["logits", *(name.replace("past", "present") for name in PAST)]
    names = {"input_names": ["input_ids", *PAST], "output_names": outputs}
    torch.onnx.export(model, inputs, path, dynamo=False, dynamic_axes=axes, **names)
    return path


def test_a_baked_cache_length_is_caught_and_a_correct_export_passes(debug, tmp_path):
    model, ids = WithCache().eval(), torch.tensor([[464, 3139, 286, 4881, 318]])
    with torch.no_grad():
        inputs = ids[:, 3:], *model(ids[:, :3], *[torch.zeros(1, 12, 0, 64)] * 12)[1:]
    right = trace(model, inputs, tmp_path / "right.onnx")
    with debug(model, inputs, against=right) as session:
        report = session.check(steps=12)
        assert report.ok and len(report.rows) == 12 and not report.skipped
        assert "eager PyTorch" in report.headline
    model.length_of = int
    session = debug(right, inputs, against=trace(model, inputs, tmp_path / "baked.onnx"))
    report = session.check(steps=4)
    assert [row.ok for row in report.rows] == [True, False, False, False]
    session.configure(inputs=report.worst.inputs)
    node = session.blame().node
    assert (node.op, node.name) == ("Add", "/Add")
