"""What a pass switch costs on unoptimized BERT-base, against building one plain session."""

import statistics

import gdebug
from benchmarks.measure import plain_session, seconds, show
from benchmarks.models import exported

PASSES = (
    "MatMulAddFusion",
    "SkipLayerNormFusion",
    "ReshapeFusion",
    "GemmActivationFusion",
    "ConstantSharing",
)


def main() -> None:
    path = exported("bert")
    plain = seconds(lambda: plain_session(path), 5)
    with gdebug.debug(path) as session:
        session.diff()

        def switch(name: str) -> None:
            session.passes.reset()
            session.passes.disable(name)
            session.diff()

        for what, goal in (("a new setting", 1.5), ("a setting seen before", 0.1)):
            times = [seconds(lambda: switch(name)) for name in PASSES]  # noqa: B023
            show(f"{what}, with its diff", statistics.median(times), plain, goal)


if __name__ == "__main__":
    main()
