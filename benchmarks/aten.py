"""The torch backend on BERT-base, against a forward pass and against TorchLens."""

import statistics
from collections.abc import Callable

import torch
import torchlens

import gdebug
from benchmarks.measure import seconds, show
from benchmarks.models import example_inputs, pretrained
from gdebug.backends.aten.tracing import trace
from gdebug.backends.pytorch.export import export_program
from gdebug.backends.pytorch.modules import Call


def main() -> None:
    model = pretrained("bert").eval()
    inputs = {name: torch.tensor(data) for name, data in example_inputs("bert").items()}
    session = gdebug.debug(model, inputs, target="torch")

    def forward() -> None:
        with torch.no_grad():
            model(**inputs)

    def step_through() -> None:
        run = session.run()
        while not run.done:
            run.step()

    def against_forward(what: str, work: Callable[[], object], goal: float | None) -> None:
        work()
        pairs = [(seconds(work), seconds(forward)) for _ in range(7)]
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        show(what, ours, plain, goal)

    against_forward("stepping", step_through, 2)
    against_forward("tracing", lambda: trace(model, Call((), inputs)), 2)

    def switch(name: str) -> None:
        session.passes.reset()
        session.passes.disable(name)
        session.diff()

    export = seconds(lambda: export_program(model, Call((), inputs)), 3)
    fired = [found.name for found in session.passes if found.fired]
    times = [seconds(lambda: switch(name)) for name in fired]  # noqa: B023
    show("a pass switch, against torch.export", statistics.median(times), export, 0.1)
    # Last, since TorchLens leaves its wrappers around torch's functions.
    against_forward("TorchLens's trace", lambda: torchlens.trace(model, (), inputs), None)


if __name__ == "__main__":
    main()
