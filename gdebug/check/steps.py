"""What one call hands to the next: buffers, a key-value cache or other state, and the next token.

Graphs do not state which output feeds which input, so that is told from names, shapes and content.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from types import MappingProxyType
from typing import Any

import numpy as np

from gdebug.backend.reference import is_written, written_to
from gdebug.graph.sizes import is_float
from gdebug.tables import quoted_few
from gdebug.tensors.arrays import Array, as_real, dtype_name

Arrays = Mapping[str, Any]
_STATE = re.compile(
    r"past|cache|pkv|state|memory|^mems?|(?<![a-z])(kv|[hc]x?|hidden|cell)(?![a-z])"
)
_HALVES = [
    re.compile(rf"(?<![a-z]){word}(?![a-z])") for word in ("(h[xnt]?|hidden)", "(c[xnt]?|cell)")
]
"""Of an LSTM's state, which have one shape."""
_TENSE = re.compile(r"past(_key_values?)?|present|prev(ious)?|new|next|old|out(put)?|in(put)?|\W|_")
_OF_ENCODER = re.compile(r"encoder|cross")
_TOKENS = re.compile(r"input_ids|tokens?$|(^|_)ids$|^idx$")
_POSITIONS = re.compile(r"position|^pos(_ids)?$|_pos$|offset|past_(seq\w*|len\w*)|cache_len")
_TOTALS = re.compile(r"seqlens_k|total_seq")
_GUESSED = (
    "Neither names nor content tell which output feeds each of {}, so they were paired in order. "
    "If that is wrong, the steps are not the model's. Name them alike, as h_in and h_out."
)
_OVERRULED = (
    "The model writes to {} in place, and an output that differs from that write is fed into it. "
    "Steps that keep the write were not checked."
)


class Carry:
    """Worked out from the reference's first call."""

    def __init__(
        self, inputs: Arrays, outputs: Arrays, lost: Arrays = MappingProxyType({})
    ) -> None:
        """`lost` has what the reference left in inputs, and the graph does not."""
        arrays = {n: a for n, a in inputs.items() if isinstance(a, np.ndarray)}
        results = {
            n: a for n, a in outputs.items() if isinstance(a, np.ndarray) and not is_written(n)
        }
        self.pairs, self._guessed = _pair(arrays, results)
        """input → the output that it takes next"""
        left = {**lost, **_writes(outputs)}
        self._overruled = []
        for name, output in list(self.pairs.items()):
            if name in left and not np.array_equal(left[name], results[output]):
                if output == next(iter(results)):  # its result is then no state
                    del self.pairs[name]
                else:
                    self._overruled.append(name)
        self._first, self._outputs = next(iter(inputs), None), list(outputs)
        rest = {n: a for n, a in arrays.items() if n not in self.pairs}
        own = [n for n in rest if not _OF_ENCODER.search(n.lower())]
        self._own = [n for n in own if "decoder" in n or _is_positions(n)]
        self._own = self._own if any("decoder" in n for n in own) else own
        ids = [n for n in self._own if rest[n].dtype.kind in "iu" and rest[n].ndim in (1, 2)]
        ids = [n for n in ids if "mask" not in n.lower() and not _is_positions(n)]
        self._tokens = next((n for n in ids if _TOKENS.search(n.lower())), ids[0] if ids else None)
        scores = [n for n, a in results.items() if n not in self.pairs.values() and _is_real(a)]
        self._logits = next((n for n in scores if "logits" in n), scores[0] if scores else None)
        has_state = bool(self.pairs) or any(map(is_written, outputs))
        self._is_decoder = bool(self._tokens and self._logits and has_state)

    def follow(self, outputs: Sequence[str]) -> None:
        """Go on with another export, which has other names for the same outputs."""
        names = dict(zip(self._outputs, outputs, strict=False))
        self.pairs = {name: names.get(output, output) for name, output in self.pairs.items()}
        self._logits, self._outputs = self._logits and names.get(self._logits), list(outputs)

    @property
    def words(self) -> str:
        """What is fed back, or '' if nothing is."""
        pairs = [f'"{output}" into "{name}"' for name, output in self.pairs.items()]
        listed = ", ".join(pairs[:2]) + (f" and {len(pairs) - 2} more" if pairs[2:] else "")
        token = self._is_decoder and f'the reference\'s next token into "{self._tokens}"'
        fed = ", and ".join(part for part in (listed, token) if part)
        return fed and f"Each step feeds {fed}."

    @property
    def doubts(self) -> list[str]:
        """A sentence for each way in which the model's own steps may be others."""
        found = {_GUESSED: self._guessed, _OVERRULED: self._overruled}
        return [text.format(quoted_few(names)) for text, names in found.items() if names]

    def state(self, outputs: Arrays) -> dict[str, Any]:
        """What one side takes from its own last call. Its first input is data, and no state."""
        fed = {name: outputs.get(output) for name, output in self.pairs.items()}
        state = {name: data for name, data in _writes(outputs).items() if name != self._first}
        return state | {name: data for name, data in fed.items() if data is not None and data.size}

    def shared(self, inputs: Arrays, outputs: Arrays) -> dict[str, Any]:
        """What all sides take from the reference's last call: the token, its mask and position."""
        grown = [_growth(inputs[name], outputs[output]) for name, output in self.pairs.items()]
        past, added = next((growth for growth in grown if growth), (None, 0))
        if not self._is_decoder and past is None:
            return {}
        following: dict[str, Any] = {}
        read = new = added
        if self._is_decoder and self._tokens and self._logits:
            tokens, best = inputs[self._tokens], as_real(outputs[self._logits]).argmax(-1)
            read, new = tokens.shape[-1], 1
            last = best[..., -1] if best.ndim == tokens.ndim else best
            if last.size != tokens.size // max(read, 1):
                return {}
            following[self._tokens] = last.reshape(*tokens.shape[:-1], 1).astype(tokens.dtype)
        for name in (name for name in self._own if name not in following):
            if (data := _advanced(name.lower(), inputs[name], past, read, new)) is not None:
                following[name] = np.asarray(data, inputs[name].dtype)
        return following


