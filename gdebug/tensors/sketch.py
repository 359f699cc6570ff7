"""A few numbers that stand for a whole tensor."""

from functools import cache

import numpy as np

from gdebug.tensors.arrays import CHUNK, Array, as_real, chunks

_BUCKETS = 128
_MASK = 1e30


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], CHUNK)


def sketch(array: Array) -> Array:
    """A count sketch: two are about as far apart as their tensors, whichever elements differ.

    NaN, Inf and mask values get small codes, so that they do not drown the rest.
    """
    sums = np.zeros(_BUCKETS)
    for at, piece in enumerate(chunks(array)):
        real = as_real(piece).astype(np.float64)
        real = np.where(np.abs(real) < _MASK, real, np.nan_to_num(np.sign(real) * 3, nan=5))
        signed = real * np.roll(_signs(), 7 * at)[: real.size]
        sums += np.pad(signed, (0, -real.size % _BUCKETS)).reshape(-1, _BUCKETS).sum(0)
    return sums
