"""Moving about in loops, and values that the user replaced."""

import threading

import ml_dtypes
import numpy as np
import pytest

import gdebug
from gdebug.progress import Task
from tests.backends.test_worker import ENDLESS, wait_until_dead, workers
from tests.models import LOOP_INPUTS, loop, parse

# Each iteration multiplies by 6.
SIXFOLD = """g (float[2] x) => (float[2] z) {
    [loop] y = Loop(n, yes, x) <body = b (int64 i, bool c, float[2] v) => (bool on, float[2] w) {
        [add] twice = Add(v, v)
        [keep] on = Identity(c)
        [mul] w = Mul(twice, three)
    }>
    [last] z = Neg(y)
}"""


@pytest.fixture(scope="module")
def sixfold():
    model = parse(SIXFOLD, n=np.int64(3), yes=np.array(True), three=np.float32(3))
    with gdebug.debug(model, np.ones(2, "f4")) as s:
        yield s


@pytest.fixture
def run(sixfold):
    """After Add in iteration 1."""
    return sixfold.run("exported").step_into().step(3)


def test_a_value_of_an_earlier_iteration_is_neither_shown_nor_replaced(run):
    assert (run.node.name, run.iteration) == ("add", 1)
    for act in (run.value, lambda name: run.replace(name, 0)):
        with pytest.raises(gdebug.UsageError, match="not computed yet"):
            act("w")
    assert run.step(2).value("v").tolist() == [6, 6]
    assert run.resume().standing("twice").iterations == (("loop", 2),)
    assert run.standing("x").iterations == ()


def test_a_branch_that_this_iteration_did_not_take_has_no_values(debug):
    run = debug(loop(), LOOP_INPUTS).run("exported").goto("plus")
    (made,) = run.node.outputs
    with pytest.raises(gdebug.UsageError, match="not stepped into"):
        run.goto("minus").value(made)
    assert run.iteration == 1
    assert run.goto("plus").iteration == 0


def test_goto_stays_in_the_iteration_and_finds_a_loop_that_is_behind(run, sixfold):
    assert (run.goto("mul").iteration, run.value("w").tolist()) == (1, [36, 36])
    assert (run.goto("add").iteration, run.value("twice").tolist()) == (1, [12, 12])
    for done in (run.resume(), sixfold.run("exported").resume()):
        assert (done.goto("mul").iteration, done.value("w").tolist()) == (2, [216, 216])


def test_a_refused_goto_leaves_the_run_where_it_was(debug):
    model = parse(
        """g (float[2] x, bool c) => (float[2] z) {
            y = If<then_branch = t () => (float[2] p) { p = RandomNormalLike(x) },
                   else_branch = e () => (float[2] q) { [never] q = Neg(x) }>(c)
            z = Abs(y)
        }"""
    )
    run = debug(model, ([1, 2], True)).run("exported").resume()
    drawn = run.value("y")
    with pytest.raises(gdebug.UsageError, match="never stops"):
        run.goto("never")
    assert (run.done, run.position) == (True, 2)
    np.testing.assert_array_equal(run.back(2).step().value("y"), drawn)
    drawn = run.back().step_into().value("p")
    np.testing.assert_array_equal(run.back().step().value("y"), drawn)


def test_step_passes_over_a_body_that_was_entered_before(sixfold):
    run = sixfold.run("exported").step_into().back().step()
    assert (run.node.name, run.stack, run.position) == ("loop", [], 1)
    assert run.back().step_into().node.name == "add"


@pytest.mark.parametrize("budget", [0, 1 << 20])
def test_replacements_hold_however_the_run_comes_by_again(sixfold, budget):
    run = sixfold.run("exported", history_bytes=budget).step_into().step(3).replace("twice", 1)
    assert run.resume().outputs["z"].tolist() == [-18, -18]
    assert run.back(run.position).step(2).outputs["z"].tolist() == [-18, -18]
    assert run.standing("z").depends_on == ("twice",)
    run.back().replace("y", 5).back()
    assert 'takes your "twice", "y" again' in str(run)
    assert run.step_into().resume().outputs["z"].tolist() == [-5, -5]
    assert 'you replaced "twice", "y"' in str(run)
    assert (run.restart().replaced, run.resume().outputs["z"].tolist()) == ([], [-216, -216])


