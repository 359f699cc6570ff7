"""The one owner of a debugged model's state."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gdebug.backend.capabilities import Unavailable, require
from gdebug.backend.config import Config, Mode
from gdebug.backend.executor import KERNEL_STATE
from gdebug.backend.planner import Plan
from gdebug.backend.protocol import Backend
from gdebug.backend.request import OpenRequest
from gdebug.backends import registry
from gdebug.backends.stand_in import STAND_IN_NOTICE, stand_in_loss
from gdebug.engine.analyses import ANALYSES, Question
from gdebug.engine.aside import Aside
from gdebug.engine.cursor import Cursor
from gdebug.engine.events import Closed, ConfigChanged, Events, ResultStored
from gdebug.engine.inputs import given_inputs
from gdebug.engine.optimizer import Optimizer
from gdebug.engine.results import Results, Stored
from gdebug.engine.settings import with_changes
from gdebug.engine.snapshot import OpenBackend, Snapshot
from gdebug.errors import CLOSED, UsageError, printable
from gdebug.progress import holding
from gdebug.recompute.api import Followed, Recompute


def first_config(request: OpenRequest, target: str | None, train: bool, inputs: Any) -> Config:
    mode = target or registry.default_target(request, train), train
    options = registry.options_of(mode).defaults(request)
    with request.sources.recording():
        return Config(*mode, inputs=given_inputs(request, inputs), options=options)


def _notice_writes(now: Snapshot) -> None:
    if not isinstance(now.can.notice_writes, Unavailable):
        with holding(KERNEL_STATE):
            now.can.notice_writes(now.base)


class Engine:
    def __init__(
        self,
        request: OpenRequest,
        config: Config,
        saved: Backend | None = None,
        has_plan: bool = False,
    ) -> None:
        """`saved` answers from a file, in place of the model. Without `has_plan`, a training step
        begins with its backend's default plan."""
        self.request, self.is_live, self.is_closed = request, saved is None, False
        self.events, self.results = Events(), Results()
        self.cursor = Cursor(self.events)
        self._saved = saved
        self._opened: dict[Mode, OpenBackend] = {}
        self._left: dict[Mode, Config] = {}
        """How the user left each other mode."""
        self.aside = Aside()
        self._configuring, self._swapping = threading.RLock(), threading.Lock()
        try:
            with self._working(request.is_pytorch):
                self._now = self._prepared(config, {}, has_plan)
        except BaseException:
            self.close()
            raise

    def snapshot(self) -> Snapshot:
        """A new one each time, since it reads the caller's state on first use."""
        return replace(self._now)

    def checked_snapshot(self) -> Snapshot:
        """Once borrowed weights are read, so that no result is paired with newer weights."""
        _notice_writes(now := self.snapshot())
        return now

    @property
    def modes(self) -> list[Mode]:
        """Those that this model can be shown in."""
        return registry.modes_for(self.request) if self.is_live else [self._now.base.mode]

    def check_open(self) -> None:
        if self.is_closed:
            raise UsageError(CLOSED)

    @contextmanager
    def _working(self, shares_state: bool) -> Iterator[None]:
        with (
            holding(KERNEL_STATE) if shares_state else nullcontext(),
            self.request.sources.recording(),
            np.errstate(all="warn", under="ignore"),  # numpy's defaults, whatever the user has set
        ):
            yield

    def _prepared(self, config: Config, switches: Mapping[str, bool], has_plan: bool) -> Snapshot:
        """Open and export what a config needs, so that it fails before it takes effect."""
        self.check_open()
        if config.mode not in self._opened:
            backend = self._saved or registry.open_backend(self.request, config)
            self._opened[config.mode] = OpenBackend(backend, Optimizer(backend))
        opened = self._opened[config.mode]
        config = opened.backend.resolve(replace(config, context=None))
        opened.backend.export(config)
        snapshot = Snapshot(opened, config, switches, 0, self.results)
        if has_plan or isinstance(can := opened.backend.can.recompute, Unavailable):
            return snapshot
        text, level, where = can.default_plan()
        try:
            plan = snapshot.step.configured(text, level) if text or level else Plan()
        except UsageError as error:
            raise UsageError(f"In {where}: {error}") from None
        return replace(snapshot, base=replace(config, recompute=plan, recompute_level=level))

    def _change(self, change: Callable[[Snapshot], Snapshot]) -> None:
        with self._swapping:
            self._now = replace(change(self._now), generation=self._now.generation + 1)
        self.events.emit(ConfigChanged())

    def configure(self, changes: Mapping[str, Any]) -> list[str]:
        """If one change is refused, none is made. Returns the notices that are new."""
        changes = dict(changes)
        with self._working(self.request.is_pytorch), holding(self._configuring):
            self.check_open()
            before = self.snapshot()
            old = before.base
            mode = changes.pop("target", None) or old.target, bool(changes.pop("train", old.train))
            config = old if mode == old.mode else self._entering(mode, old)
            if "inputs" in changes:
                sizes_in = require(before.can.new_inputs)
                given = given_inputs(self.request, changes.pop("inputs"))
                sizes = sizes_in(old, given.data)
                config = replace(config, inputs=given, dims=tuple(sizes.items()))
            has_plan = mode == old.mode or mode in self._left
            with self._taking_loss(changes.pop("loss", self.request.loss)):
                new = self.aside.brought_back(config, with_changes(config, changes), changes)
                after = self._prepared(new, before.switches, has_plan)
            self._left[old.mode] = old
            self.aside.note(config, after.base, changes)
            self._change(lambda now: replace(now, opened=after.opened, base=after.base))
        return [text for text in after.exported.notices if text not in before.exported.notices]

    def notices(self, now: Snapshot) -> list[str]:
        """What a page or a file says of this setting as a whole."""
        has_stand_in = now.base.train and self.request.loss is stand_in_loss
        more = now.base.inputs.caveat, STAND_IN_NOTICE * has_stand_in
        return [*now.exported.notices, *filter(None, more)]

    @property
    def has_trained(self) -> bool:
        """Whether a training step has been recorded, which fixes the loss."""
        return any(train for _, train in (self._now.base.mode, *self._left))

    @contextmanager
    def _taking_loss(self, loss: Any) -> Iterator[None]:
        """The loss stays only if the block ends well."""

        def take(request: OpenRequest) -> None:
            self.request = request
            for mode in [mode for mode in self._opened if mode[1]]:  # their step was refused
                self._opened.pop(mode).backend.close()

        before = self.request
        if loss is before.loss:
            yield
            return
        if self.has_trained or not self.is_live:
            raise UsageError(
                "The loss is fixed once a training step is recorded. For another, call "
                "gdebug.debug again with loss=."
            )
        take(replace(before, loss=loss))
        try:
            yield
        except BaseException:
            take(before)
            raise

    def _entering(self, mode: Mode, old: Config) -> Config:
        """Options and the plan are each mode's own. The device and the inputs are the model's."""
        kind = registry.options_of(mode)
        shared = {
            name: getattr(old.options, name)
            for name, option in old.options.declared().items()
            if option.is_shared and mode[0] == old.target and name in kind.declared()
        }
        first = Config(*mode, options=replace(kind.defaults(self.request), **shared))
        config = self._left.get(mode, first)
        config = with_changes(config, {"device": old.device})
        return replace(config, dims=old.dims, inputs=old.inputs)

    @property
    def other_plans(self) -> list[str]:
        """The targets whose training step has a recompute plan, and is not the present mode."""
        now = self._now.base.mode
        return [mode[0] for mode, left in self._left.items() if left.recompute and mode != now]

    def switch(self, switches: Mapping[str, bool] | None) -> None:
        """Switch these passes on or off. None goes back to the defaults."""
        self._change(
            lambda now: replace(
                now, switches={} if switches is None else {**now.switches, **switches}
            )
        )

    def take_context(self, changed: Snapshot) -> None:
        """Export for the caller's new state, and tell of it as of any other change."""
        with self._working(True):
            changed.backend.export(changed.config)
        self._change(lambda now: now)

    def add_pass(self, function: Callable[..., Any], name: str, description: str) -> None:
        snapshot = self.snapshot()
        require(snapshot.can.custom_passes)(function, name, description)
        self.results.discard(*snapshot.base.mode)
        snapshot.opened.optimizer.clear()
        self._change(lambda now: now)

    def set_plan(self, mode: Mode, plan: Plan, level: int, **more: Any) -> None:
        """For the mode that it was worked out in, which the user may have left since."""
        with holding(self._configuring):
            changes: dict[str, Any] = {"recompute": plan, "recompute_level": level, **more}
            if mode == self._now.base.mode:
                self._change(lambda now: replace(now, base=replace(now.base, **changes)))
            else:
                self._left[mode] = replace(self._left[mode], **changes)

    def recompute(self, followed: Followed = nullcontext) -> Recompute:
        return Recompute(
            lambda: self.snapshot().step, self.set_plan, self.request.sources, followed
        )

    def question(self, name: str, snapshot: Snapshot, graph: str) -> Question:
        return Question(
            snapshot, graph, partial(self.events.emit, ResultStored(name)), self.request.sources
        )

    def analyze(
        self, name: str, snapshot: Snapshot, graph: str = "optimized", **parameters: Any
    ) -> Any:
        """Compute a result and store it. Where it cannot be computed, the stored one."""
        if (analysis := ANALYSES[name]).needs == "run":
            _notice_writes(snapshot)
        graph = snapshot.graph_name(graph)
        keys = {  # a file holds them, so a function goes by its name
            key: getattr(value, "__name__", repr(value)) if callable(value) else value
            for key in analysis.keyed_by
            if (value := parameters.get(key)) is not None
        }
        stored = [
            s for s in self.results.under(snapshot.config) if (s.name, s.graph) == (name, graph)
        ]
        fitting = [s for s in stored if s.parameters in (None, keys)] or ([] if keys else stored)
        needed = analysis.needs and getattr(snapshot.can, analysis.needs)
        if fitting and (analysis.is_repeatable or isinstance(needed, Unavailable)):
            return fitting[-1].value
        if isinstance(needed, Unavailable) and not self.is_live:
            lacking = f"The file holds no such result of {name}() for this setting."
            raise needed.error(f"{lacking} {needed.reason}")
        require(needed)
        binds = self.request.is_pytorch and not analysis.depends_on_inputs
        with self._working(binds or snapshot.backend.info.runs_in_kernel):
            value = analysis.run(self.question(name, snapshot, graph), **parameters)
        self.store(name, snapshot, graph, value, keys)
        return value

    def refine(
        self, name: str, snapshot: Snapshot, graph: str = "optimized", **parameters: Any
    ) -> Iterator[Any]:
        """For someone who waits: a first result, and then perhaps a better one. Each is stored."""
        return ANALYSES[name].refine(partial(self.analyze, name, snapshot, graph, **parameters))

    def store(
        self, name: str, snapshot: Snapshot, graph: str, value: Any, keys: Mapping[str, Any] | None
    ) -> None:
        kind = ANALYSES[name]
        depends = kind.depends_on_plan, kind.depends_on_inputs, kind.depends_on_tuning
        self.results.store(Stored(name, graph, snapshot.config, value, keys, *depends))
        self.events.emit(ResultStored(name))

    def clear_cache(self) -> None:
        self.request.caches.clear()
        for opened in list(self._opened.values()):
            opened.optimizer.clear()
            opened.planners.clear()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.events.emit(Closed())
        self.cursor.forget_runs()
        self.results.clear()
        self.clear_cache()
        for opened in self._opened.values():
            opened.backend.close()

    def __getstate__(self) -> None:
        raise UsageError(
            "A session cannot be pickled or copied: it owns processes. Write it with save(), or "
            "call gdebug.debug in the other process."
        )

    def __str__(self) -> str:
        now = self.snapshot()
        state = "closed" if self.is_closed else f"{len(now.exported.graph.nodes):,} nodes exported"
        return printable(f"<gdebug.Session {now.backend.info.title}: {state}>")
