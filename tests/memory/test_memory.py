import re
import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import gdebug
from gdebug import Buffer
from gdebug.backends.onnx.graph import aliasing
from gdebug.examples import small_cnn
from tests.models import LOOP_INPUTS, inputs_of, loop, normal, parse, plain_events


def viewed():
    return parse(
        """g (float[4,4] x) => (float[16] y, float[4,4] early) {
            flat_x = Reshape(x, shape)
            a = Sin(x)
            early = Cos(x)
            flat = Reshape(a, shape)
            b = Add(flat, flat_x)
            c = Relu(b)
            d = Neg(c)
            y = Mul(d, w)
        }""",
        shape=np.array([16]),
        w=normal(16),
    )


def test_views_and_in_place_results_extend_the_life_of_their_base(debug):
    memory = debug(viewed()).memory("exported")
    assert memory.buffers == tuple(
        Buffer(*life, 64)
        for life in [("a", 1, 5), ("early", 2, 8), ("b", 4, 7), ("d", 6, 8), ("y", 7, 8)]
    )
    assert (memory.peak_bytes, memory.total_bytes, memory.arena_bytes) == (192, 320, 192)
    assert (memory.weight_bytes, memory.input_bytes) == (72, 64)
    assert (memory.clusters, memory.cluster_bytes) == (
        [("a", "d"), ("b",), ("early",), ("y",)],
        256,
    )
    tallies = [(t.count, t.nbytes) for t in (memory.managed, memory.reused, memory.unmanaged)]
    assert tallies == [(3, 128), (1, 64), (2, 128)]
    assert list(memory.measured().curve) == memory.live_bytes


@pytest.mark.parametrize(
    ("first", "second", "possible", "reason"),
    [
        ("a", "d", True, "lives are apart.*in one cluster"),
        ("flat", "c", False, 'overlap: "a" is needed until step 4'),
        ("b", "c", True, 'both are stored in "b"'),
        ("flat_x", "d", False, 'stored in "x", which is an input'),
        ("w", "a", False, "is a weight"),
        ("a", "y", False, "is an output"),
    ],
)
@pytest.mark.slow
def test_any_two_values_say_why_they_can_or_cannot_share(debug, first, second, possible, reason):
    sharing = debug(viewed()).memory("exported").can_share(first, second)
    assert bool(sharing) == possible
    assert re.search(reason, str(sharing))


@pytest.mark.slow
def test_a_value_that_a_body_reads_lives_through_the_loop(debug):
    memory = debug(loop(), LOOP_INPUTS).memory("exported")
    assert memory.buffers == (
        Buffer("step", 0, 2, 8),
        Buffer("y", 1, 2, 8),
        Buffer("all", 1, 2, 24),
    )


def test_a_size_that_depends_on_data_is_measured_or_unknown_but_never_zero(debug):
    model = parse("g (float[n] x) => (int64[1,?] y) { z = NonZero(x) y = Neg(z) }")
    s = debug(model, [0.0, 1.0, 2.0, 3.0])
    assert s.exported.values["z"].nbytes is None
    assert (s.memory().peak_bytes, s.memory().graph.values["z"].shape_from) == (48, "measured")
    forecast = s.memory(dims={"n": 100})
    assert (forecast.buffers, forecast.unknown) == ((), ("z", "y"))
    assert "Lower bounds" in str(forecast)


@pytest.mark.parametrize(
    ("goes_on", "carried"), [("Identity(c)", "Concat<axis = 0>(v, a)"), ("Less(i, two)", "Cos(v)")]
)
def test_a_loop_that_grows_or_ends_early_gives_its_real_sizes(debug, goes_on, carried):
    body = f"""t (int64 i, bool c, float[N,8] v) => (bool d, float[?,8] p, float[N,8] q) {{
        d = {goes_on} p = {carried} q = Sin(a) }}"""
    text = f"""g (float[N,8] x) => (float[?,8] y, float[?,N,8] z) {{
        a = Sin(x) y, z = Loop(count, yes, a) <body = {body}> }}"""
    model = parse(text, count=np.int64(9), yes=np.array(True), two=np.int64(2))
    session, x = debug(model, normal(4, 8)), {"x": normal(4, 8)}
    sizes = {buffer.name: buffer.nbytes for buffer in session.memory().buffers}
    assert [sizes["y"], sizes["z"]] == [y.nbytes for y in ReferenceEvaluator(model).run(None, x)]
    assert session.memory(dims={"N": 64}).unknown


def test_another_batch_size_is_forecast_without_running(debug, tmp_path):
    s = debug(small_cnn())
    forecast = s.memory(dims={"batch": 7})
    assert forecast.measured() is None
    assert forecast.formula(forecast.live_at()[0].name) == "batch × 16 × 32 × 32 × 4"
    s.configure(dims={"batch": 7})
    held = [
        int(event["args"]["mem_bytes_requested_in_use"])
        for event in plain_events(small_cnn(), inputs_of(s), tmp_path)
    ]
    assert forecast.peak_bytes == pytest.approx(max(held), rel=0.01)
    with pytest.raises(gdebug.InputError, match="has batch"):
        s.memory(dims={"seq": 1})


@pytest.mark.parametrize("order", ["default", "priority"])
def test_a_result_that_nothing_reads_stays_to_the_end(debug, order):
    body = "a, unread = TopK(x, k) b = Neg(a) c = Sin(b) d = Cos(b) y = Add(c, d)"
    model = parse(f"g (float[8,64] x) => (float[8,64] y) {{ {body} }}", k=np.array([64]))
    memory = debug(model, order=order).memory()
    assert list(memory.measured().curve) == memory.live_bytes


def test_the_kernels_that_work_in_place_are_those_that_we_say(debug):
    skipped = r"Cast|Scatter|ScaledTanh|Parametric"  # test_kernels.py has what these need
    plain = [op for op in aliasing._IN_PLACE["cpu", ""] if not re.search(skipped, op)]
    steps = [op for other in (*plain, "Gelu", "Erf", "Abs") for op in ("Sin", other)] + ["Cos"]
    lines = " ".join(f"v{at + 1} = {op}(v{at})" for at, op in enumerate(steps))
    s = debug(parse(f"g (float[8,8] v0) => (float[8,8] v{len(steps)}) {{ {lines} }}", opset=20))
    memory = s.memory("exported")
    assert list(memory.measured().curve) == memory.live_bytes


@pytest.mark.slow
def test_clusters_equal_static_runtimes_own_counts(debug):
    code = """
import torch
from torch import nn
model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.ReLU())))
static = torch._C._jit_to_static_module(torch.jit.script(model.eval())._c)
static.benchmark([torch.ones(8, 64)], {}, 1, 1)
"""
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    theirs = [
        int(re.search(rf"{label}: (\d+)", printed)[1])
        for label in ("number of managed tensors", "number of reused tensors", "memory managed")
    ]

    def ours(activation):
        lines = " ".join(f"g{i} = Gemm(v{i}, w) v{i + 1} = {activation}(g{i})" for i in range(4))
        memory = debug(
            parse(f"g (float[8,64] v0) => (float[8,64] v4) {{ {lines} }}", w=normal(64, 64))
        ).memory("exported")
        return [memory.managed.count, memory.reused.count, memory.managed.nbytes]

    # Static Runtime gives every Relu a tensor of its own, as ONNX Runtime does for Abs.
    assert ours("Abs") == theirs
    assert ours("Relu") == [theirs[0] - 3, theirs[1] - 3, theirs[2]]
