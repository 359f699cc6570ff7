"""What a backend can do beyond exporting and optimizing. Each is there, or says why not."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gdebug.backend.config import Config
from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, PlacedRun, Sample
from gdebug.backend.planner import CodeTrial, KeyedPlan, OptimizerStep, Plan, Planner
from gdebug.backend.tuner import Tuner
from gdebug.errors import GdebugError, UsageError
from gdebug.graph.model import Graph, Node, Source
from gdebug.graph.partitions import Partitions

if TYPE_CHECKING:
    from gdebug.backend.protocol import Backend
    from gdebug.backend.samples import Binder

Capability = TypeVar("Capability")


@dataclass(frozen=True)
class Unavailable:
    reason: str
    error: type[GdebugError] = UsageError


def require(capability: Capability | Unavailable) -> Capability:
    if isinstance(capability, Unavailable):
        raise capability.error(capability.reason)
    return capability


@dataclass(frozen=True, eq=False)
class Inputs:
    """One input of the model, by the exported graph's names and in the backend's own types."""

    values: Mapping[str, Any]
    is_synthetic: bool = False


Runner = Callable[[Inputs], Mapping[str, Any]]
"""Gives the outputs of one whole run as in production, by their names in the exported graph."""
Timer = Callable[[Inputs, int], float]
"""Gives the seconds of the quickest of so many whole runs."""


class DeviceOutputs(dict[str, Any]):
    """Of the unoptimized model on a device whose own kernels may be wrong."""

    def __init__(self, outputs: Mapping[str, Any], on_cpu: Mapping[str, Any] | str) -> None:
        super().__init__(outputs)
        self.on_cpu = on_cpu
        """Those of the same run on the CPU, or why it has none."""


class TracedOutputs(dict[str, Any]):
    """Of a Python function under a compiler, which may return more than numbers."""

    def __init__(
        self,
        outputs: Mapping[str, Any],
        form: Mapping[str, str] | None,
        skipped: Sequence[str],
        idle: str,
        warning: str = "",
    ) -> None:
        super().__init__(outputs)
        self.form, self.skipped, self.idle = form, skipped, idle
        """As `EagerRecord`'s, and why no compiled code ran, if none did."""
        self.warning = warning


@dataclass(frozen=True)
class Pipeline:
    """What a runner runs."""

    config: Config
    optimize: bool = True
    last: frozenset[str] = frozenset()
    """Passes that are held back, and then run alone on the result of the others."""
    stages: tuple[str, ...] | None = None
    """Only these stages run, and even if all their passes are off. A backend whose stages do
    nothing without their passes can ignore it."""


@dataclass(frozen=True)
class Reducing:
    extract: Callable[[Config, Sequence[Node], Mapping[str, Any]], "Backend"]
    """A model of only these exported nodes. It is given what they read from outside, and takes
    that as its own example."""
    write: Callable[[Config, Path, Collection[str], Mapping[str, tuple[float, float]]], None]
    """Writes the model, its inputs and a script into a folder, given the guilty passes and each
    output's atol and rtol."""


@dataclass(frozen=True)
class Recomputing:
    planner: Callable[[Config, Callable[[Plan], Graph]], Planner]
    """It is given the way to the optimized graph under any plan."""
    apply: Callable[[KeyedPlan], Any] | Unavailable
    """A module that trains with the plan."""
    default_plan: Callable[[], tuple[str, int, str]] = lambda: ("", 0, "")
    """A configuration and a level to begin with, and where they come from."""
    checkpoint_caveats: Callable[[], Sequence[str]] = tuple
    """Lines that `torch.utils.checkpoint` code for this model must begin with."""
    install: Callable[[KeyedPlan], Any] | Unavailable | None = None
    """Puts the plan on the user's own model, and gives a handle. None: for `apply`'s reason."""
    try_code: Callable[[Config, str], CodeTrial] = lambda *_: CodeTrial(
        skipped="this session has no model."
    )
    """Runs a step after code that changes `model`, and compares its gradients with eager's."""
    optimizer_step: Callable[[Graph, Any], OptimizerStep | None] = lambda *_: None
    """For the graph's gradients, given `Loop.optimizer`. None if it cannot be run."""
    size_of: Callable[[Config, str], int] | Unavailable = Unavailable(
        'A search for the largest size needs the model, and target="torch".'
    )
    """The present size of a named axis, which `dims` can then change."""


@dataclass(frozen=True)
class Lowering:
    tuner: Callable[[Config, Sequence[Inputs]], Tuner]
    """It is given the samples, on which it calibrates if the user gave none for that."""
    code: Callable[[Config, str | None], str]
    """A script that needs no gdebug, and writes the config's model: to the path, if given."""
    blocked: Callable[[Config], frozenset[str]]
    """The exported nodes that the config's `block` names."""
    run_rounded: Callable[[Graph, Inputs], Mapping[str, Any]]
    """One run of the stage's graph that stores each float16 value as such, in bodies too."""


@dataclass(frozen=True)
class Rung:
    """One place in which blame looks for a compiler's fault."""

    stage: str
    suspects: tuple[str, ...]
    """Passes, in the order in which they run."""
    stages: tuple[str, ...] | None = None
    """Where the pipeline is cut short for it, which needs no generated code."""
    graph: str = "optimized"
    narrowing: tuple[str, ...] = ()
    """Passes that are not to blame, but tell the op at which a suspect goes wrong."""


