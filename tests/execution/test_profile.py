import json

import pytest

import gdebug
from tests.models import LOOP_INPUTS, loop, normal, parse


def lopsided():
    return parse(
        """g (float[384,384] x) => (float[1,1] y) {
            ["/heavy/inner/MatMul"] p = MatMul(x, w)
            ["/light/ReduceMax"] m = ReduceMax(p)
            ["/light/Sin"] y = Sin(m)
        }""",
        w=normal(384, 384),
    )


@pytest.mark.parametrize("graph", ["exported", "optimized"])
@pytest.mark.slow
def test_nodes_ops_and_scopes_add_up(debug, device, graph):
    s = debug(lopsided(), device=device)
    profile = s.profile(graph, warmup=1, repeats=3)
    seconds = {row.name: row.seconds for row in profile.nodes}
    scopes = {row.name: row for row in profile.scopes}
    assert seconds.keys() == {node.name for node in getattr(s, graph).nodes}
    assert seconds["/heavy/inner/MatMul"] > 0
    assert sum(row.seconds for row in profile.ops) == pytest.approx(sum(seconds.values()))
    assert sum(row.share for row in profile.ops) == pytest.approx(1)
    assert (
        scopes["heavy"].seconds == scopes["heavy.inner"].seconds == seconds["/heavy/inner/MatMul"]
    )
    assert {sample.device for sample in profile.samples} == {device}
    assert min(profile.seconds, profile.setup_seconds, profile.first_run_seconds) > 0


def test_the_trace_has_each_iteration_of_a_body(debug, tmp_path):
    profile = debug(loop(), LOOP_INPUTS).profile(repeats=1)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [
        [event["name"] for event in events].count(name) for name in ("loop", "twice", "minus")
    ] == [1, 3, 2]
    assert {event["ph"] for event in events} == {"X"}
    assert {row.name for row in profile.ops} == {"Abs", "Loop"}


def test_one_cold_run_is_called_rough_and_shows_no_spread(debug):
    s = debug(lopsided())
    rough, full = s.profile(warmup=0, repeats=1), s.profile(warmup=1, repeats=3)
    assert (rough.to_dict()["is_rough"], full.is_rough) == (True, False)
    assert "1 run timed, with no warm-up" in str(rough)
    assert ("±" in str(rough), "±" in str(full)) == (False, True)


def test_no_repeats_is_refused(debug):
    with pytest.raises(gdebug.UsageError, match="repeats"):
        debug(lopsided()).profile(repeats=0)
