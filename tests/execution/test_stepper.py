import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import gdebug
from benchmarks import conformance
from benchmarks.generated import wide
from gdebug.examples import hidden_nan, small_cnn
from gdebug.execution.stepper import Run
from gdebug.graph.model import Graph, Node
from tests.models import LOOP_INPUTS, chain, inputs_of, loop, normal, parse, plain_run


@pytest.mark.parametrize("graph", ["exported", "optimized"])
@pytest.mark.slow
def test_stepping_gives_what_a_plain_session_gives(debug, device, graph):
    s = debug(small_cnn(), device=device)
    run = s.run(graph)
    assert (run.node, run.position, run.done) == (None, 0, False)
    for position, node in enumerate(getattr(s, graph).nodes, 1):
        assert (run.step().node, run.position) == (node, position)
        if "Conv" in node.op:
            assert run.placement(node).device == run.device_of(node.outputs[0]) == device
    assert run.done
    np.testing.assert_allclose(
        run.outputs["head.add"], plain_run(small_cnn(), inputs_of(s))["head.add"], 2e-3
    )


def test_every_intermediate_value_equals_the_reference_evaluators(debug):
    s = debug(small_cnn())
    expected = ReferenceEvaluator(small_cnn()).run(None, inputs_of(s), intermediate=True)
    exported, optimized = s.run("exported").resume(), s.run().resume()
    for name in s.exported.values:
        np.testing.assert_allclose(exported.value(name), expected[name], 1e-3, 1e-4)
    np.testing.assert_allclose(
        optimized.value("block.1.relu"), expected["block.1.relu"], 1e-3, 1e-4
    )


def test_a_node_without_a_device_kernel_is_marked_with_its_copies(debug, device):
    model = parse("g (float[3,3] x) => (float y) { a = Relu(x) [det] d = Det(a) y = Neg(d) }")
    s = debug(model, x := normal(3, 3), device=device)
    run = s.run().resume()
    assert run.placement("det").device == run.device_of(s.optimized.node("det").outputs[0]) == "cpu"
    assert bool(run.placement("det").reason) == (device != "cpu")
    copies = [node for node in s.optimized.nodes if node.op.startswith("Memcpy")]
    assert [node.created_by for node in copies] == ["MemcpyTransformer"] * (
        0 if device == "cpu" else 2
    )
    np.testing.assert_allclose(run.outputs["y"], -np.linalg.det(np.maximum(x, 0)), 1e-4, 1e-6)


def test_a_missing_device_says_what_to_install(debug):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    with pytest.raises(gdebug.SetupError, match="gdebug runtimes add cuda"):
        debug(chain(1), device="cuda")


@pytest.mark.parametrize("budget", [0, 20_000, 1 << 30])
def test_going_back_returns_the_same_values_random_ones_too(debug, budget):
    lines = " ".join(
        f"r{i} = RandomNormalLike(v{i}) s{i} = Sin(v{i}) v{i + 1} = Add(s{i}, r{i})"
        for i in range(8)
    )
    run = debug(parse(f"g (float[256] v0) => (float[256] v8) {{ {lines} }}")).run(
        "exported", history_bytes=budget
    )
    seen = [run.step().value(run.node.outputs[0]) for _ in range(24)]
    assert not np.array_equal(seen[0], seen[3])
    for position in (23, 2, 17, 1, 24):
        run.back(run.position).step(position)
        np.testing.assert_array_equal(run.value(run.node.outputs[0]), seen[position - 1])
    np.testing.assert_array_equal(run.value("v1"), seen[2])


def test_history_keeps_to_its_budget_and_dead_values_are_freed(debug):
    s, size = debug(chain(60, width=1000)), 4000
    for budget in (0, 10 * size):
        run = s.run("exported", history_bytes=budget)
        assert max(run.step().held_bytes for _ in range(60)) <= budget + 3 * size
    assert s.run("exported").resume().held_bytes == 60 * size


def test_bodies_are_stepped_over_into_and_out_of(debug, device):
    s, expected = debug(loop(), LOOP_INPUTS, device=device), plain_run(loop(), LOOP_INPUTS)
    run = s.run("exported").step(2)
    assert (run.node.name, run.done) == ("loop", True)
    run.back()
    visited = [(run.step_into().node.name, run.iteration) for _ in range(9)]
    assert [name for name, _ in visited] == [
        "keep",
        "twice",
        "first",
        "plus",
        "pick",
        "note",
        "keep",
        "twice",
        "first",
    ]
    assert [at for _, at in visited] == [0] * 6 + [1] * 3
    assert [(node.name, key) for node, key, _ in run.step_into().stack] == [
        ("loop", "body"),
        ("pick", "else_branch"),
    ]
    np.testing.assert_array_equal(run.value("q"), [5, -6])
    assert run.step_out().node.name == "pick"
    assert run.step_out().done
    for name, data in expected.items():
        np.testing.assert_array_equal(run.outputs[name], data)


