"""Whole calls of the model in the worker, as verdicts take them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gdebug.backend.capabilities import TracedOutputs
from gdebug.backend.reference import EagerRecord, is_written
from gdebug.backends.compile.messages import Asked, DynamoCapture, Level, Ran
from gdebug.backends.compile.switches import DRAWS
from gdebug.graph.tracing import GRADIENT
from gdebug.tables import quoted_few

_NO_GRAPH = "No compiled graph took part in this call, so eager mode was compared with itself."
OVER_LIMIT = "Dynamo's limit of recompiles is reached"
_PARTLY_EAGER = (
    f"{OVER_LIMIT}. From then on, a function runs eagerly where no compiled version fits."
)
_OTHER_DRAWS = (
    "Inductor draws other random numbers than eager mode, so its own draws were only checked for "
    f"NaN. What depends on them was compared with {DRAWS} off, which is fallback_random=True."
)
_UNALIGNED = (
    "Even with fallback_random=True, the compiled model draws other numbers than eager mode."
)
_UNSTEADY = (
    "Two calls in eager mode do not give {} alike, so that was not compared. The cause may be a "
    "clock, or state in a class, a closure or a numpy object, which is not put back between calls."
)
_SHARED = (
    'Compiled, "{}" and "{}" share their storage, and in eager mode they do not. A later write to '
    "one changes the other."
)
_REDRAWS = (
    "The compiled backward pass draws random numbers, and eager mode's does not, so its gradients "
    "are not those of its forward pass."
)
_REPLAYS = (
    "The backward pass sets the generator back and draws again, as a checkpoint of your own does. "
    "It gets other numbers than Inductor's forward pass had, so the gradients are wrong: compile "
    "with fallback_random=True."
)
_ZEROED = (
    "In eager mode the gradient of {} is None, and compiled it is a tensor. An optimizer then "
    "updates it too, by weight decay and momentum."
)
_STATEFUL = (
    "The call stores tensors or fills containers, and those are not carried from sample to sample. "
    "A recompile or a fault that only they cause was not looked for."
)


def with_eager_draws(asked: Asked) -> Asked:
    return replace(asked, disabled=asked.disabled | {DRAWS}, early=asked.early | {DRAWS})


@dataclass(frozen=True)
class WholeCalls:
    call: Callable[..., Any]
    """Of the worker."""
    found: DynamoCapture
    eager: Callable[[Asked], Ran]
    """Eager mode's call, which may lack its results."""

    def named(self, results: Mapping[str, Any]) -> dict[str, Any]:
        return {self.found.names.get(role, role): data for role, data in results.items()}

    def reference(self, asked: Asked, eager: Ran) -> EagerRecord:
        results = eager.results
        outputs = [data for role, data in results.items() if role.startswith("output")]
        return EagerRecord(
            self.named({role: data for role, data in results.items() if not is_written(role)}),
            (),
            writes={role: data for role, data in results.items() if is_written(role)},
            skipped=[*self.found.unchecked, *[_STATEFUL] * bool(asked.after and eager.keeps_more)],
            calls=lambda: self.call("running eagerly", "calls", asked, outputs),
            form=eager.form,
        )

    def outputs(self, asked: Asked, level: Level) -> TracedOutputs:
        own: Ran = self.call("running the model", "run", asked, level)
        results, skipped = self.named(own.results), list[str]()
        form: Mapping[str, str] | None = own.form
        is_compiled = level != "dynamo" and not own.is_uncompiled
        has_own_draws = bool(self.found.random) and DRAWS not in asked.disabled
        eager = self.eager(asked) if is_compiled else own
        redraws = own.draws_backward and not eager.draws_backward
        misreplays = is_compiled and has_own_draws and self._misreplays(asked, level)
        # Then it is the draws themselves that are wrong, so they are held to eager mode's.
        if is_compiled and not misreplays and (has_own_draws or own.generator != eager.generator):
            alike = own
            if DRAWS not in asked.disabled:
                alike = self.call("running the model", "run", with_eager_draws(asked), level)
            is_forward_aligned = redraws and alike.turn == eager.generator
            is_aligned = alike.generator == eager.generator or is_forward_aligned
            results = self._merged(results, self.named(alike.results), is_aligned)
            form, skipped = (alike.form, [_OTHER_DRAWS]) if is_aligned else (None, [_UNALIGNED])
            if redraws and not (is_aligned and alike.draws_backward):  # only these show the fault
                results |= self.named({r: d for r, d in own.results.items() if GRADIENT in r})
        idle = ""
        if own.is_uncompiled:
            is_over = self.found.has_graphs and own.is_over_limit
            idle = f"{OVER_LIMIT}, so the model ran eagerly." if is_over else _NO_GRAPH
        skipped += [idle] if idle else [_PARTLY_EAGER] * own.is_over_limit
        if own.unsteady:
            skipped.append(_UNSTEADY.format(quoted_few(own.unsteady)))
            is_all = not any(role.startswith(("output", "loss")) for role in own.results)
            idle = idle or skipped[-1] * is_all
        warnings = [_REDRAWS] * redraws + [_REPLAYS] * misreplays
        if joined := own.shared - eager.shared:
            warnings.append(_SHARED.format(*min(joined)))
        if zeroed := sorted(eager.without_gradient - own.without_gradient):
            warnings.append(_ZEROED.format(quoted_few(zeroed)))
        return TracedOutputs(results, form, skipped, idle, " ".join(warnings))

    def _misreplays(self, asked: Asked, level: Level) -> bool:
        """Without a break, no Python runs in the backward pass."""
        graph = self.found.graph
        may = graph.training and graph.tracing and graph.tracing.breaks
        return bool(may and self.call("running the model", "misreplays", asked, level))

    def _merged(
        self, own: Mapping[str, Any], alike: Mapping[str, Any], is_aligned: bool
    ) -> dict[str, Any]:
        """The real kernels' results where no draw matters, and where a NaN is theirs alone."""
        fixed = set(self.found.graph.outputs) - self.found.random if self.found.random else set()
        real = {
            name: data
            for name, data in own.items()
            if name in fixed or (_has_nan(data) and not _has_nan(alike.get(name)))
        }
        return {**alike, **real} if is_aligned else real


def _has_nan(data: Any) -> bool:
    return isinstance(data, np.ndarray) and bool((data != data).any())
