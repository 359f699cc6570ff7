"""Resuming runs many nodes in one call. Single steps and a plain session are the oracles."""

import random

import numpy as np
import pytest

import gdebug
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.progress import Task
from tests.backends.test_worker import wait_until_dead, workers
from tests.models import normal, parse, plain_run

BUDGETS = [0, 1 << 20, 1 << 30]
"""Nothing is kept; results are too large to keep on the way; all of them are kept."""
X = normal(64, 128)


def layers():
    """Products with weights, views, float16 chains, a Constant, an If and a result with no use."""
    layer = """
        [dot#] m# = MatMul(v#, w#) flat# = Reshape(m#, row) unused# = Abs(m#)
        [half#] h# = Cast<to = 10>(flat#) t# = Tanh(h#) p# = Mul(t#, h#) f# = Cast<to = 1>(p#)
        c# = Constant<value_float = 0.25>() [scale#] q# = Mul(f#, c#) size# = Shape(v#)
        back# = Reshape(q#, size#) [sum#] s# = Add(back#, v#)
        v@ = If<then_branch = a () => (float[64,128] i#) { k# = Sin(s#) [inner#] i# = Neg(k#) },
                else_branch = b () => (float[64,128] j#) { j# = Cos(s#) }>(yes)
    """
    body = "".join(layer.replace("#", str(at)).replace("@", str(at + 1)) for at in range(3))
    return parse(
        f"""g (float[64,128] v0, bool yes) => (float[64,128] y) {{
            {body} square = Mul(v3, v3) [root] r = Sqrt(square) n = Neg(r) y = Add(n, v3)
        }}""",
        row=np.array([-1]),
        **{f"w{at}": normal(128, 128, seed=at + 1) / 8 for at in range(3)},
    )


@pytest.fixture(scope="module")
def s():
    with gdebug.debug(layers(), (X, True)) as session:
        session.run("exported").resume()  # a node's first run is always a single step
        yield session


@pytest.fixture
def calls(monkeypatch):
    """The nodes that ran alone."""
    alone, run_node = [], OnnxExecutor.run_node
    monkeypatch.setattr(
        OnnxExecutor, "run_node", lambda *given: alone.append(given[1]) or run_node(*given)
    )
    return alone


def bits(run, names):
    return {name: (data := run.value(name)).dtype.str + data.tobytes().hex() for name in names}


def stepped(run):
    """Every value, read as it is made. A run with no history computes nothing ahead."""
    found = {}
    while not run.done:
        found |= bits(run, run.step().node.writes)
    return found


@pytest.mark.parametrize("graph", ["exported", "optimized"])
def test_resuming_gives_every_value_that_stepping_gives(s, calls, graph):
    expected = stepped(s.run(graph, history_bytes=0))
    assert len(calls) >= len(getattr(s, graph).nodes)
    for budget in BUDGETS:
        calls.clear()
        run = s.run(graph, history_bytes=budget).resume()
        assert {node.op for node in calls} == {"If"}
        assert bits(run, reversed(expected)) == expected
        assert stepped(run.restart()) == expected


def test_resuming_gives_what_a_plain_session_gives(s):
    expected = plain_run(layers(), {"v0": X, "yes": np.array(True)}, "ORT_ENABLE_ALL")
    np.testing.assert_array_equal(s.run().resume().outputs["y"], expected["y"])


@pytest.mark.parametrize("budget", BUDGETS)
def test_any_moves_end_where_single_steps_do(s, budget):
    nodes, chance = s.exported.nodes, random.Random(budget)
    expected, run = (
        stepped(s.run("exported", history_bytes=0)),
        s.run("exported", history_bytes=budget),
    )
    for _ in range(30):
        at = chance.randrange(len(nodes))
        if chance.random() < 0.3:
            run.goto(nodes[at])
        elif at < run.position:
            run.back(run.position - at - 1)
        elif chance.random() < 0.5:
            run.step(at + 1 - run.position)
        else:
            assert run.break_on(node=nodes[at]).resume().reason == f"node {nodes[at].name}"
            run.breakpoints.clear()
        assert (run.node, run.position, run.progress) == (nodes[at], at + 1, at + 1)
        assert {row.cells[0] for row in run.table().rows} == {*run.node.reads, *run.node.writes}
        names = [*run.node.writes, *chance.choice(nodes[: at + 1]).writes]
        assert bits(run, names) == {name: expected[name] for name in names}
        if at + 1 < len(nodes) and nodes[at + 1].op != "Constant":
            with pytest.raises(gdebug.UsageError, match="not computed yet"):
                run.value(nodes[at + 1].writes[0])


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize(("at", "name"), [("half0", "h0"), ("half0", "w1"), ("scale1", "v1")])
def test_a_replaced_value_flows_through_a_resumed_run(s, budget, at, name):
    slow = s.run("exported", history_bytes=0).goto(at).replace(name, 0.5)
    expected = stepped(slow)
    run = s.run("exported", history_bytes=budget).goto(at).replace(name, 0.5)
    for _ in range(2):  # the second time, it comes by the replacement on its way
        assert run.resume().standing("y").depends_on == (name,)
        assert bits(run, expected) == expected
        assert run.standing("c2").depends_on == run.standing("m0").depends_on == ()
        run.back(run.position)
    assert expected["y"] != bits(run.restart().resume(), ["y"])["y"]