def test_a_scan_is_stepped_along_its_axes_and_directions(debug):
    model = parse(
        """g (float[2] s0, float[2,3] xs) => (float[2] s, float[2,3] ys) {
            s, ys = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [1],
                body = b (float[2] a, float[2] x) => (float[2] c, float[2] y) {
                    [sum] c = Add(a, x) y = Neg(c)
                }>(s0, xs)
        }"""
    )
    s = debug(model)
    run = s.run().break_on(node="sum")
    assert [run.resume().iteration for _ in range(3)] == [0, 1, 2]
    np.testing.assert_array_equal(run.resume().outputs["ys"], plain_run(model, inputs_of(s))["ys"])


def test_breakpoints_stop_after_a_node_an_op_a_scope_or_a_condition(debug):
    s = debug(small_cnn())

    def stops(**conditions):
        run, names = s.run("exported").break_on(**conditions), []
        while run.resume().reason:
            names.append(run.node.name)
        return names

    assert stops(node="/block.1/Add") == ["/block.1/Add"]
    assert stops(op="Add", scope="head") == ["/head/Add"]
    assert len(stops(op="Conv")) == 9
    assert stops(scope="block.2") == ["/block.2/first/Conv"]
    assert stops(when=lambda run: run.value(run.node.outputs[0]).ndim == 2) == [
        "/head/Flatten",
        "/head/MatMul",
        "/head/Add",
    ]
    with pytest.raises(gdebug.UsageError, match="Did you mean Conv"):
        stops(op="conv2")


def test_goto_and_step_over_move_both_ways_and_take_exported_names(debug):
    run = debug(small_cnn()).run("exported")
    assert run.step_over().node.name == "/stem/Relu"
    assert run.step_over("block.1").node.name == "/block.1/Relu"
    assert run.goto("/stem/Conv").position == 1
    with pytest.raises(gdebug.UsageError, match="not computed yet"):
        run.value("stem.relu")
    assert "/stem/Relu" in debug(small_cnn()).run().goto("/stem/Relu").node.origins


def test_the_first_nan_is_found_where_it_begins(debug):
    run = debug(hidden_nan()).run().break_on(nonfinite=True).resume()
    assert run.node.origins == ("/layer.1/norm/Sqrt",)
    assert run.resume().done


@pytest.mark.parametrize(
    "mask", ["m = Where(keep, zero, minus)", "k = Cast<to = 1>(keep) m = Log(k)"]
)
@pytest.mark.parametrize(("keep", "culprit"), [([True, False], "grow"), ([False, False], "soft")])
def test_a_mask_does_not_bury_the_real_nan_or_inf(debug, mask, keep, culprit):
    model = parse(
        f"""g (float[2] x, bool[2] keep) => (float[2] y) {{
            {mask} a = Add(x, m) [soft] p = Softmax(a) b = Mul(p, big) [grow] y = Exp(b)
        }}""",
        zero=np.float32(0),
        minus=np.float32(-np.inf),
        big=np.float32(1000),
    )
    run = debug(model, (normal(2), keep)).run("exported").break_on(nonfinite=True).resume()
    assert run.node.name == culprit


def test_a_replaced_value_flows_on_and_outlasts_going_back(debug):
    s = debug(chain(3), x := normal(8))
    run = s.run("exported", history_bytes=0).step().replace("v1", 0).resume()
    np.testing.assert_array_equal(run.outputs["v3"], [-1] * 8)
    np.testing.assert_array_equal(run.back(3).resume().outputs["v3"], [-1] * 8)
    with pytest.raises(gdebug.UsageError, match="No later node reads"):
        run.replace("v1", 1)
    np.testing.assert_allclose(run.restart().resume().outputs["v3"], -np.cos(np.sin(x)), 1e-5)


