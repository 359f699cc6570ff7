"""A provider that compiles, against a plain session on it and on the CPU."""

import os
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import onnx
import pytest

import gdebug
from tests.models import normal, parse, plain_run
from tests.providers.models import LARGE, OPTIONS, SMALL, hashed, plain_openvino

pytestmark = [
    pytest.mark.pretrained,  # the build is a download
    pytest.mark.filterwarnings("ignore:Results of"),
]
OPENVINO, CPU = "OpenVINOExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(scope="module")
def opened(build):
    place = {"device": "openvino", "provider_options": OPTIONS}
    with gdebug.debug(hashed(), LARGE, runtime=build, **place) as session:
        yield session, place


@pytest.fixture
def s(opened):
    session, place = opened
    yield session
    session.configure(inputs=LARGE, level="all", **place)


@pytest.fixture(scope="module")
def plain(build, tmp_path_factory):
    return plain_openvino(build, hashed(), LARGE, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def on_openvino(debug, build):
    return lambda *given, **more: debug(
        *given, device="openvino", provider_options=OPTIONS, runtime=build, **more
    )


def test_partitions_are_a_plain_sessions_in_the_order_in_which_it_runs_them(s, plain):
    for provider in (OPENVINO, CPU):
        groups = [set(names) for where, names in plain["groups"] if where == provider]
        own = [set(part.nodes) for part in s.partitions if part.provider == provider]
        assert set().union(*own) == set().union(*groups)
        assert provider == CPU or sorted(map(sorted, own)) == sorted(map(sorted, groups))
    assert [part.provider for part in s.partitions for _ in part.steps] == plain["ran"]
    fallen = [part for part in s.partitions if part.is_fallback]
    assert {name for part in fallen for name in part.nodes} == {"hardmax", "det"}
    assert [part.reason for part in fallen] == [None] * len(fallen)
    assert all(part.seconds > 0 for part in s.partitions)
    assert s.passes["ConstantFolding"].effect.removed == {"Neg": 1}


def test_a_partition_is_one_step_with_the_providers_own_values(s, plain):
    run, steps = s.run(), []
    while not run.done:
        steps.append(run.step().node.name)
    assert steps == [step for part in s.partitions for step in part.steps]
    np.testing.assert_allclose(run.outputs["y"], plain["outputs"][0], 1e-6)
    np.testing.assert_allclose(s.run().resume().outputs["y"], plain["outputs"][0], 1e-6)
    assert [astuple(run.placement(name)) for name in ("product", "det")] == [
        ("openvino", ""),
        ("cpu", "the runtime gives no reason"),
    ]
    with pytest.raises(gdebug.UsageError, match="partition hides"):
        run.value("h")
    on_cpu = s.run("exported").resume().outputs["y"]
    np.testing.assert_allclose(on_cpu, plain_run(hashed(), LARGE)["y"], 1e-5)
    assert np.abs(on_cpu - plain["outputs"][0]).max() > 0.1


def test_only_the_samples_whose_product_passes_32_bits_fail(s):
    assert [row.ok for row in s.check([SMALL, LARGE]).rows] == [True, False]
    assert not s.compare().ok
    s.configure(inputs=SMALL)
    assert (s.compare().ok, s.compare().skipped, s.blame().stage) == (True, [], None)
    assert "on openvino against the unoptimized model on the CPU" in s.compare().headline


@pytest.mark.parametrize("level", ["all", "disable"])
def test_blame_names_the_partition_and_the_node_inside(s, level):
    s.configure(level=level)
    blame = s.blame()
    assert (blame.stage, blame.passes, blame.node.name) == ("provider", [], "product")
    assert "product" in blame.partition.nodes
    assert blame.partition.name in blame.headline


def test_the_reproduction_runs_without_gdebug(s, tmp_path):
    repro = s.blame().save_repro(tmp_path / "repro")
    assert [node.name for node in repro.nodes] == ["product"]
    (tmp_path / "gdebug.py").write_text("raise ImportError")
    done = subprocess.run(
        [sys.executable, repro.folder / "repro.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "5000015000" in done.stdout) == (1, True), done.stderr


def test_a_saved_session_has_the_partitions_their_times_and_the_options(s, build, tmp_path):
    listed, blame = s.partitions.to_dict(), s.blame()
    s.save(tmp_path / "s.gdebug")
    with gdebug.load(tmp_path / "s.gdebug") as loaded:
        assert loaded.partitions.to_dict() == listed
        assert loaded.blame().partition == blame.partition
    with gdebug.load(tmp_path / "s.gdebug", hashed(), runtime=build) as live:
        assert (live.settings["device"], live.settings["provider_options"]) == ("openvino", OPTIONS)


def test_a_saved_option_that_names_a_file_must_be_given_again(s, build, tmp_path):
    options = OPTIONS | {"cache_dir": str(tmp_path / "cache")}
    s.configure(provider_options=options)
    s.save(file := tmp_path / "s.gdebug")
    with pytest.raises(gdebug.UsageError, match="give them again"):
        gdebug.load(file, hashed(), runtime=build)
    gdebug.load(file, hashed(), runtime=build, provider_options=options).close()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"device_type": "NPU"}, "NPU is not available"),
        ({"device_type": "NONE"}, "takes no node"),
        ({"speed": 11}, "Invalid OpenVINO EP option: speed"),
    ],
)
def test_options_with_which_it_would_not_run_are_refused(s, options, said):
    with pytest.raises(gdebug.SetupError, match=said):
        s.configure(provider_options=options)
    assert s.settings["provider_options"] == OPTIONS