def _writes(outputs: Arrays) -> dict[str, Any]:
    return {written_to(key): data for key, data in outputs.items() if is_written(key)}


def _advanced(name: str, data: Array, past: int | None, read: int, new: int) -> Any:
    """An input for `new` tokens, after a call that read `read` of them behind `past` others."""
    if "use_cache" in name:
        return np.ones_like(data)
    if _TOTALS.search(name):
        return data + new
    if _is_positions(name):
        is_each = data.ndim and data.shape[-1] == read and "len" not in name
        return data[..., -1:] + 1 + np.arange(new) if is_each else data + read
    if not data.ndim or (_is_real(data) and "mask" not in name):
        return None
    if "mask" in name and past is not None and data.shape[-1] == past + read:
        row = data[..., -1:, :].repeat(new, -2) if data.ndim > 2 else data
        return np.concatenate([row, row.max(-1, keepdims=True).repeat(new, -1)], -1)
    if "mask" in name and data.shape[-1] > read and past is None:  # of a cache of fixed size
        is_on = data == data.max()
        after = data.shape[-1] - is_on[..., ::-1].argmax(-1)[..., None]
        places = np.arange(data.shape[-1])
        return np.where((places >= after) & (places < after + new), data.max(), data)
    return data[..., -1:].repeat(new, -1) if data.shape[-1] == read else None


def _is_positions(name: str) -> bool:
    return bool(_POSITIONS.search(name.lower()))


def _is_real(array: Array) -> bool:
    return is_float(dtype_name(array))


def _grown_axis(old: Array, new: Array) -> int | None:
    if old.ndim != new.ndim:
        return None
    axes = [at for at in range(old.ndim) if old.shape[at] != new.shape[at]]
    return axes[0] if len(axes) == 1 and new.shape[axes[0]] > old.shape[axes[0]] else None


def _growth(old: Array, new: Array) -> tuple[int, int] | None:
    """How many tokens a cache held, and how many it gained."""
    axis = _grown_axis(old, new)
    return None if axis is None else (old.shape[axis], new.shape[axis] - old.shape[axis])


def _extends(old: Array, new: Array) -> bool:
    if _grown_axis(old, new) is None:
        return False
    start = new[tuple(map(slice, old.shape))]
    return bool(np.allclose(as_real(start), as_real(old), rtol=1e-2, atol=1e-6, equal_nan=True))


def _pair(
    inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> tuple[dict[str, str], list[str]]:
    """By name, else an output that extends the input, else state of the same shape. A model's
    result comes first and its state last, so both are searched from the end. With the pairs come
    the inputs whose outputs could change places."""
    first = next(iter(inputs), None)

    def fits(name: str, output: str) -> bool:
        old, new = inputs[name], outputs[output]
        is_alike = old.shape == new.shape or _grown_axis(old, new) is not None
        return _is_real(old) == _is_real(new) and (is_alike or not new.size)

    def is_named(name: str, output: str) -> bool:
        stems = [_TENSE.sub("", each.lower()) for each in (name, output)]
        return stems[0] == stems[1] and (is_state(name) or (bool(stems[0]) and name != first))

    def is_state(name: str) -> bool:
        return bool(_STATE.search(name.lower())) and "mask" not in name.lower()

    def is_same_half(name: str, output: str) -> bool:
        halves = [[bool(half.search(it.lower())) for half in _HALVES] for it in (name, output)]
        return has_its_shape(name, output) and sum(halves[0]) == 1 and halves[0] == halves[1]

    def extends(name: str, output: str) -> bool:
        return _is_real(inputs[name]) and name != first and _extends(inputs[name], outputs[output])

    def has_its_shape(name: str, output: str) -> bool:
        is_own = is_state(name) and name != first and not _OF_ENCODER.search(name.lower())
        return is_own and _is_real(inputs[name]) and bool(outputs[output].size)

    pairs: dict[str, str] = {}
    guessed: set[str] = set()
    for rule in (is_named, extends, is_same_half, has_its_shape):
        waiting = [name for name in reversed(list(inputs)) if name not in pairs]
        for name in waiting:
            free = (o for o in reversed(list(outputs)) if o not in pairs.values())
            if output := next((o for o in free if fits(name, o) and rule(name, o)), None):
                pairs[name] = output
        new = [name for name in waiting if name in pairs and rule is not is_named]
        rivals = ((name, pairs[other]) for name, other in permutations(new, 2))
        guessed.update(name for name, output in rivals if fits(name, output) and rule(name, output))
    return {n: pairs[n] for n in inputs if n in pairs}, [n for n in inputs if n in guessed]
