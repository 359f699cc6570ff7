"""Resuming and stepping BERT-base against a plain session, and summarizing against Polygraphy.

Name `runs`, `first` or `summaries` for one part.
"""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import gdebug
from benchmarks.measure import plain_session, run_program, seconds, show
from benchmarks.models import example_inputs, exported
from benchmarks.scale import alone

_SUMMARIES = """
import sys, gdebug
run = gdebug.debug(sys.argv[1]).run("exported")
while not run.done:
    for name in run.step().node.writes:
        run.summary(name)
"""
_SWITCHED = ("GeluFusionL2", "SkipLayerNormFusion", "GemmActivationFusion", "ReshapeFusion")
_REST_SECONDS = 0.05  # for the other side's threads to stop spinning


def in_turns(works: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The median seconds of each, after one turn to warm up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(turns + 1):
        for name, work in works.items():
            time.sleep(_REST_SECONDS)
            times[name].append(seconds(work))
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def step_through(session: gdebug.Session) -> gdebug.Run:
    run = session.run()
    while not run.done:
        run.step()
    return run


def runs() -> None:
    path, inputs = exported("bert"), example_inputs("bert")
    plain = plain_session(path)
    with gdebug.debug(path, inputs) as s:
        late = s.optimized.nodes[-2]
        goals = {
            "resume() to the end": (lambda: s.run().resume(), 1.05),
            "… to a breakpoint on a late node": (lambda: s.run().break_on(late).resume(), 1.05),
            "… watching for NaN and Inf": (lambda: s.run().break_on(nonfinite=True).resume(), None),
            "every node, one step() at a time": (lambda: step_through(s), 1.2),
        }
        works = {name: work for name, (work, _) in goals.items()}
        times = in_turns({"plain": partial(plain.run, None, inputs), **works}, 21)
        for name, (_, goal) in goals.items():
            show(name, times[name], times["plain"], goal)


def _plain_first_run() -> float:
    return seconds(lambda: plain_session(exported("bert")).run(None, example_inputs("bert")))


def _first_runs() -> list[float]:
    """Of the first setting, and of some later ones."""
    with gdebug.debug(exported("bert"), example_inputs("bert")) as s:
        assert s.passes[_SWITCHED[0]].name  # imports onnxscript, once for a process
        times = [seconds(lambda: s.run().resume())]
        for name in _SWITCHED:
            s.passes.disable(name)
            times.append(seconds(lambda: s.run().resume()))
    return times


def first() -> None:
    """Each side in a new process, since memory that a process has used before is quicker."""
    exported("bert")
    turns = [(alone(_plain_first_run), alone(_first_runs)) for _ in range(5)]
    plain = statistics.median(plain for plain, _ in turns)
    earliest = statistics.median(ours[0] for _, ours in turns)
    later = statistics.median(each for _, ours in turns for each in ours[1:])
    show("the first run of a session's first setting", earliest, plain, 1.2)
    show("the first run after a pass switch", later, plain, 1.2)


def summaries() -> None:
    path, polygraphy = exported("bert"), Path(sys.executable).with_name("polygraphy")
    theirs = run_program([polygraphy, "run", path, "--onnxrt", "--onnx-outputs", "mark", "all"])
    whole = run_program([sys.executable, "-c", _SUMMARIES, path])
    show("every value summarized, whole program", whole[0], theirs[0], 0.5)
    show("its peak memory, workers included", whole[1], theirs[1], 1, "MB")


def main() -> None:
    for part in (runs, first, summaries):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()


if __name__ == "__main__":
    main()