def test_the_build_says_when_its_provider_goes_unused(s):
    with pytest.warns(UserWarning, match='CPU provider.*device="openvino"'):
        s.configure(device="cpu")
    assert (s.settings["provider_options"], s.compare().ok) == ({}, True)


def test_a_pass_that_is_wrong_on_the_cpu_too_is_not_the_providers_fault(on_openvino, plant):
    plant(lambda op, x: op.Relu(x), lambda op, x: op.Abs(x))
    session = on_openvino(hashed(), SMALL)
    session.passes.enable("onnxscript")
    blame = session.blame()
    assert (blame.stage, blame.passes) == ("onnxscript", ["Planted"])


def test_a_float16_model_is_handed_over_without_the_cpus_casts(on_openvino, build, tmp_path):
    model = parse(
        """g (float16[8,64] x) => (float16[8,64] y) {
            [first] a = MatMul(x, w) [relu] r = Relu(a) [hardmax] h = Hardmax(r)
            [add] s = Add(h, r) [second] y = MatMul(s, w)
        }""",
        w=normal(64, 64, dtype=np.float16),
    )
    inputs = {"x": normal(8, 64, dtype=np.float16)}
    session, plain = on_openvino(model, inputs), plain_openvino(build, model, inputs, tmp_path)
    assert session.graphs["onnxruntime"].values["a"].dtype == "float16"
    assert [set(part.nodes) for part in session.partitions if not part.is_fallback] == [
        set(names) for provider, names in plain["groups"] if provider == OPENVINO
    ]
    np.testing.assert_array_equal(session.run().resume().outputs["y"], plain["outputs"][0])
    assert (session.compare().ok, session.compare().skipped) == (True, [])


def test_a_node_that_only_magnifies_a_fault_is_not_named_alone(on_openvino):
    """OpenVINO drops a pair of casts through float16."""
    text = """g (float[4] x) => (float[4] y) {
        [square] a = Mul(x, x) [down] b = Cast<to=10>(a) [up] c = Cast<to=1>(b) [rest] y = Sub(c, a)
    }"""
    blame = on_openvino(parse(text), normal(4) * 10).blame()
    assert 'Cast "down" and Cast "up" and Sub "rest" together' in blame.detail


def test_an_option_may_name_the_models_own_inputs(debug, build):
    model = parse("g (float[N,4] x) => (float[N,4] y) { a = Relu(x) y = Sin(a) }")
    options = OPTIONS | {"reshape_input": "x[2,4]"}
    session = debug(model, normal(2, 4), device="openvino", provider_options=options, runtime=build)
    assert (session.compare().ok, session.compare().skipped) == (True, [])


def test_an_overflow_of_float16_is_not_the_providers_fault(on_openvino):
    text = "g (float[4] x) => (float[4] y) { [square] a = Mul(x, x) [root] y = Sqrt(a) }"
    blame = on_openvino(parse(text), normal(4) * 3000, precision="fp16").blame()
    assert (blame.stage, blame.node.name) == ("precision", "square")


