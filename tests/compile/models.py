import re

import torch
from torch import nn
from torch._inductor.utils import run_and_get_code


class Block(nn.Module):
    """It has a pattern, a fusion, a write to an input, a break and a concatenation."""

    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x, counter):
        h = self.norm(self.project(x)).relu()
        counter.add_(1)
        q = h.view(2, 2, 4, 8)
        h = ((q @ q.transpose(-2, -1) / 3.0).softmax(-1) @ q).reshape(8, 16)
        if h.sum() > 0:
            h = h.sin() * 2
        return torch.cat([self.project(h), h.cos()], 1).sum(1), h.t()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def example(seed=0):
    return normal(8, 16, seed=seed), torch.zeros(3)


def stock(model, inputs, **options):
    return with_calls(lambda: torch.compile(model, **options)(*inputs))


def with_calls(work):
    """The outputs of a call of a plain torch.compile, and the calls in its generated code."""
    with torch.no_grad():
        outputs, codes = run_and_get_code(work)
    bodies = [code[code.index("def call(") :].partition("\nrunner")[0] for code in codes]
    call = r"^ +(?:buf\d+ = )?((?:cpp_|triton_|extern_kernels\.|torch\.ops\.)[\w.]+?)(?:\.run)?\("
    return outputs, [name for body in bodies for name in re.findall(call, body, re.MULTILINE)]


def calls_of(graph):
    return [node.op for node in graph.nodes if node.op not in ("graph break", "Python")]
