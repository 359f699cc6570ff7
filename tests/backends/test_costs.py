"""A small file or a number never costs more than a stated limit."""

import re
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import gdebug
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.backends.onnx.ort import measuring
from gdebug.engine import optimizer
from tests.models import LOOP_INPUTS, chain, loop, normal, parse

LOOP = """g (float[4] x, int64 n) => (float[4] y) { [before] s = Neg(x)
    [loop] y = Loop<body = b (int64 i, bool go, float[4] a) => (bool on, float[4] t) {
        on = Identity(go) [inner] t = Tanh(a) }>(n, , s) }"""


def test_a_sparse_tensor_is_refused_before_it_is_dense(debug):
    model = parse("g (float[1] x) => (float[?,?] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(normal(1), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**6, 10**6]))
    with pytest.raises(gdebug.ModelError, match=r'GiB, over the limit.*"w".*sparse_bytes='):
        debug(model)


def test_a_huge_value_is_drawn_and_planned_but_not_computed(debug):
    body = "[fill] big = ConstantOfShape(size) most = ReduceMax<keepdims = 0>(big) y = Add(x, most)"
    s = debug(parse(f"g (float x) => (float y) {{ {body} }}", size=[10**6, 10**6]))
    assert s.memory("exported").peak_bytes > 4e12
    for call in (s.diff, s.blame, lambda: s.run("exported").step(), lambda: s.profile("exported")):
        with pytest.raises(gdebug.GdebugError, match=r'"fill" would make.*value_bytes='):
            call()


@pytest.mark.parametrize("name", ["9**9**9**9", "(" * 12 + "2" + "**16)" * 12])
def test_the_name_of_an_axis_is_not_worked_out_without_bound(debug, name):
    model = parse("g (float[n] x) => (float[n] y) { c = Concat<axis = 0>(x, x) y = Neg(c) }")
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_param = name
    model.graph.value_info.append(helper.make_tensor_value_info("c", 1, [f"1 + {name}"]))
    assert debug(model, normal(3)).memory("exported").buffers[0].nbytes == 24


def test_a_loop_too_long_for_the_profiler_is_timed_from_outside(debug):
    s = debug(parse(LOOP), (normal(4), 100), limits={"loop_steps": 299})
    profile = s.profile(repeats=2)
    assert {timing.name for timing in profile.nodes} == {"before", "loop"}
    assert "run 300 nodes and bodies, over the limit of 299" in str(profile)
    with pytest.raises(gdebug.RunError, match="loop_steps="):
        s.memory().measured()
    s.configure(inputs=(normal(4), 99))
    assert "inner" in {timing.name for timing in s.profile().nodes}
    assert not s.profile().notes


def test_nested_bodies_are_counted(debug):
    s = debug(loop(), LOOP_INPUTS, limits={"loop_steps": 0})
    assert f"run {3 * (5 + 1 + 1 + 1)} nodes and bodies" in str(s.profile("exported", repeats=1))


def test_fewer_runs_of_a_long_loop_are_profiled(debug, monkeypatch):
    monkeypatch.setattr(measuring, "_USUAL_EVENTS", 1000)
    profile = debug(parse(LOOP), (normal(4), 100)).profile()
    assert "timed in 2 runs" in str(profile)
    assert sum(sample.node == "inner" for sample in profile.samples) == 100


def test_listing_fired_passes_optimizes_each_setting_once_in_a_full_cache(debug, monkeypatch):
    optimize, seen = OnnxBackend.optimize, Counter()

    def counting(backend, config):
        seen[config.disabled] += 1
        assert seen[config.disabled] == 1
        return optimize(backend, config)

    monkeypatch.setattr(OnnxBackend, "optimize", counting)
    monkeypatch.setattr(optimizer, "_MOST_NODES", 1)
    model = chain(4)
    model.graph.node[1].op_type = "Identity"
    s = debug(model)
    assert [p.name for p in s.passes if p.fired and p.inside] == ["EliminateIdentity"]
    assert 1 < len(seen) < 14


@pytest.mark.parametrize("options", [{"target": "torch"}, {"train": True, "loss": torch.sum}])
def test_dims_meet_the_limit_on_inputs_in_pytorch_too(debug, options):
    module, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with pytest.raises(gdebug.InputError, match=r"\[1000000000000, 4\].*input_bytes="):
        debug(module, x, dims={"batch": 10**12}, **options)
    with pytest.raises(gdebug.InputError, match="input_bytes="):
        debug(module, x, dims={"batch": 3}, limits={"input_bytes": 47}, **options)


class Scores(torch.nn.Module):
    """For a sequence of a million, its scores take 4 TB."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (x[:, :, None] * self.scale * x[:, None, :]).sum()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"target": "torch"}, {"train": True}])
def test_dims_meet_the_limit_on_values_in_pytorch_too(debug, options):
    x, refused = torch.ones(1, 4), r"\[1, 1000000, 1000000\].*value_bytes="
    for call in ("compare", "blame", "profile", "run"):
        with pytest.raises(gdebug.GdebugError, match=refused):
            getattr(debug(Scores(), x, dims={"seq": 10**6}, **options), call)()
        if not options:
            break
    if "train" not in options:
        rows = debug(Scores(), x, **options).check(dims={"seq": [10**6, 8]}).rows
        assert (bool(re.search(refused, rows[0].cause)), rows[1].ok) == (True, True)


@pytest.mark.slow
def test_an_eager_run_under_the_limit_gives_its_own_result_even_with_cond(debug):
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    for model in (Scores(), branching):
        options = {"dims": {"seq": 9}, "limits": {"value_bytes": 1000}, "target": "torch"}
        found = debug(model, torch.ones(1, 4), **options).compare()
        assert (found.ok, list(found.skipped), found.export.ok) == (True, [], True)


def test_a_step_that_fails_only_on_its_data_is_blamed_and_raises_nothing_raw(debug):
    s = debug(torch.nn.Embedding(4, 2), torch.tensor([9]), train=True, loss=torch.sum)
    assert (s.blame().symptom, s.blame().node.op) == ("run", "embedding")


def test_an_npz_is_judged_by_its_headers(debug, tmp_path):
    def header_only(*shape):
        with (
            zipfile.ZipFile(tmp_path / "x.npz", "w") as archive,
            archive.open("x.npy", "w") as file,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        return tmp_path / "x.npz"

    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Neg(x) }")
    with pytest.raises(gdebug.InputError, match=r"has the shape \[1000, 1000\]"):
        debug(model, header_only(1000, 1000))
    for each in (model, torch.nn.ReLU()):
        with pytest.raises(gdebug.InputError, match="input_bytes="):
            debug(each, header_only(10**10, 4))
