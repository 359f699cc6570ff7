"""Many samples of one module, on as few exports as serve them."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gdebug.backend.capabilities import Inputs, Unavailable
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.samples import BoundSample, OtherExport
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.pytorch.calls import call_with, feeds_of, held_to
from gdebug.backends.pytorch.axes import Axes, resized_along, swept_axes
from gdebug.backends.pytorch.bounds import within
from gdebug.backends.pytorch.eager import EagerRun, run_eagerly
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call
from gdebug.errors import InputError, ModelError

if TYPE_CHECKING:
    from gdebug.backends.onnx.pytorch.modules import ModuleExport, ModuleOrigin

_MOST_TRIES = 12
_UNFIT = "The export does not take the model's own inputs."


class ModuleSamples:
    """A sample that the session's export does not take gets one with every axis open whose size
    has varied so far."""

    def __init__(self, origin: "ModuleOrigin", config: Config, is_followed: bool) -> None:
        self._origin, self._config, self._is_followed = origin, config, is_followed
        self._own = origin.export_of(config.inputs, dict(config.dims))
        self._example, self._versions = origin.calls.get(config.inputs), origin.versions()
        self._shapes = {self._own.structure: [t.shape for t in self._example.tensors()]}
        self._varied: dict[Hashable, set[tuple[int, int]]] = {}
        self._others: dict[ModuleExport, OtherExport] = {}
        self._refused: dict[Hashable, str] = {}
        self._tries = 0

    def bind(self, given: GivenInputs, dims: Mapping[str, int]) -> BoundSample:
        origin, config = self._origin, self._config
        call = origin.calls.get(given)
        if given is config.inputs:
            own = origin.bind(given, dict(config.dims))
            if own.is_synthetic and not dims:
                inputs = Inputs(own.inputs, is_synthetic=True)
                return BoundSample(inputs, given.data, own.reference(), Unavailable(_UNFIT))
            call = call_with(own.source, call, own.inputs)
        example = origin.calls.get(given)
        if dims:
            source = self._export_for(call, dims).source
            call = call_with(source, call, origin.sized(source, feeds_of(source, call), dims))
        return self._bound(call, dims, resized_from=example)

    def _bound(
        self,
        call: Call,
        names: Collection[str],
        after: EagerRun | None = None,
        resized_from: Call | None = None,
    ) -> BoundSample:
        run = partial(run_eagerly, self._origin.module, call, after, self._is_followed)
        eager = within(self._origin.store.limits, call, resized_from or call, run)
        export = self._export_for(call, names)
        if (inputs := feeds_of(export.source, call)) is None:
            raise InputError(_UNFIT)

        def then(arrays: Mapping[str, Any]) -> BoundSample:
            return self._bound(call_with(export.source, call, arrays), names, eager)

        is_current = export.versions == self._versions
        return BoundSample(
            Inputs(inputs),
            call.as_given(),
            held_to(export.source, eager) if is_current else WEIGHTS_CHANGED,
            then,
            None if export is self._own else self._other(export, call),
            export.outside(call),
        )

    def _other(self, export: "ModuleExport", call: Call) -> OtherExport:
        if export not in self._others:
            given = GivenInputs(call)
            self._origin.chosen[given] = {frozenset(): export}
            shapes = feeds.axes_of(export.source.file.model).items()
            listed = ", ".join(
                f"{name} [{', '.join('?' if isinstance(d, str) else str(d) for d in shape)}]"
                for name, shape in list(shapes)[:3]
            )
            words = f"for {listed}{', …' * (len(shapes) > 3)}"
            config = replace(self._config, inputs=given, dims=())
            self._others[export] = OtherExport(
                export, config, words, self._example.built_in_unlike(call)
            )
        return self._others[export]

    def _export_for(self, call: Call, names: Collection[str]) -> "ModuleExport":
        if self._own.serves(call, names):
            return self._own
        found = self._origin.serving(call, names)
        if found and found.versions == self._own.versions:
            return found
        if self._own.versions != self._versions:
            raise ModelError(f"This sample needs another export. {WEIGHTS_CHANGED.reason}")
        is_alike = call.signature(with_sizes=False) == self._own.structure
        known = self._own.sizes if is_alike else {}
        named = swept_axes(self._example if is_alike else call, names, known)
        if known:  # what the session's export has baked in, this one must have too
            call = resized_along(call, named, known)
        axes = self._with_varied(call, named)
        optional = {n for own in axes for n in own.values()} - {*known, *names}
        try:
            return self._export(call, axes, optional)
        except ModelError:
            if not optional:
                raise
        return self._export(call, named, set())

    def _with_varied(self, call: Call, named: Axes) -> Axes:
        structure, shapes = call.signature(with_sizes=False), [t.shape for t in call.tensors()]
        first = self._shapes.setdefault(structure, shapes)
        varied = self._varied.setdefault(structure, set())
        for at, shape in enumerate(shapes):
            varied.update((at, axis) for axis, size in enumerate(shape) if size != first[at][axis])
        return [
            {
                a: f"input{at}_axis{a}"
                for a, size in enumerate(shape)
                if size > 1 and (at, a) in varied
            }
            | named[at]
            for at, shape in enumerate(shapes)
        ]

    def _export(self, call: Call, axes: Axes, optional: Collection[str]) -> "ModuleExport":
        key = call.signature(with_sizes=not any(axes)), repr(axes)
        if key in self._refused:
            raise ModelError(self._refused[key])
        if self._tries == _MOST_TRIES:
            raise ModelError(
                f"This sample needs another export, and {_MOST_TRIES} were tried already: "
                "the model fixes its sizes when it is exported. Pad the samples to a few shapes."
            )
        self._tries += 1
        try:
            return self._origin.export_anew(call, axes, optional)
        except ModelError as error:
            self._refused[key] = str(error)
            raise
