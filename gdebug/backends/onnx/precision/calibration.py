"""Reading the user's samples as inputs of one export."""

from collections.abc import Iterator
from itertools import islice

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.protocol import Exported
from gdebug.backend.samples import Binder
from gdebug.backends.onnx.options import Calibration
from gdebug.backends.sample_sources import Samples, bind_to_own_export
from gdebug.errors import InputError
from gdebug.progress import report
from gdebug.tables import counted

_MOST_SAMPLES, _MOST_BYTES = 2048, 1 << 30


def of_the_session(given: Calibration | None, config: Config, inputs: Inputs) -> Calibration:
    """What stands in for samples. A saved session can make it again only from its own inputs."""
    now = config.inputs, config.dims
    if given and given.label == Calibration.EARLIER:
        return given
    if given and given.samples:
        return given if given.taken_from == now else Calibration(Calibration.EARLIER, given.samples)
    label = Calibration.GENERATED if inputs.is_synthetic else Calibration.OWN
    return Calibration(label, (inputs.values,), taken_from=now)


def read(given: Calibration, config: Config, exported: Exported, bind: Binder) -> Calibration:
    """Copied now, since a generator can be read only once."""
    source = Samples(given.source, config.inputs.data, exported.graph.inputs)

    def each() -> Iterator[Inputs]:
        for at, sample in enumerate(source):
            report(f"Reading calibration sample {at + 1:,}")
            yield bind_to_own_export(sample, lambda data: bind(GivenInputs(data), {})).inputs

    samples, nbytes, reader = [], 0, each()
    for inputs in islice(reader, _MOST_SAMPLES):
        samples.append(inputs.values)
        nbytes += sum(getattr(data, "nbytes", 0) for data in inputs.values.values())
        if nbytes > _MOST_BYTES:
            break
    if not samples:
        raise InputError("calibration= has no samples. A generator is empty after one use.")
    is_cut = next(reader, None) is not None
    return Calibration("the first " * is_cut + counted(len(samples), "sample"), tuple(samples))
