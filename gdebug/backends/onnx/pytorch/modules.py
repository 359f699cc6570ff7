"""A module or a function as an origin."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.protocol import Reference
from gdebug.backend.reference import NO_TENSOR, EagerRecord
from gdebug.backend.samples import Binder
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import torch_export
from gdebug.backends.onnx.model.origin import Binding, Origin
from gdebug.backends.onnx.model.source import OnnxSource, Store, adopt_export
from gdebug.backends.onnx.pytorch.calls import call_with, feeds_of, held_to, weight_versions
from gdebug.backends.onnx.pytorch.samples import ModuleSamples
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.axes import Axes, dynamic_axes, usual_dims
from gdebug.backends.pytorch.bounds import within
from gdebug.backends.pytorch.eager import EagerRun, run_eagerly, tried_eagerly
from gdebug.backends.pytorch.export import refuse_torchscript
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call, borrowed
from gdebug.backends.pytorch.programs import Constraints
from gdebug.backends.pytorch.state import watch_weights
from gdebug.cache import Cache
from gdebug.errors import InputError, ModelError
from gdebug.progress import report

_MOST_EXPORTS = 16
_EARLIER_WEIGHTS = f"{WEIGHTS_CHANGED.reason} Its present ones were not checked."


@dataclass(frozen=True, eq=False)
class ModuleExport:
    source: OnnxSource
    structure: Hashable
    """All of its call but the sizes."""
    axes: Axes
    optional: frozenset[str]
    """The axes that no one asked for. They are open so that it serves more samples."""
    sizes: Mapping[str, int]
    """Of the other axes, in its example."""
    constraints: Constraints
    versions: list[int]
    """Of the weights that it copied."""
    is_outdated: Callable[[], bool]

    def outside(self, call: Call) -> str:
        return self.constraints.broken_by([tensor.shape for tensor in call.tensors()])

    def serves(self, call: Call, names: Collection[str]) -> bool:
        """With the user's own open axes it is tried at every size, as it will be in production."""
        if self.structure != call.signature(with_sizes=False) or not self.sizes.keys() >= {*names}:
            return False
        for tensor, named in zip(call.tensors(), self.axes, strict=True):
            if any(tensor.shape[a] < 2 for a, name in named.items() if name in self.optional):
                return False  # the exporter takes an open size to be 2 or more
        try:
            feeds_of(self.source, call)
        except InputError:
            return False
        return bool(self.sizes) or not self.outside(call)


class ModuleOrigin(Origin):
    """It is exported again only for a call that no export so far serves."""

    def __init__(self, model: Any, store: Store) -> None:
        super().__init__(getattr(model, "__name__", type(model).__name__), store, from_torch=True)
        self.module = modules.as_module(model)
        self.calls = modules.BoundCalls(self.module)
        self.argument_names = modules.parameter_names(
            model.forward if model is self.module else model
        )
        self._exports: Cache[ModuleExport, ModuleExport] = Cache(_MOST_EXPORTS)
        self.chosen: WeakKeyDictionary[GivenInputs, dict[frozenset[str], ModuleExport]]
        self.chosen = WeakKeyDictionary()  # so that a config never changes its export

    def _export(
        self, call: Call, axes: Axes, optional: Collection[str]
    ) -> tuple[OnnxSource, Constraints]:
        weights = self.store.weights
        with borrowed(self.module, call):
            self.module.register_forward_hook(modules.keep_tensor_outputs)
            proto, constraints = torch_export.from_module(
                self.module, call, axes, weights, optional
            )
        if not proto.graph.output:
            raise ModelError(NO_TENSOR)
        return adopt_export(self.title, proto, self.store), constraints

    def _reference(self, call: Call, export: ModuleExport, eager: EagerRun | None) -> Reference:
        """`eager` is the result for this very call, if it has been run."""
        if export.versions != self.versions():
            return lambda: WEIGHTS_CHANGED
        record = held_to(export.source, eager or tried_eagerly(self.module, call))

        def reference() -> EagerRecord | Unavailable:
            if isinstance(record, Unavailable) or export.versions == self.versions():
                return record
            return replace(record, skipped=[*record.skipped, _EARLIER_WEIGHTS])

        return reference

    def _try_eagerly(self, call: Call) -> EagerRun | None:
        """Inputs that PyTorch itself refuses get its error, and not the exporter's."""
        return run_eagerly(self.module, call)

    def versions(self) -> list[int]:
        return weight_versions(self.module)

    def serving(
        self, call: Call, names: Collection[str], versions: list[int] | None = None
    ) -> ModuleExport | None:
        """Of several, the one with the fewest open axes. `versions` asks for those weights."""
        exports = sorted(self._exports.values(), key=lambda e: (len(e.optional), len(e.sizes)))
        exports = [export for export in exports if versions in (None, export.versions)]
        return next((export for export in exports if export.serves(call, names)), None)

    def export_anew(self, call: Call, axes: Axes, optional: Collection[str] = ()) -> ModuleExport:
        report("Exporting the model")
        source, constraints = self._export(call.copy(), axes, optional)
        sizes = {
            name: tensor.shape[axis]
            for tensor, named in zip(call.tensors(), axes, strict=True)
            for axis, name in named.items()
            if name not in optional
        }
        structure = call.signature(with_sizes=False)
        export = ModuleExport(
            source,
            structure,
            axes,
            frozenset(optional),
            sizes,
            constraints,
            self.versions(),
            watch_weights(self.module),
        )
        return self._exports.get(export, lambda: export)

    def export_of(self, given: GivenInputs, dims: Mapping[str, int]) -> ModuleExport:
        call, chosen = self.calls.get(given), self.chosen.setdefault(given, {})
        if (names := frozenset(dims)) not in chosen:
            found = self.serving(call, names, self.versions())
            chosen[names] = found or self.export_anew(call, dynamic_axes(call, dims))
        return chosen[names]

    def _bind(self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool) -> Binding:
        refuse_torchscript(self.module)
        call = self.calls.get(given)
        eager = None if self.chosen.get(given) else self._try_eagerly(call)
        export = self.export_of(given, usual_dims(call) if is_dynamic and not dims else dims)
        own = feeds_of(export.source, call)
        inputs = own if own is not None and not dims else self.sized(export.source, own, dims)
        if own is None:
            unfit = Unavailable("The export does not take the model's own inputs.")
            return Binding(export.source, inputs, True, lambda: unfit)
        if inputs is not own:
            example, call = call, call_with(export.source, call, inputs)
            try:
                eager = within(self.store.limits, call, example, lambda: self._try_eagerly(call))
            except (InputError, ModelError) as error:  # it still draws, and its memory is planned
                failed = Unavailable(str(error))
                return Binding(export.source, inputs, False, lambda: failed, export.outside(call))
        reference = self._reference(call, export, eager)
        return Binding(
            export.source, inputs, False, reference, export.outside(call), export.is_outdated
        )

    def binder(self, config: Config, is_followed: bool) -> Binder:
        return ModuleSamples(self, config, is_followed).bind

    def sizes_in(self, source: OnnxSource, inputs: Any) -> Mapping[str, int]:
        tensors = self.calls.get(GivenInputs(inputs)).tensors()
        if len(tensors) != len(names := feeds.required(source.file.model)):
            return {}
        return feeds.sizes_of(source.named, dict(zip(names, tensors, strict=True)))
