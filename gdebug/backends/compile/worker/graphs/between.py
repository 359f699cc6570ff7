"""Running the Python between two graphs as one step."""

from collections.abc import Callable, Sequence
from typing import Any

from gdebug.backends.compile.worker.graphs.routines import Fixed
from gdebug.backends.compile.worker.tape import Finished, Replayer

RANDOM, PAST = "random_state", "python_state"


class Past(tuple[Finished, ...]):
    """What the visits so far have left. It is all that Python needs to go on from there."""


def python_step(
    replay: Callable[[Sequence[Finished]], Replayer],
    outputs: Sequence[str | Fixed] | None,
    wanted: Sequence[str | int],
) -> Callable[[dict[str, Any]], None]:
    """`outputs` are those of the visit before."""

    def run(variables: dict[str, Any]) -> None:
        past = tuple(variables.get(PAST, ()))
        if outputs is not None:
            ends = enumerate(outputs)
            left = [
                it.value if isinstance(it, Fixed) else variables[f"output {n}"] for n, it in ends
            ]
            keyed = (key.partition(" ") for key in variables)
            changed = {
                int(n): variables[f"argument {n}"] for kind, _, n in keyed if kind == "argument"
            }
            past += (Finished(left, changed, variables.get(RANDOM)),)
        variables[PAST] = Past(past)
        if wanted:
            ran = replay(past)
            found = dict[str | int, Any](enumerate(ran.arguments)) | ran.results
            variables.update({str(key): found.get(key, ran.random_state) for key in wanted})

    return run
