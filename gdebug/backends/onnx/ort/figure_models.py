"""The models with which a worker summarizes and slices a value on its device."""

from pathlib import Path

import onnx.parser

from gdebug.backends.onnx.ort.worker.settings import FIGURE_DTYPES, figure_file
from gdebug.files import write_whole

_HEADER = '<ir_version: 8, opset_import: ["": 13]>'
_SLICE = "slice (TYPE x, int64[N] first, int64[N] last) => (TYPE y) { y = Slice(x, first, last) }"
_FIGURES = """
figures (TYPE x, int64[1] first, int64[1] last, float[1] scale, float[1] centre, float[1] density,
         float[K, 1] edges, float[1] least) => (float[M] y)
<int64[1] flat = {-1}, int64[1] across = {1}, float[1] zero = {0}, float[1] below = {-1},
 float[1] top = {3.4028234663852886e38}, float[1] bottom = {-3.4028234663852886e38}> {
    row = Reshape(x, flat)  piece = Slice(row, first, last)  v = Cast<to = 1>(piece)
    size = Abs(v)  is_finite = LessOrEqual(size, top)
    a = Cast<to = 1>(is_finite)  finite = ReduceSum(a)
    is_over = Greater(v, top)  b = Cast<to = 1>(is_over)  positive = ReduceSum(b)
    is_under = Less(v, bottom)  c = Cast<to = 1>(is_under)  negative = ReduceSum(c)
    is_zero = Equal(v, zero)  d = Cast<to = 1>(is_zero)  zeros = ReduceSum(d)
    e = Where(is_finite, v, top)  low = ReduceMin(e)
    f = Where(is_finite, v, bottom)  high = ReduceMax(f)
    scaled = Mul(v, scale)  moved = Sub(scaled, centre)  u = Where(is_finite, moved, zero)
    total = ReduceSum(u)  g = Mul(u, u)  squares = ReduceSum(g)
    above = Sub(scaled, least)  place = Mul(above, density)  bin = Where(is_finite, place, below)
    is_past = GreaterOrEqual(bin, edges)  h = Cast<to = 1>(is_past)
    past = ReduceSum<keepdims = 0>(h, across)
    y = Concat<axis = 0>(finite, positive, negative, zeros, total, squares, low, high, past)
}"""


def write_figure_models(folder: Path) -> None:
    for dtype in FIGURE_DTYPES:
        for name, text in {"slice": _SLICE, "figures": _FIGURES}.items():
            if not (path := folder / figure_file(name, dtype)).exists():
                typed = text.replace("TYPE", f"{dtype.removesuffix('32')}[]")
                write_whole(path, onnx.parser.parse_model(_HEADER + typed).SerializeToString())
