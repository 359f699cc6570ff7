"""Stepping BERT-base against one plain run, and summarizing its values against Polygraphy."""

import statistics
import sys
from pathlib import Path

import gdebug
from benchmarks.measure import plain_session, run_program, seconds, show
from benchmarks.models import example_inputs, exported

_SUMMARIES = """
import sys, gdebug
run = gdebug.debug(sys.argv[1]).run("exported")
while not run.done:
    for name in run.step().node.writes:
        run.summary(name)
"""


def main() -> None:
    path, inputs = exported("bert"), example_inputs("bert")
    session = plain_session(path)
    plain = seconds(lambda: session.run(None, inputs), 9)
    with gdebug.debug(path, inputs) as debugged:

        def step_through() -> None:
            run = debugged.run()
            while not run.done:
                run.step()

        show("the first run, which builds weights and kernels", seconds(step_through), plain, None)
        pairs = [
            (seconds(step_through), seconds(lambda: session.run(None, inputs), 3)) for _ in range(9)
        ]
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        show("a later run, one step() at a time", ours, plain, 3)
    polygraphy = Path(sys.executable).with_name("polygraphy")
    theirs = run_program([polygraphy, "run", path, "--onnxrt", "--onnx-outputs", "mark", "all"])
    whole = run_program([sys.executable, "-c", _SUMMARIES, path])
    show("every value summarized, whole program", whole[0], theirs[0], 0.5)
    show("its peak memory, workers included", whole[1], theirs[1], 1, "MB")


if __name__ == "__main__":
    main()
