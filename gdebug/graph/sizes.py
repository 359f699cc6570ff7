"""Sizes of dtypes, and the arithmetic of symbolic dimensions."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

Dim = int | str
UNKNOWN = "?"
"""A dimension about which nothing is known."""

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base**power if abs(base) < 1 << 63 and abs(power) <= 64 else None,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceiling": math.ceil,
    "ceil": math.ceil,
    "min": min,
    "max": max,
    "abs": abs,
    "mod": operator.mod,
    "pythonmod": operator.mod,
    "floordiv": operator.floordiv,
}


@lru_cache(maxsize=256)
def bits_of(dtype: str | None) -> int | None:
    """Bits in one element, or None for strings, sequences and unknown types."""
    if dtype == "bool":
        return 8
    found = re.match(r"(?:u?int|b?float|complex)(\d+)", dtype or "")
    return int(found[1]) if found else None


def is_float(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("float", "bfloat", "complex"))


def nbytes_of(dtype: str | None, sizes: Sequence[int] | None) -> int | None:
    bits = bits_of(dtype)
    return None if bits is None or sizes is None else (math.prod(sizes) * bits + 7) // 8


def evaluate(dim: Dim, dims: Mapping[str, int]) -> int | None:
    """The size of a dimension such as `2*seq + 1`, or None if `dims` does not settle it."""
    if isinstance(dim, int):
        return dim
    if dim in dims:
        return dims[dim]
    tree = _parse(dim)
    try:
        size = None if tree is None else _compute(tree, dims)
    except (KeyError, TypeError, ArithmeticError, RecursionError):
        return None
    return int(size) if size is not None and size >= 0 and size == int(size) else None


def concrete(shape: Sequence[Dim] | None, dims: Mapping[str, int]) -> tuple[int, ...] | None:
    if shape is None:
        return None
    sizes = tuple(size for dim in shape if (size := evaluate(dim, dims)) is not None)
    return sizes if len(sizes) == len(shape) else None


@lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr | None:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _compute(tree: ast.expr, dims: Mapping[str, int]) -> Any:
    match tree:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return dims[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_compute(operand, dims)
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_compute(left, dims), _compute(right, dims))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _FUNCTIONS[name.lower()](*(_compute(item, dims) for item in arguments))
    raise TypeError(type(tree).__name__)
