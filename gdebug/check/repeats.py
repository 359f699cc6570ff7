"""The axes along which a sweep had only copies of one slice, as from samples of one row."""

from collections.abc import Mapping

from gdebug.backend.capabilities import Inputs
from gdebug.backends.arrays import to_array
from gdebug.tensors.arrays import Array

_ALIKE = (
    'The inputs only repeat one slice along "{}", so a fault that mixes slices cannot show. '
    "Give a sample that has two different ones."
)


class Repeats:
    def __init__(self) -> None:
        self._has_varied: dict[str, bool] = {}

    def see(self, sizes: Mapping[str, int], inputs: Inputs) -> None:
        """Exports name their axes anew, so an axis is known by its size."""
        for name, size in sizes.items():
            if size > 1 and not self._has_varied.get(name):
                arrays = (to_array(it) for it in inputs.values.values() if hasattr(it, "shape"))
                if sized := [data for data in arrays if size in data.shape and data.size]:
                    self._has_varied[name] = any(_varies(data, size) for data in sized)

    def sentences(self) -> list[str]:
        return [_ALIKE.format(name) for name, has in self._has_varied.items() if not has]


def _varies(data: Array, size: int) -> bool:
    """Along each axis of that size."""
    slices = (data.swapaxes(0, at) for at, own in enumerate(data.shape) if own == size)
    return all(bool((each != each[:1]).any()) for each in slices)
