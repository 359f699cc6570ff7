"""The worker of ONNX Runtime's transformer optimizer. The one file that touches its insides."""

import hashlib
import importlib
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest.mock import patch

from onnx import ModelProto, NodeProto

from gdebug.backend.optimized import TRANSFORMERS, NearMiss
from gdebug.backends.onnx.fusions.passes import SWITCH_OF, TRANSFORMERS_PASSES
from gdebug.backends.onnx.fusions.transformer_changes import ChangeLog, Changes
from gdebug.backends.onnx.fusions.transformer_stops import FusionAttempt, GivingUp, walk
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.weights import Extent, embed, extent_of, point_at, read_extent
from gdebug.backends.onnx.ort.worker.importing import import_runtime
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES
from gdebug.errors import GdebugError, OptimizerError, SetupError, UsageError
from gdebug.workers.serve import Service

_CLOSE = 5
"""Ops matched and checks passed, from which on a miss is a close one."""
_SHARE_OF_A_MATCH = 0.4
"""Where the fusion fires elsewhere, a close miss has this much of what a match has."""
_TIDYING = ("FusionConstantFold", "FusionReshape", "FusionShape")
"""Their patterns are a few common ops, which almost match all over any export."""
_TELLING = ("Erf", "Softmax")
"""Such an op is by itself a sign of the pattern that begins at it."""


def start(log: Path) -> Service:
    import_runtime()
    sys.modules["coloredlogs"] = ModuleType("coloredlogs")  # older builds import it
    # The tool imports by bare names, and the kernel's path may hold another build's copy of them.
    sys.path[:0] = importlib.import_module("onnxruntime.transformers").__path__
    importlib.import_module("onnxruntime.transformers.optimizer")
    logging.disable()
    return Service({"optimize": optimize})


def optimize(
    path: str, disabled: Collection[str], kind: str, heads: int, hidden_size: int
) -> tuple[bytes, dict[int, bytes], Changes]:
    """The model, the large tensors that are new in it by their position, and what happened."""
    tool = sys.modules["onnxruntime.transformers.optimizer"]
    if kind not in tool.MODEL_TYPES:
        known = ", ".join(tool.MODEL_TYPES)
        raise UsageError(f'This ONNX Runtime has no model_type "{kind}". It has {known}.')
    model, stored = _with_weights(Path(path))
    watch = _FusionWatch(model, disabled, kind)
    try:
        with watch.patched():
            model = tool.optimize_model(model, kind, heads, hidden_size, opt_level=0).model
    except GdebugError:
        raise
    except ImportError as error:
        raise SetupError(f'The stage "{TRANSFORMERS}" lacks a package: {error}') from None
    except Exception as error:
        raise OptimizerError(
            f"The transformer optimizer failed{watch.running and f' in {watch.running}'}: "
            f"{type(error).__name__}: {str(error)[:500]}"
        ) from None
    watch.log.settle(model, TRANSFORMERS, is_pass=False)
    new = {}
    for at, tensor in enumerate(protos.tensors(model)):
        if len(raw := tensor.raw_data) >= INLINE_BYTES:
            if extent := stored.get(_digest(raw)):
                point_at(tensor, extent)
            else:
                new[at] = raw
                tensor.ClearField("raw_data")
    return model.SerializeToString(), new, watch.log.changes


def _digest(raw: bytes) -> bytes:
    return hashlib.sha1(raw, usedforsecurity=False).digest()


def _with_weights(path: Path) -> tuple[ModelProto, dict[bytes, Extent]]:
    model, stored = ModelProto.FromString(path.read_bytes()), {}
    for tensor in protos.tensors(model):
        if extent := extent_of(tensor):
            embed(tensor, raw := read_extent(path.parent / extent.file, extent))
            stored[_digest(raw)] = extent
    return model, stored


