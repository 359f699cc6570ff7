"""The sizes of forward values in terms of the input sizes, found by recording at other sizes."""

import math
from collections.abc import Mapping
from fractions import Fraction
from itertools import product

import torch

from gdebug.backends.aten.training.joint import Setup, Way, record
from gdebug.backends.aten.training.keys import bytes_by_key
from gdebug.backends.pytorch.axes import resized, usual_dims
from gdebug.backends.pytorch.modules import Call
from gdebug.errors import Cancelled
from gdebug.graph.model import Graph

_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31)
_HIGHEST_POWER = 3


def formulas(
    module: torch.nn.Module,
    call: Call,
    setup: Setup,
    way: Way,
    dims: Mapping[str, int],
    graph: Graph,
) -> dict[str, str]:
    """Such as `batch × seq² × 48`. A size that is no such product is left out."""
    assert graph.training is not None
    sizes = usual_dims(call) if not dims else dict(dims)
    while sizes and way is not Way.REAL:
        primes = (p for p in _PRIMES if all(size % p for size in sizes.values()))
        other = dict(zip(sizes, primes, strict=False))
        try:
            joint = record(module, resized(call, other, like=sizes), setup, way, backward=False)
        except Cancelled:
            raise
        except Exception:  # the model takes only one size along that axis
            sizes.popitem()
            continue
        then, found = bytes_by_key(joint.captured.module.graph), {}
        for name, key in graph.training.keys.items():
            if key in then and (now := graph.values[name].nbytes):
                found[name] = _solve(now, then[key], sizes, other)
        return {name: text for name, text in found.items() if text}
    return {}


def _solve(now: int, then: int, sizes: Mapping[str, int], other: Mapping[str, int]) -> str:
    for powers in product(range(_HIGHEST_POWER + 1), repeat=len(other)):
        terms = dict(zip(other, powers, strict=True))
        factor = Fraction(now, math.prod(sizes[name] ** power for name, power in terms.items()))
        if factor * math.prod(other[name] ** power for name, power in terms.items()) == then:
            shown = [name + ("", "", "²", "³")[power] for name, power in terms.items() if power]
            return " × ".join([*shown, str(factor)])
    return ""