def test_a_failing_node_stops_the_run_and_can_be_repaired(debug):
    model = parse(
        """g (float[3] x, int64[1] k, bool c) => (float[1] y) {
            a = Neg(x)
            y = If<then_branch = t () => (float[1] p) { [pick] p = Gather(a, k) },
                   else_branch = e () => (float[1] q) { q = ReduceMax(a) }>(c)
        }"""
    )
    run = debug(model, ([1, 2, 3], [7], True)).run("exported")
    with pytest.raises(
        gdebug.RunError, match=r'"pick" failed on a float32\[3\], k int64\[1\].*out of data bounds'
    ):
        run.resume()
    assert run.error.node.name == "pick"
    np.testing.assert_array_equal(run.value("a"), [-1, -2, -3])
    assert run.replace("k", [1]).resume().outputs["y"] == -2


def test_a_run_stays_bound_to_its_setting(debug):
    s = debug(small_cnn())
    run = s.run().step(2)
    s.passes.disable("NchwcTransformer", "ConvBNFusion")
    other = s.run().resume()
    np.testing.assert_allclose(run.resume().outputs["head.add"], other.outputs["head.add"], 1e-4)
    assert run.position < other.position


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (10, np.float16),
        (16, ml_dtypes.bfloat16),
        (17, ml_dtypes.float8_e4m3fn),
        (22, ml_dtypes.int4),
        (9, bool),
    ],
)
@pytest.mark.slow
def test_narrow_types_pass_between_steps_and_show_properly(debug, code, dtype):
    model = parse(
        f"g (float[5] x) => (float[5] y) {{ n = Cast<to = {code}>(x) y = Cast<to = 1>(n) }}",
        opset=21,
    )
    x = np.array([-3, 0, 1, 2, 4], np.float32)
    run, expected = debug(model, x).run("exported").resume(), x.astype(dtype).astype(np.float32)
    summary = run.summary("n")
    assert run.value("n").dtype == dtype
    assert (summary.dtype, summary.min, summary.max, summary.zeros) == (
        np.dtype(dtype).name,
        expected.min(),
        expected.max(),
        1,
    )
    assert run.window("n").cells == [expected.tolist()] == [run.outputs["y"].tolist()]


def test_strings_sequences_and_empty_tensors_show_properly(debug):
    model = parse(
        """g (float[4] x) => (string[4] text, seq(float) parts, float[0] none) {
            text = Cast<to = 8>(x) parts = SplitToSequence(x, two) none = Slice(x, start, start)
        }""",
        two=np.int64(2),
        start=np.array([1]),
    )
    run = debug(model, [1.0, 2.0, 3.0, 4.0]).run().resume()
    assert run.summary("text").first == ("1", "2", "3", "4")
    assert [item.mean for item in run.summary("parts").items] == [1.5, 3.5]
    assert run.window("parts", item=1).cells == [[3, 4]]
    assert [part.tolist() for part in run.outputs["parts"]] == [[1, 2], [3, 4]]
    assert (run.summary("none").shape, run.summary("none").min, run.window("none").cells) == (
        (0,),
        None,
        [],
    )


@pytest.mark.slow
def test_a_sample_of_onnxs_own_cases_give_their_published_outputs():
    cases = [case for case in conformance.node_cases(every=29) if conformance.passes_plainly(case)]
    faults = {case.name: fault for case in cases if (fault := conformance.stepping_faults(case))}
    assert len(cases) > 40
    assert not {name for name in faults if "16" not in name or "expanded" not in name}


def test_the_history_of_a_wide_graph_does_not_grow_with_the_square_of_its_width():
    class Counting:
        held_bytes = 0
        given = staticmethod(lambda *_: 0)
        run_node = staticmethod(lambda *_: [0])

    names = tuple(f"v{at}" for at in range(3000))
    nodes = [Node(name, "Neg", ("x",), (name,)) for name in names]
    run = Run(Graph(tuple(nodes), {}, ("x",), names), Counting(), 1 << 30, lambda _: None)
    tracemalloc.start()
    run.step(len(names) - 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 48 << 20  # a table for each state would take 120 MiB


def test_a_wide_graph_goes_back_and_takes_a_replaced_value(debug):
    x = np.linspace(0, 1, 64, dtype=np.float32).reshape(4, 16)
    branches = np.sin(x * np.arange(2, 302, dtype=np.float32)[:, None, None])
    run = debug(wide(600), x).run("exported")
    while not run.done:
        run.step()
    np.testing.assert_allclose(run.outputs["y"], branches.max(0), atol=1e-4)
    run.back(10).replace("b7", 2.0)
    np.testing.assert_allclose(run.value("b280"), branches[280], atol=1e-4)
    assert (run.resume().outputs["y"] == 2).all()
