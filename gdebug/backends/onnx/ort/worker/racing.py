"""Timing several models in turn, so that a change in the machine's load falls on all alike."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from gdebug.backends.onnx.ort.worker.sessions import build_unspinning, fresh_log, run_whole
from gdebug.backends.onnx.ort.worker.settings import SessionSettings

_FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 6, 40, 400
_SECONDS_EACH, _PATIENCE = 0.2, 5


def race(
    models: Sequence[str], settings: SessionSettings, inputs: Sequence[Mapping[str, Any]]
) -> list[list[list[float]]]:
    """Seconds by model, input and round."""
    with fresh_log():
        sessions = [build_unspinning(model, settings) for model in models]
        seconds: list[list[list[float]]] = [[[] for _ in inputs] for _ in sessions]
        start, budget = time.perf_counter(), _SECONDS_EACH * len(sessions)
        for count in range(1, _MOST_ROUNDS + 1):
            for session, own in zip(sessions, seconds, strict=True):
                run_whole(session, inputs[0])  # the other models have emptied the caches
                for feeds, times in zip(inputs, own, strict=True):
                    started = time.perf_counter()
                    run_whole(session, feeds)
                    times.append(time.perf_counter() - started)
            spent = (time.perf_counter() - start) / budget
            is_enough = count >= _ENOUGH_ROUNDS or (count >= _FEWEST_ROUNDS and spent > 1)
            if is_enough and (spent > _PATIENCE or all(map(_is_steady, seconds))):
                break
    return seconds


def _is_steady(seconds: Sequence[Sequence[float]]) -> bool:
    """Whether the best times have come about more than once."""
    best, third = (sum(sorted(rounds)[at] for rounds in seconds) for at in (0, 2))
    return third < 1.04 * best
