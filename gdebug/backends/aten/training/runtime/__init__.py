"""Running a recompute plan inside a model's own forward pass.

`recompute.code()` hands out the text of `repeats`, `tape` and `installed`, and that of the parts
below where a plan needs them. So all those need only torch, touch torch's private names
themselves, and begin their own names with an underscore, to leave a notebook's names alone.
"""

from gdebug.backends.aten.training.runtime import compiled, distributed, randomness

__all__ = ["compiled", "distributed", "randomness"]
