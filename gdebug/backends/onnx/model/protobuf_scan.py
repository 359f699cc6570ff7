"""Taking the weights out of a serialized model without reading them.

protobuf's own parser would hold the file twice, and stops at 2 GiB.
"""

from collections.abc import Iterator
from mmap import mmap

from gdebug.backends.onnx.model.bounds import too_many_nodes
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES
from gdebug.limits import Limits

_GRAPH, _NODE, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 1, 5, 9))
_FIXED_WIDTHS = {1: 8, 5: 4}
Data = bytes | mmap


def split(data: Data, limits: Limits, whole: bool = False) -> tuple[bytes, dict[int, range]]:
    """The model without its large `raw_data`, and where that lies, by the initializer's position.

    With `whole` it is only checked. Raises EOFError if the data ends inside a field, and
    ValueError if it is no protobuf.
    """
    places: dict[int, range] = {}
    nodes = initializers = 0
    model = []
    for tag, begin, start, stop in _fields(data, 0, len(data)):
        if tag != _GRAPH:
            model.append(data[begin:stop])
            continue
        graph, copied = [], start
        for inner, first, content, last in _fields(data, start, stop):
            nodes += inner == _NODE
            if nodes > limits.nodes:
                raise too_many_nodes(limits)
            if not whole and inner == _INITIALIZER and last - content > INLINE_BYTES:
                tensor, place = _without_raw_data(data, content, last)
                graph += [data[copied:first], _field(inner, tensor)]
                copied = last
                if place:
                    places[initializers] = place
            initializers += inner == _INITIALIZER
        model.append(_field(tag, b"".join([*graph, data[copied:stop]])))
    return b"".join(model), places


def _without_raw_data(data: Data, start: int, stop: int) -> tuple[bytes, range | None]:
    kept, place = [], None
    for tag, begin, content, end in _fields(data, start, stop):
        if tag == _RAW_DATA and end - content >= INLINE_BYTES:
            place = range(content, end)
        else:
            kept.append(data[begin:end])
    return b"".join(kept), place


def _fields(data: Data, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, where it begins, where its content begins, and where it ends."""
    while at < stop:
        tag, content = _varint(data, at)
        if tag < 8 or tag & 7 not in (0, 2, *_FIXED_WIDTHS):
            raise ValueError(f"byte {at:,} begins no field")
        if tag & 7 == 2:
            length, content = _varint(data, content)
            end = content + length
        else:
            end = content + _FIXED_WIDTHS[tag & 7] if tag & 7 else _varint(data, content)[1]
        if end > stop == len(data):
            raise EOFError(f"it has {stop:,} of at least {end:,} bytes")
        if end > stop:
            raise ValueError(f"the field at byte {at:,} is too long")
        yield tag, at, content, end
        at = end


def _varint(data: Data, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    if at + 10 > len(data):
        raise EOFError(f"it ends after {len(data):,} bytes")
    raise ValueError(f"byte {at:,} begins no number")


def _field(tag: int, content: bytes) -> bytes:
    header, length = [tag], len(content)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content
