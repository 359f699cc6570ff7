"""Running samples on the export that takes them, with sessions that are built once."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import Inputs, Pipeline, Runner, Unavailable, require
from gdebug.backend.config import GivenInputs
from gdebug.backend.optimized import Optimized
from gdebug.backend.samples import Binder, BoundSample, OtherExport
from gdebug.backend.subject import Subject
from gdebug.errors import OptimizerError
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.judge import Judge
from gdebug.verdicts.trials import repeated

_MOST_OPEN = 32
_NO_STEPS = Unavailable("steps= is for inference: a training step is checked one call at a time.")


class Bench:
    """One export: its two runners and its judge."""

    def __init__(
        self, subject: Subject, criterion: Criterion, optimize: Callable[[], Optimized]
    ) -> None:
        self.subject, self.judge = subject, Judge(subject, criterion, optimize)
        self._runners: dict[bool, Runner] = {}
        self._refusals: dict[bool, str] = {}
        self._stack = ExitStack()

    def run(self, optimize: bool, inputs: Inputs) -> Mapping[str, Any]:
        if optimize in self._refusals:  # it would be refused again, for every sample
            raise OptimizerError(self._refusals[optimize])
        try:
            if optimize not in self._runners:
                opening = require(self.subject.can.run)(Pipeline(self.subject.config, optimize))
                self._runners[optimize] = self._stack.enter_context(opening)
            return repeated(lambda: self._runners[optimize](inputs))
        except OptimizerError as error:
            self._refusals[optimize] = str(error)
            raise

    def close(self) -> None:
        self._stack.close()


class Benches:
    def __init__(
        self, subject: Subject, criterion: Criterion, optimize: Callable[[], Optimized]
    ) -> None:
        self._subject, self._criterion, self._optimize = subject, criterion, optimize
        self._open: dict[Hashable, Bench] = {}

    def for_export(self, other: OtherExport | None) -> Bench:
        key = other and other.key
        self._open[key] = bench = self._open.pop(key, None) or self._new(other)
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return bench

    def _new(self, other: OtherExport | None) -> Bench:
        if other is None:
            return Bench(self._subject, self._criterion, self._optimize)
        subject = Subject(self._subject.backend, other.config)
        return Bench(
            subject, self._renaming(subject), lambda: subject.backend.optimize(other.config)
        )

    def _renaming(self, subject: Subject) -> Criterion:
        """Each export names its outputs anew. The user's metric knows the session's names."""
        metric, own = self._criterion.metric, self._subject.exported.graph.outputs
        outputs = subject.exported.graph.outputs
        if not callable(metric) or len(own) != len(outputs):
            return self._criterion
        names = dict(zip(outputs, own, strict=True))

        def renamed(*sides: dict[str, Any]) -> float:
            return metric(*({names.get(n, n): data for n, data in s.items()} for s in sides))

        return replace(self._criterion, metric=renamed)

    def close(self) -> None:
        for bench in self._open.values():
            bench.close()


def binder_of(subject: Subject, is_followed: bool) -> Binder:
    """The backend's own, or else one that binds each sample as `configure` would."""
    backend, config, own = subject.backend, subject.config, subject.can.samples
    if not isinstance(own, Unavailable):
        return own(config, is_followed)
    if is_followed:
        require(_NO_STEPS)

    def bind(given: GivenInputs, dims: Mapping[str, int]) -> BoundSample:
        graph = backend.export(config).graph  # which also keeps it in the backend's cache
        is_own = given is config.inputs
        sizes = dict(config.dims) if is_own else require(subject.can.new_inputs)(config, given.data)
        wanted = replace(config, inputs=given, dims=tuple(sorted({**sizes, **dims}.items())))
        exported = backend.export(wanted)
        other = (
            None
            if exported.graph is graph
            else OtherExport(exported.graph, wanted, "for its shapes")
        )
        data = Unavailable("Give this row's sizes to configure as dims=.") if dims else given.data
        reference = exported.reference()
        return BoundSample(exported.inputs, data, reference, _NO_STEPS, other, exported.outside)

    return bind