def test_only_what_follows_from_a_replaced_value_is_marked(run):
    run.replace("twice", 1).step(2)
    marks = {name: run.standing(name) for name in ("twice", "w", "on", "v", "three")}
    assert [name for name, it in marks.items() if it.is_replaced] == ["twice"]
    assert [name for name, it in marks.items() if it.depends_on] == ["w"]
    assert run.step().standing("twice").depends_on == ("twice",)


def test_a_replacement_that_nothing_would_read_is_refused(run):
    with pytest.raises(gdebug.UsageError, match="No later node reads"):
        run.replace("x", 0)
    assert run.replaced == []


@pytest.fixture(scope="module")
def typed():
    codes = {"uint8": 2, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16, "float32": 1}
    codes |= {"float8_e4m3fn": 17, "int4": 22, "uint64": 13}
    nodes = " ".join(f'"{n}" = Cast<to = {code}>(x)' for n, code in codes.items())
    backs = " ".join(f'"{n} back" = Cast<to = 1>("{n}")' for n in codes)
    model = parse(f"g (float[2] x) => (float[2] y) {{ {nodes} {backs} y = Neg(x) }}", opset=21)
    with gdebug.debug(model, np.ones(2, "f4")) as s:
        yield s.run("exported").step(len(codes))


@pytest.mark.parametrize(
    ("dtype", "held", "refused"),
    [
        ("uint8", [255, 0.0, [1, 2]], [300, -1, 2.7, np.nan, np.array([1, 256])]),
        ("int64", [2**63 - 1, -(2**63), [2**53 + 1, 2.0]], [1.9, 2**63, 2.0**63, np.inf, 10**400]),
        ("uint64", [2**64 - 1], [-1, 2**64]),
        ("bool", [True, 0], [2, 0.5]),
        ("int4", [-8, 7], [8]),
        ("float16", [65504, np.inf, np.nan, 0, [1, 1e-9]], [70000, 1e-9, [1, -70000]]),
        ("bfloat16", [0.1], [1e39]),
        ("float8_e4m3fn", [448], [1000, np.inf]),
        ("float32", [0.1, -np.inf], [1e39, 1j, "abc", None]),
    ],
)
def test_what_the_type_cannot_hold_is_refused(typed, dtype, held, refused):
    for data in held:
        items = data if isinstance(data, list) else [data] * 2
        expected = np.array(items, getattr(ml_dtypes, dtype, dtype))
        assert typed.replace(dtype, data).value(dtype).tobytes() == expected.tobytes()
    for data in refused:
        with pytest.raises(gdebug.UsageError, match=f"is {dtype} and cannot take that"):
            typed.replace(dtype, data)
    assert typed.value(dtype).tobytes() == expected.tobytes()


def test_a_run_computes_its_values_again_after_its_worker_died(run):
    run.replace("twice", 1).step()
    for worker in (doomed := workers()):
        worker.kill()
    wait_until_dead(doomed)
    assert run.value("v").tolist() == [6, 6]
    assert run.resume().outputs["z"].tolist() == [-18, -18]


def test_cancelling_other_work_keeps_a_paused_runs_random_values(debug):
    s = debug(parse(ENDLESS.replace("y = Loop", "r = RandomNormalLike(x) y = Loop")))
    paused, task = s.run("exported").step(), Task()
    drawn = paused.value("r")
    threading.Timer(0.5, task.cancel).start()
    with task.active(), pytest.raises(gdebug.Cancelled):
        s.run("exported").resume()
    np.testing.assert_array_equal(paused.value("r"), drawn)
