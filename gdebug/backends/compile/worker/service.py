"""What the worker answers. One worker serves all the open sessions of a kernel."""

import ast
import contextlib
import gc
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gdebug.backend.reference import CallResult
from gdebug.backends.compile.messages import Asked, DynamoCapture, Level, Ran
from gdebug.backends.compile.private import hooks, inductor, processor
from gdebug.backends.compile.worker import measuring, misreading, reproduction, stepping
from gdebug.backends.compile.worker.calling import Program, reset_dynamo
from gdebug.backends.compile.worker.eager import RoundingAnew, run_eagerly, run_steadily
from gdebug.backends.compile.worker.graphs.assembly import Assembled
from gdebug.backends.compile.worker.model import SentModel
from gdebug.backends.compile.worker.replays import replays_other_draws
from gdebug.backends.compile.worker.trace import Trace
from gdebug.backends.digest import ends_digest, model_digest, wiring
from gdebug.backends.pytorch.calls import trace_calls
from gdebug.backends.pytorch.modules import cause_of
from gdebug.cache import Cache
from gdebug.errors import GdebugError, ModelError
from gdebug.graph.model import Source
from gdebug.tensors.deviation import deviation
from gdebug.tensors.summary import count_nonfinite, summarize
from gdebug.tensors.window import cut_window
from gdebug.workers.serve import Service

Address = tuple[Asked, Level]
_GIVEN_TEXT = re.compile(r"""(?<=== )(['"])(\\.|(?!\1).)*\1""")
"""A failed guard quotes the text that an input held, and a saved report holds no sample."""
Reference = int | tuple[Address, str]
"""A value: the key of one that is held, or an input or a weight of a graph."""


class _Opened:
    """What the worker holds for one session."""

    def __init__(self) -> None:
        self.models: Cache[str, SentModel] = Cache(2)
        self.programs: Cache[Hashable, Program] = Cache(4)
        self.traces: Cache[Hashable, Trace] = Cache(4)