class _FusionWatch:
    def __init__(self, model: ModelProto, disabled: Collection[str], kind: str) -> None:
        self.log, self.running = ChangeLog(model), ""
        self._disabled = disabled
        self._attempt: FusionAttempt | None = None
        self._producers: dict[str, NodeProto] = {}
        self._unused = {info.name for info in TRANSFORMERS_PASSES} - set(disabled)
        self._kind = kind

    @contextmanager
    def patched(self) -> Iterator[None]:
        # The tool imports its modules by their bare names. Those under onnxruntime.transformers
        # would be second copies.
        fusion, graph = sys.modules["fusion_base"].Fusion, sys.modules["onnx_model"].OnnxModel
        apply, path, parent = fusion.apply, graph.match_parent_path, graph.match_parent

        def match_path(it: Any, node: Any, parent_op_types: Any, *more: Any, **named: Any) -> Any:
            inputs = more[0] if more else named.get("parent_input_index")
            self._walked(node, parent_op_types, inputs)
            return path(it, node, parent_op_types, *more, **named)

        def match_one(it: Any, node: Any, parent_op_type: str, *more: Any, **named: Any) -> Any:
            if sys._getframe(1).f_code is not path.__code__:
                self._walked(
                    node, [parent_op_type], [more[0] if more else named.get("input_index")]
                )
            return parent(it, node, parent_op_type, *more, **named)

        with ExitStack() as stack:
            stack.enter_context(patch.object(fusion, "apply", lambda it: self._apply(it, apply)))
            stack.enter_context(patch.object(graph, "match_parent_path", match_path))
            stack.enter_context(patch.object(graph, "match_parent", match_one))
            yield
        unused = NearMiss(None, f'The optimizer does not try it for model_type="{self._kind}".')
        self.log.changes.misses |= {name: [(0, unused)] for name in self._unused}

    def _walked(self, node: NodeProto | None, ops: Any, inputs: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while self._attempt and frame and frame not in self._attempt.walks:
            frame = frame.f_back
        if self._attempt and frame and node is not None:
            self._attempt.walks[frame].append(walk(node, ops, inputs, self._producers))

    def _apply(self, fusion: Any, apply: Callable[[Any], None]) -> None:
        name = SWITCH_OF.get(type(fusion).__name__)
        if name is None:  # newer than this list, and so put down to the stage
            return apply(fusion)
        if name in self._disabled:
            return None
        self._unused.discard(name)
        self.log.settle(fusion.model.model, TRANSFORMERS, is_pass=False)
        self.running, self._producers = name, fusion.model.output_name_to_node()
        fuse, sizes = fusion.fuse, [0]
        misses: list[tuple[str, GivingUp]] = []

        def watched(node: NodeProto, *maps: Any) -> Any:
            before = len(fusion.nodes_to_add), len(fusion.nodes_to_remove)
            with self._attempting(node, type(fusion)) as attempt:
                result = fuse(node, *maps)
            if before != (len(fusion.nodes_to_add), len(fusion.nodes_to_remove)):
                sizes.append(attempt.matched)
            elif (stop := attempt.ending()) and (at := self.log.given(stop.node)):
                misses.append((at, stop))
            return result

        with patch.object(fusion, "fuse", watched):
            apply(fusion)
        self.running = ""
        self.log.settle(fusion.model.model, name)
        found = self.log.changes.misses.setdefault(name, [])
        for node, stop in misses:
            # Checks in branches that were not taken count too, so alone they prove little.
            least = max(_SHARE_OF_A_MATCH * max(sizes), 3 if stop.is_on_a_path else 2)
            is_close = stop.progress >= _CLOSE and stop.matched >= least and name not in _TIDYING
            if stop.matched > 1 or stop.checks > 1 or stop.node.op_type in _TELLING:
                found.append((stop.progress, NearMiss(node, stop.reason, stop.matched, is_close)))
        return None

    @contextmanager
    def _attempting(self, anchor: NodeProto, kind: type) -> Iterator[FusionAttempt]:
        """Keep the frame of each call of the fusion's own methods."""
        own = {
            method.__code__
            for owner in kind.__mro__
            for method in vars(owner).values()
            if hasattr(method, "__code__")
        }
        attempt, tracer = FusionAttempt(anchor), sys.gettrace()

        def on_call(frame: FrameType, _event: str, _argument: Any) -> None:
            if frame.f_code in own:
                attempt.walks[frame] = []

        self._attempt = attempt
        sys.settrace(on_call)
        try:
            yield attempt
        finally:
            sys.settrace(tracer)
            self._attempt = None