@dataclass(frozen=True)
class Compiling:
    """What verdicts ask of a compiler that traces Python and generates its own kernels."""

    exact: Callable[[Config, Inputs], Mapping[str, Any] | None]
    """The model's outputs in float64. None if it does not run so."""
    rounded_anew: Callable[[Config, Inputs, int], Mapping[str, Any] | None]
    """Its outputs in its own types, with each rounding falling as a seed decides."""
    rungs: Callable[[Config], Sequence[Rung]]
    places: Callable[[Config], Mapping[str, Sequence[Sequence[str]]]]
    """pass → the exported nodes of each change that it made, even if the compiler then failed"""
    misread: Callable[[Config], tuple[Source, str] | None]
    """The first line whose number or gradient the tracer got wrong, with a sentence on it."""
    reproduce: Callable[
        [Config, str | None, tuple[float, float] | None, Path], tuple[Sequence[str], Sequence[str]]
    ]
    """Writes a script for the fault around an exported node, given atol and rtol. It returns the
    nodes and the weights that it took."""
    reproduce_tracing: Callable[[Config, tuple[float, float] | None, Path], None]
    """Writes a script with the whole model, for a fault of the tracer's."""
    with_eager_draws: Callable[[Config], Config]
    """Its graphs draw the random numbers that eager mode does. Whole runs always do."""


@dataclass(frozen=True)
class Capabilities:
    new_inputs: Callable[[Config, Any], Mapping[str, int]] | Unavailable = Unavailable(
        "This target cannot take inputs."
    )
    """Given other inputs, the sizes that they have in the config's `dims`."""
    samples: Callable[[Config, bool], "Binder"] | Unavailable = Unavailable(
        "This target binds a sample only as it does the session's inputs."
    )
    """For one pass over many samples. It is told whether each will be followed by more calls."""
    run: Callable[[Pipeline], AbstractContextManager[Runner]] | Unavailable = Unavailable(
        "This target cannot run a model."
    )
    time_runs: Callable[[Pipeline], AbstractContextManager[Timer]] | Unavailable = Unavailable(
        "The times include handing over the inputs and the results."
    )
    """Where the model runs, so that only the run counts."""
    notice_writes: Callable[[Config], None] | Unavailable = Unavailable(
        "This target borrows no weights."
    )
    """Before a verdict or a file: reads borrowed weights, to find uncounted writes."""
    step: Callable[[Graph, Inputs], Executor] | Unavailable = Unavailable(
        "This target cannot run single nodes."
    )
    before_stepping: Callable[[str], AbstractContextManager[None]] | Unavailable = Unavailable(
        "This target builds nothing for a run."
    )
    """Inside it, the graph of that name is made and gets the executor of a user's run."""
    fallbacks: Callable[[Graph], Mapping[str, str]] | Unavailable = Unavailable(
        "This target cannot tell where nodes run."
    )
    """node → why it does not run on the chosen device"""
    partitions: Callable[[Graph], Partitions] | Unavailable = Unavailable(
        'Partitions are those of ONNX Runtime\'s providers, and need target="onnx" in inference.'
    )
    profile: Callable[[Graph, Inputs, int, int], Measurement] | Unavailable = Unavailable(
        "This target cannot time a run."
    )
    """It is given the numbers of warm-up and of timed runs."""
    measure_memory: Callable[[Graph, Inputs, bool], Sequence[Sample]] | Unavailable = Unavailable(
        "This target cannot measure its memory."
    )
    """One run with the allocator's count after each node, with the runtime's reuse on or off."""
    scratch: Callable[[Graph], Mapping[str, int | None]] | Unavailable = Unavailable(
        "This target's graphs state the scratch space that is known."
    )
    """node → the bytes that its kernel takes while it runs, where that can be found by trying"""
    arena: Callable[[Graph, Inputs, Mapping[str, int], int], PlacedRun] | Unavailable = Unavailable(
        'ONNX Runtime places its own results; a checked run needs target="torch".'
    )
    reduce: Reducing | Unavailable = Unavailable("This target cannot write a reproduction.")
    workaround: Callable[[Config, Collection[str]], str] | Unavailable = Unavailable(
        "This target cannot avoid a pass."
    )
    """Code that avoids these passes."""
    deployment: Callable[[Config], str] | Unavailable = Unavailable(
        "This target has no code for a setting of its passes."
    )
    """Code that runs the model under these switches, without gdebug."""
    save_model: Callable[[Graph, Inputs, Path], None] | Unavailable = Unavailable(
        "This target cannot save a model."
    )
    custom_passes: Callable[[Callable[..., Any], str, str], None] | Unavailable = Unavailable(
        'A pass of your own is an FX pass, and needs target="torch".'
    )
    """Adds a function as a pass, with its name and description."""
    tune: Lowering | Unavailable = Unavailable('tune is for inference with target="onnx".')
    recompute: Recomputing | Unavailable = Unavailable(
        "Recompute is for a training step: pass train=True to debug() or configure()."
    )
    compiler: Compiling | Unavailable = Unavailable('That needs target="compile".')

    def missing(self) -> dict[str, str]:
        """capability → why it is not there"""
        return {name: it.reason for name, it in vars(self).items() if isinstance(it, Unavailable)}


NO_REDUCTION = Unavailable("A training step cannot be reduced. Try the model with train=False.")
