"""What must be seen of a model's calls before they become ops."""

from collections.abc import Sequence
from typing import Any

from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.reference import Unfused

_DECOMPOSED = (
    "dropout",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "batch_norm",
    "instance_norm",
)
"""Torch's Python forms of these keep a boolean mask, and state their writes. Its other Python
forms are not used: those of the recurrent layers lose their dropout."""
_ESCAPES = ("tolist", "numpy", "__array__")


class Calls(Unfused):
    def __init__(self) -> None:
        self.escapes: set[str] = set()
        """The calls by which data left a tensor without an op."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DECOMPOSED and not (name == "dropout" and _drops_nothing(*args, **kwargs)):
            with private.python_forms():
                return func(*args, **kwargs)
        if name in _ESCAPES:
            self.escapes.add(name)
        return super().__torch_function__(func, types, args, kwargs)


def _drops_nothing(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> bool:
    """Eager mode then returns the input itself, where the Python form would copy it."""
    return p == 0 or not (training and train)