@pytest.mark.parametrize("budget", BUDGETS)
def test_each_kind_of_breakpoint_stops_a_resumed_run(s, budget):
    def stops(run):
        return list(iter(lambda: run.resume().reason and run.node.name, None))

    def start():
        return s.run("exported", history_bytes=budget)

    assert stops(start().break_on(op="MatMul")) == ["dot0", "dot1", "dot2"]
    assert stops(start().break_on(node="inner1").break_on(node="sum2")) == ["inner1", "sum2"]
    seen = []
    assert not stops(start().break_on(when=lambda run: seen.append(run.node)))
    assert [node for node in seen if node in s.exported.nodes] == list(s.exported.nodes)

    run = start().break_on(nonfinite=True)
    assert not stops(run)
    overflows = run.restart().replace("v0", X * 30_000)
    assert overflows.resume().node.name == "half0"
    assert "Inf, and its inputs are finite" in overflows.reason


def test_a_condition_may_replace_what_was_computed_ahead(s):
    def change(run):
        if run.node.name == "scale2":
            run.replace("q2", 1)

    expected = stepped(s.run("exported", history_bytes=0).goto("scale2").replace("q2", 1))
    assert bits(s.run("exported").break_on(when=change).resume(), expected) == expected


def test_a_node_that_fails_on_the_way_is_the_one_reported(s):
    run = s.run("exported", history_bytes=0).goto("dot1").replace("v1", normal(3, 5))
    with pytest.raises(gdebug.RunError, match=r"Reshape node .* failed on q1 float32\[8192\]"):
        run.resume()
    assert (run.node.outputs, run.next_node.outputs) == (("size1",), ("back1",))
    assert run.value("size1").tolist() == [3, 5]


def test_a_cancelled_resume_goes_on_from_where_it_was(s, monkeypatch):
    expected, task = bits(s.run("exported").resume(), ["y"]), Task()
    run_batch = OnnxExecutor.run_batch
    monkeypatch.setattr(OnnxExecutor, "run_batch", lambda *a: (run_batch(*a), task.cancel())[0])
    run = s.run("exported", history_bytes=0)
    with task.active(), pytest.raises(gdebug.Cancelled):
        run.resume()
    assert run.node.name == "sum0"
    assert bits(run.resume(), ["y"]) == expected


def test_a_run_is_resumed_after_its_worker_died_in_a_batch(s, monkeypatch):
    expected, call = bits(s.run("exported").resume(), ["y"]), OnnxExecutor._call

    def dying(executor, doing, method, *arguments):
        if method != "run_batch":
            return call(executor, doing, method, *arguments)
        for worker in (doomed := workers()):
            worker.kill()
        wait_until_dead(doomed)
        raise gdebug.CrashError("SIGSEGV")

    monkeypatch.setattr(OnnxExecutor, "_call", dying)
    assert bits(s.run("exported").resume(), ["y"]) == expected


def test_draws_and_loops_outlast_resuming_and_going_back(debug):
    model = parse(
        """g (float[8] x) => (float[8] y) {
            a = Sin(x) b = Cos(a) r = RandomNormalLike<seed = 3.0>(b) c = Add(r, b) d = Tanh(c)
            e = Loop<body = b (int64 i, bool go, float[8] v) => (bool on, float[8] w) {
                on = Identity(go) t = Sin(v) u = Mul(t, d) [last] w = Add(u, v)
            }>(turns, "", d)
            f = Neg(e) y = Exp(f)
        }""",
        turns=np.array(4),
    )
    s = debug(model, x := normal(8))
    expected = plain_run(model, {"x": x})["y"]
    for budget in (0, 1 << 20):  # each run begins the seeded generator anew
        run = s.run("exported", history_bytes=budget).break_on(node="last")
        assert [run.resume().iteration for _ in range(5)] == [0, 1, 2, 3, None]
        np.testing.assert_array_equal(run.outputs["y"], expected)
        run.breakpoints.clear()
        np.testing.assert_array_equal(run.back(run.position).resume().outputs["y"], expected)


@pytest.mark.slow
def test_settings_share_the_folded_weights_that_are_equal_and_no_others(debug, monkeypatch):
    model = parse(
        """g (float[1,1024,2,2] x) => (float[1,1024,2,2] y, float[4,4096] z) {
            c = Conv(x, k) y = BatchNormalization(c, scale, shift, shift, scale)
            t = Transpose(w) f = Reshape(y, rows) n = Neg(t) z = MatMul(f, n)
        }""",
        k=normal(1024, 1024, 1, 1),
        scale=np.abs(normal(1024)) + 1,
        shift=normal(1024, seed=1),
        w=normal(4096, 1024, seed=2),
        rows=np.array([4, 1024]),
    )
    s, optimized, rewrite = debug(model, x := normal(1, 1024, 2, 2)), [], OnnxRunning.rewrite
    monkeypatch.setattr(OnnxRunning, "rewrite", lambda *a: optimized.append(a) or rewrite(*a))
    for off in ([], ["ConvBNFusion"], ["NchwcTransformer"], []):
        s.passes.reset()
        s.passes.disable(*off)
        found = s.run().resume().outputs
        for name, expected in plain_run(model, {"x": x}, "ORT_ENABLE_ALL", off).items():
            np.testing.assert_array_equal(found[name], expected)
    files = optimized[0][1].workspace.folder.glob("*.bin")
    assert len(optimized) == 4
    assert sum(file.stat().st_size for file in files) < 2.5 * model.ByteSize()


@pytest.mark.parametrize("name", ["row", "w0", "v0", "flat0", "size0"])
def test_a_value_is_a_copy_that_can_be_edited(s, name):
    run = s.run("exported").goto("sum0")
    (edited := run.value(name))[...] = 7
    assert not np.array_equal(run.value(name), edited)
