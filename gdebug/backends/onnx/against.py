"""A second ONNX model on the right, in place of the optimizer's result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gdebug.backend.optimized import Optimized, PassInfo
from gdebug.backend.protocol import Spec
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.digest import digest_of
from gdebug.backends.onnx.model.save import save_model
from gdebug.backends.onnx.model.source import OnnxSource
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.errors import InputError, UsageError
from gdebug.graph.lineage import link
from gdebug.graph.matching import match, pair_ends
from gdebug.graph.model import Provenance
from gdebug.graph.sizes import is_float
from gdebug.tensors.arrays import numpy_dtype


class PairBackend(OnnxBackend):
    """Both models run as they are, on the same inputs. There are no passes."""

    def __init__(self, opened: OnnxSource, other: OnnxSource, runtime: OnnxRuntime) -> None:
        super().__init__(opened, runtime)
        self._other = other
        self._right(Spec())

    @property
    def title(self) -> str:
        return f"{self._opened.title} against {self._other.title}"

    def passes(self) -> Sequence[PassInfo]:
        return []

    def choices(self) -> Mapping[str, Sequence[str]]:
        return {"device": super().choices()["device"]}

    def resolve(self, spec: Spec) -> Spec:
        spec = super().resolve(spec)
        if (spec.level, spec.order) != (Spec.level, Spec.order):
            raise UsageError("With against=, nothing is optimized: there is no level or order.")
        return spec

    def _right(self, spec: Spec) -> OnnxSource:
        """The second model with the first one's inputs, in its own float types."""
        left, model = self._opened.inputs(dict(spec.dims)), self._other.file.model
        wanted = feeds.required(model)
        given = {}
        for name, counterpart in pair_ends(list(left), list(wanted)).items():
            data, dtype = left[counterpart], protos.read_type(wanted[name])[0]
            rounds = isinstance(data, np.ndarray) and is_float(dtype) and is_float(data.dtype.name)
            given[name] = data.astype(numpy_dtype(str(dtype))) if rounds else data
        try:
            return OnnxSource(self._other.title, self._other.file, feeds.bind(model, given))
        except InputError as error:
            raise InputError(
                f"{self._other.title} does not take the same inputs. {error}"
            ) from None

    def optimize(self, spec: Spec) -> Optimized:
        left, right = self.export(spec), self._as_it_is(self._right(spec), replace(spec, dims=()))
        evidence, provenance = match(left, right), Provenance()
        return Optimized(
            link(left, right, evidence, provenance), provenance, "", pairs=evidence.pairs
        )

    def trial(
        self, spec: Spec, optimize: bool = True, last: Collection[str] = ()
    ) -> Mapping[str, Any]:
        if not optimize:
            return super().trial(spec, optimize)
        right = self._right(spec)
        results = self._run_whole(right.file, SessionSettings(spec.device), right.inputs({}))
        pairs = pair_ends(self.export(spec).outputs, list(results))
        return {pairs[name]: data for name, data in results.items() if name in pairs}

    def digest(self, spec: Spec) -> str:
        return super().digest(spec) + digest_of(self.optimize(spec).graph)

    def save(self, spec: Spec, path: Path) -> None:
        save_model(self._other.file, path)