class _Methods:
    def __init__(self) -> None:
        self._opened: dict[Path, _Opened] = {}
        self._held = stepping.ValueStore()

    def _model(self, asked: Asked) -> SentModel:
        def load() -> SentModel:
            try:
                return SentModel(asked.model, asked.device)
            except GdebugError:
                raise
            except Exception as error:
                raise ModelError(
                    f"The model cannot be rebuilt in the process that compiles. {cause_of(error)}"
                ) from None

        return self._opened.setdefault(asked.model, _Opened()).models.get(asked.device, load)

    def _program(self, asked: Asked) -> Program:
        model, key = self._model(asked), (asked.arguments, asked.device, asked.train)
        return self._opened[asked.model].programs.get(key, lambda: Program(model, asked))

    def _trace(self, asked: Asked) -> Trace:
        program = self._program(asked)
        traces = self._opened[asked.model].traces
        return traces.get((program, asked.inputs), lambda: Trace(program, asked))

    def _graph(self, asked: Asked, level: Level) -> Assembled:
        trace = self._trace(asked)
        return trace.assembled(asked, trace.level if level == "dynamo" else level)

    def _value(self, reference: Reference) -> Any:
        if isinstance(reference, int):
            return self._held.get(reference)
        return self._graph(*reference[0]).given[reference[1]]

    def capture(self, asked: Asked) -> DynamoCapture:
        self._program(asked)
        try:
            return self._trace(asked).captured()
        except GdebugError:
            self.eager(asked)  # if that fails too, its error is the clearest
            raise

    def switches(self, asked: Asked) -> Any:
        return self._trace(asked).switches(asked)

    def compile(self, asked: Asked) -> Any:
        return self._trace(asked).compiled(asked)

    def digest(self, asked: Asked) -> str:
        weights = map(stepping.fetched, self._model(asked).weights.values())
        graph = self._trace(asked).exported.graph
        return model_digest(wiring(graph), ([w.tobytes()] for w in weights)) + ends_digest(graph)

    def run(self, asked: Asked, level: Level) -> Ran:
        if not self._model(asked).knows_writes(asked.inputs):
            with contextlib.suppress(ModelError):  # a write that only eager mode makes is compared
                self.eager(asked)
        ran, heard = self._program(asked).call(asked, level)
        reasons = (_GIVEN_TEXT.sub("'…'", each) for each in heard.reasons)
        reason = "; ".join(dict.fromkeys(reasons)) or None
        if reason is None and heard.compilations and asked.after:
            reason = "Python reached code that had not been compiled"
        return replace(ran, recompiled=reason, is_uncompiled=not heard.graphs_run)

    def misreplays(self, asked: Asked, level: Level) -> bool:
        return replays_other_draws(self._program(asked), asked, level)

    def eager(self, asked: Asked) -> Any:
        return run_steadily(self._model(asked), asked.inputs, asked.train)

    def exact(self, asked: Asked) -> Any:
        return run_eagerly(self._model(asked), asked.inputs, asked.train, is_exact=True)

    def rounded_anew(self, asked: Asked, seed: int) -> Any:
        return run_eagerly(self._model(asked), asked.inputs, asked.train, RoundingAnew(seed))

    def calls(self, asked: Asked, outputs: Sequence[Any]) -> Sequence[CallResult]:
        model = self._model(asked)
        with model.surrounded(), model.calling(train=False):
            return trace_calls(model.module, model.example(asked.inputs).call, outputs)

    def misread(self, asked: Asked) -> tuple[Source, str] | None:
        return misreading.misread(self._trace(asked), asked)

    def reproduce(self, asked: Asked, *arguments: Any) -> Any:
        return reproduction.write(self._trace(asked), asked, *arguments)

    def try_script(self, script: Path) -> str | None:
        return reproduction.why_not_failing(script)

    def profile(self, asked: Asked, level: Level, warmup: int, repeats: int) -> Any:
        trace = self._trace(asked)
        level = trace.level if level == "dynamo" else level
        return measuring.time_calls(trace, asked, level, warmup, repeats)

    def quickest(self, asked: Asked, runs: int) -> float:
        return measuring.quickest_call(self._program(asked), asked, runs)

    def memory(self, asked: Asked, level: Level, reuse: bool) -> Any:
        trace = self._trace(asked)
        level = trace.level if level == "dynamo" else level
        return measuring.watch_allocator(trace, asked, level, reuse)

    def _runnable(self, asked: Asked, level: Level) -> Assembled:
        graph = self._graph(asked, level)
        self._trace(asked).load(asked, level)
        return graph

    def run_node(self, asked: Asked, level: Level, node: str, fed: Mapping[str, int]) -> Any:
        return self._held.run(self._runnable(asked, level), node, fed)

    def run_batch(self, asked: Asked, level: Level, *batch: Any) -> Any:
        return self._held.run_batch(self._runnable(asked, level), *batch)

    def put(self, data: Any, device: str) -> Any:
        return self._held.put(data, device)

    def reshape(self, value: Reference, layout: str) -> Any:
        shape = ast.literal_eval(layout[layout.index("[") :])
        return self._held.keep(self._value(value).reshape(shape), is_new=False)

    def free(self, keys: Sequence[int | str]) -> None:
        """A text is the model of a session that was closed."""
        self._held.free(key for key in keys if isinstance(key, int))
        for key in (key for key in keys if isinstance(key, str)):
            if self._opened.pop(Path(key), None):
                reset_dynamo()
                gc.collect()

    def fetch(self, value: Reference) -> Any:
        return stepping.fetched(self._value(value))

    def summary(self, value: Reference, device: str) -> Any:
        return summarize(self.fetch(value), device)

    def nonfinite(self, value: Reference) -> Any:
        return count_nonfinite(self.fetch(value))

    def window(self, value: Reference, request: Mapping[str, Any]) -> Any:
        return cut_window(self.fetch(value), **request)

    def deviation(self, expected: Reference, actual: Reference, tolerance: Any) -> Any:
        return deviation(self.fetch(expected), self.fetch(actual), tolerance)

    def hook_calls(self) -> dict[str, int]:
        return hooks.CALLS


def service(cache: Path) -> Service:
    inductor.use_cache_folder(cache)
    processor.probe_processor()
    methods = _Methods()
    named: dict[str, Callable[..., Any]] = {
        name: hooks.cancellable(getattr(methods, name))
        for name in vars(_Methods)
        if not name.startswith("_")
    }
    return Service(named, cause_of, hooks.hurry)
