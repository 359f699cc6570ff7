import numpy as np
import torch

from tests.models import parse


def scaled(factor=2.0):
    text = "g (float[batch,4] x) => (float[batch,4] y) { y = Mul(x, k) }"
    return parse(text, k=np.full(4, factor, np.float32))


def clipped():
    """Like `scaled()`, but for elements above 3."""
    text = "g (float[batch,4] x) => (float[batch,4] y) { c = Min(x, top) y = Mul(c, k) }"
    return parse(text, k=np.full(4, 2, np.float32), top=np.float32(3))


def filled(value, batch=2):
    return np.full((batch, 4), value, np.float32)


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        y = x + self.last
        self.last.copy_(x)
        return y


class LongOnesDiffer(torch.nn.Module):
    def forward(self, x):
        return x.sin() * (2 if x.shape[1] > 16 else 1)


class TinyDecoder(torch.nn.Module):
    """With `baked`, it takes that for the length of its cache."""

    def __init__(self, baked=None):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = torch.nn.Embedding(11, 8), torch.nn.Embedding(32, 8)
        self.head, self.baked = torch.nn.Linear(8, 11), baked

    def forward(self, input_ids, attention_mask, past):
        start = past.shape[1] if self.baked is None else self.baked
        new = self.words(input_ids) + self.places(start + torch.arange(input_ids.shape[1]))
        present = torch.cat([past, new], 1)
        seen = (present * attention_mask[..., None]).mean(1, keepdim=True)
        return self.head(new + seen), present


def decoder_inputs(new=3, past=2):
    cache = torch.linspace(-1, 1, past * 8).reshape(1, past, 8)
    return torch.arange(new)[None], torch.ones(1, past + new, dtype=torch.int64), cache


def exported_decoder(baked=None):
    open_axis = {1: torch.export.Dim.DYNAMIC}
    return torch.onnx.export(
        TinyDecoder(baked).eval(), decoder_inputs(), dynamic_shapes=[open_axis] * 3, verbose=False
    ).model_proto