def test_a_model_that_the_provider_cannot_load_is_cut_down_to_the_node(on_openvino):
    """OpenVINO loses an output that ONNX Runtime has folded to a constant."""
    text = "g (float[4] x) => (float[4] y, float[4] c) { [a] y = Relu(x) [b] c = Abs(w) }"
    blame = on_openvino(parse(text, w=normal(4))).blame()
    assert (blame.stage, blame.symptom, blame.enablers) == ("provider", "load", ["ConstantFolding"])
    assert blame.node.name == "b"


def test_nodes_of_inlined_functions_find_their_partitions(on_openvino):
    model = parse(
        """g (float[3,4] x) => (float[3,4] y) {
            [first] a = local.block(x)
            [hardmax] b = Hardmax(a)
            [second] y = local.block(b)
        }
        <domain: "local", opset_import: ["" : 18]>
        block (x) => (y) { t = Sin(x)  u = Relu(t)  y = Add(u, x) }"""
    )
    session = on_openvino(model)
    assert [part.nodes for part in session.partitions] == [("first",), ("hardmax",), ("second",)]
    assert (session.compare().ok, session.compare().skipped) == (True, [])


def test_a_fault_inside_a_branch_is_the_providers(on_openvino):
    model = parse(
        """g (int64[3] ids, float[3,4] x, bool go) => (int64[3] h, float[3,4] y) {
            [pick] h, y = If<
                then_branch = a () => (int64[3] p, float[3,4] q) {
                    [product] t = Mul(ids, k) [bucket] p = Mod(t, seven) [inner] q = Relu(x)
                },
                else_branch = b () => (int64[3] r, float[3,4] s) { r = Neg(ids) s = Neg(x) }
            >(go)
        }""",
        k=np.int64(1_000_003),
        seven=np.int64(7),
    )
    inputs = {"ids": LARGE["ids"], "x": LARGE["x"], "go": np.array(True)}
    session = on_openvino(model, inputs)
    assert not np.array_equal(session.run().resume().outputs["h"], plain_run(model, inputs)["h"])
    blame = session.blame()
    assert (blame.stage, blame.node.name) == ("provider", "pick")


def test_a_second_model_runs_on_the_provider_and_the_first_on_the_cpu(on_openvino):
    blame = on_openvino(hashed(), LARGE, against=hashed()).blame()
    assert (blame.stage, blame.node.name) == ("provider", "product")


def test_the_command_takes_the_added_build_by_itself(openvino, tmp_path):
    onnx.save(hashed(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **LARGE)
    flags = ["--device", "openvino", "--provider-options", "device_type=CPU", "--repro", "r"]
    done = subprocess.run(
        [sys.executable, "-m", "gdebug", "check", "m.onnx", "--inputs", "x.npz", *flags],
        cwd=tmp_path,
        env=os.environ | {"GDEBUG_HOME": str(openvino)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, 'at Mul "product"' in done.stdout) == (1, True), done.stderr
    assert "'device_type': 'CPU'" in (tmp_path / "r" / "repro.py").read_text()


def test_a_branch_that_holds_a_constant_is_stepped(on_openvino):
    model = parse(
        """g (float[2] x) => (float[2] y) { m = ReduceMax<keepdims = 0>(x)
        zero = Constant<value = float {0}>() p = Greater(m, zero) y = If<
            then_branch = a () => (float[2] o) { c = Constant<value = float {2}>() o = Mul(x, c) },
            else_branch = b () => (float[2] n) { n = Neg(x) }>(p) }""",
        17,
    )
    assert on_openvino(model, [1.0, -3.0]).run().resume().outputs["y"].tolist() == [2, -6]


def test_a_node_on_the_cpu_that_only_shows_the_fault_is_not_blamed(on_openvino):
    text = (
        "g (float[4] x) => (float[4] y) { a = Log(x) b = Relu(a) n = IsNaN(b) y = Where(n, x, b) }"
    )
    blame = on_openvino(parse(text, 17), [-1.0, 2.0, -3.0, 4.0]).blame()
    assert (blame.node.op, blame.partition.provider) == ("Relu", OPENVINO)
