"""The inputs of a decoder with a key-value cache, whose sizes and values depend on each other.

With `past` tokens in the cache and `new` ones to read, the mask covers `past + new`, and
positions begin at `past`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from gdebug.backends.onnx.model import protos
from gdebug.graph.sizes import Dim, is_float

Shapes = dict[str, list[int]]
Axes = Mapping[str, tuple[Dim, ...]]
_CACHE = re.compile(r"past|cache|pkv|(?<![a-z])kv", re.IGNORECASE)
_OF_ENCODER = re.compile(r"encoder|cross|memory", re.IGNORECASE)
_TOKENS = re.compile(r"input_ids|tokens|inputs?_embeds|^ids$", re.IGNORECASE)


def cache_axes(model: ModelProto) -> dict[str, int]:
    """The inputs that hold keys and values of earlier tokens, and the axis that counts those."""
    stored, outputs = protos.stored_names(model.graph), {v.name for v in model.graph.output}
    shapes = {}
    for value in model.graph.input:
        dtype, shape = protos.read_type(value.type)
        if value.name not in stored and is_float(dtype) and shape and len(shape) >= 3:
            shapes[value.name] = shape
    found = {}
    for name, shape in shapes.items():
        if _CACHE.search(name) and "mask" not in name.lower():
            free = [axis for axis, dim in enumerate(shape) if isinstance(dim, str)]
            told = [axis for axis in free if re.search("past|seq|len", str(shape[axis]))]
            usual = len(shape) - 2
            found[name] = told[-1] if told else usual if usual in free else max([0, *free]) or usual
    for node in model.graph.node if shapes.keys() - found.keys() else ():
        if node.op_type == "Concat" and node.input[0] in shapes and node.output[0] in outputs:
            shape = shapes[node.input[0]]
            axis = node.attribute[0].i % len(shape)
            if axis and isinstance(shape[axis], str) and len(node.input) == 2:
                found[node.input[0]] = axis
    return found


@dataclass(frozen=True)
class Decoder:
    axes: Axes
    caches: Mapping[str, int]
    tokens: str
    masks: tuple[str, ...]
    encoder_axes: Mapping[str, int]
    """The inputs that are as long as the encoder's sequence."""

    @property
    def new_axis(self) -> int:
        return min(1, len(self.axes[self.tokens]) - 1)

    def preferred_sizes(self) -> dict[str, int]:
        """A mask of `past + 1` was exported for one token at a time."""
        new = self.axes[self.tokens][self.new_axis]
        is_single = any(re.search(r"\+ *1$", str(self.axes[mask][-1])) for mask in self.masks)
        return {new: 1} if is_single and isinstance(new, str) else {}

    def agree(self, shapes: Shapes, chosen: Collection[str]) -> None:
        """Change the open sizes that do not fit. Those that the user chose are changed last."""

        def settled_first(places: Mapping[str, int]) -> list[tuple[str, int]]:
            return sorted(places.items(), key=lambda place: firmness(*place), reverse=True)

        def firmness(name: str, axis: int) -> int:
            dim = self.axes[name][axis]
            return 2 if isinstance(dim, int) else dim in chosen

        def fit(places: Mapping[str, int], size: int) -> None:
            for name, axis in places.items():
                if firmness(name, axis) < 2:
                    shapes[name][axis] = size

        new, (cache, axis) = shapes[self.tokens][self.new_axis], settled_first(self.caches)[0]
        past, totals = shapes[cache][axis], dict.fromkeys(self.masks, -1)
        for mask, _ in settled_first(totals)[:1]:
            is_shared = self.axes[mask][-1] == self.axes[self.tokens][self.new_axis]
            if firmness(mask, -1) > firmness(cache, axis) and not is_shared:
                past = max(shapes[mask][-1] - new, 0)
        fit(self.caches, past)
        fit(totals, past + new)
        fit({n: -1 for n, dims in self.axes.items() if dims and _is_positions(n)}, new)
        fit({n: -2 for n in self.masks if len(self.axes[n]) > 2}, new)
        batched = (self.tokens, *self.masks, *self.caches, *filter(_is_positions, self.axes))
        rows = {n: 0 for n in batched if self.axes[n][1:] and isinstance(self.axes[n][0], str)}
        for places in (self.encoder_axes, {n: 0 for n in rows if self.caches.get(n) != 0}):
            for name, axis in settled_first(places)[:1]:
                fit(places, shapes[name][axis])

    def values(self, shapes: Shapes) -> dict[str, Any]:
        """The inputs that follow from the sizes, each to be broadcast to its shape."""
        cache, axis = next(iter(self.caches.items()))
        past, new = shapes[cache][axis], shapes[self.tokens][self.new_axis]
        if isinstance(self.axes[cache][axis], int) and any(
            shapes[mask][-1] == past for mask in self.masks
        ):
            past = max(past - new, 0)  # a cache of fixed size, which the new tokens fill up
        counts = {"seqlens_k": past + new - 1, "total_seq": past + new, "past_seq": past}
        found: dict[str, Any] = {}
        for name, shape in shapes.items():
            if _is_positions(name) and shape[-1:] in ([new], [1], []):
                found[name] = past + np.arange(shape[-1]) if shape else past
            elif "use_cache" in name:
                found[name] = past > 0
            elif len(shape) < 2:
                found.update((name, count) for key, count in counts.items() if key in name)
        return found


def _is_positions(name: str) -> bool:
    return bool(re.search(r"position(_ids|s)?$|^pos_ids$|input_pos$", name.lower()))


def find_decoder(model: ModelProto, axes: Axes) -> Decoder | None:
    everything = cache_axes(model)
    caches = {name: axis for name, axis in everything.items() if not _OF_ENCODER.search(name)}
    others = [name for name, shape in axes.items() if shape and name not in everything]
    own = [name for name in others if not _OF_ENCODER.search(name)]
    if any("decoder" in name for name in own):  # the encoder is in the same graph
        own = [name for name in own if "decoder" in name or _is_positions(name)]
    masks = tuple(name for name in own if "mask" in name.lower())
    read = [name for name in own if name not in masks and not _is_positions(name)]
    tokens = next((name for name in read if _TOKENS.search(name)), read[0] if read else None)
    if not caches or tokens is None:
        return None
    encoder = {name: 1 for name in others if _OF_ENCODER.search(name) and len(axes[name]) in (2, 3)}
    encoder |= {name: axis for name, axis in everything.items() if name not in caches}
    return Decoder(axes, caches, tokens, masks, encoder)
