"""Holding a device to the CPU."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from gdebug.backend.capabilities import DeviceOutputs
from gdebug.tables import counted
from gdebug.tensors.deviation import Tolerance, deviation, worst_of
from gdebug.verdicts.criterion import Outputs
from gdebug.verdicts.scoring import Deviations, deviations

_APPROXIMATE = 4e-3
"""A GPU approximates functions such as sin and exp: WebGPU allows 2⁻¹¹ for each."""
_WIDER = 4
_OUTLIERS = (
    'In {} of "{}", the difference of up to {:.3g} is a little over the tolerance. The whole is '
    "far within it, so that is taken for rounding."
)


def overruled(outputs: Outputs, allowed: Mapping[str, Tolerance], is_exact: bool) -> Outputs | None:
    """The CPU's outputs, if the device's differ from them. Only those in `allowed` count, and
    with `is_exact` their tolerances are not widened."""
    if not isinstance(outputs, DeviceOutputs) or isinstance(on_cpu := outputs.on_cpu, str):
        return None
    loose = Tolerance(rtol=_APPROXIMATE, of_typical=_APPROXIMATE, of_range=_APPROXIMATE)
    bounds = {
        n: own if is_exact or not own.rtol else own.wider(loose) for n, own in allowed.items()
    }
    found = deviations({name: on_cpu[name] for name in bounds}, outputs, bounds)
    return on_cpu if found and worst_of(found)[1].verdict != "none" else None


def excuse_outliers(
    expected: Outputs, actual: Outputs, found: Deviations, allowed: dict[str, Tolerance]
) -> str:
    """A provider shares no kernel with the CPU, so the rounding of both sides adds up, and one of
    a million elements can pass a tolerance. Such outputs get a wider one, and this says so."""
    excused = []
    for name, own in found.items():
        usual = allowed.get(name)
        if not usual or own.verdict != "values" or _WIDER * (own.relative or inf) > usual.rtol:
            continue
        wide = replace(
            usual,
            **{key: _WIDER * getattr(usual, key) for key in ("rtol", "of_typical", "of_range")},
        )
        if (again := deviation(expected[name], actual[name], wide)).verdict == "none":
            excused.append(_OUTLIERS.format(counted(own.wrong, "element"), name, own.absolute))
            found[name], allowed[name] = again, wide
    return " ".join(excused[:1])


def place_of_baseline(outputs: Outputs, device: str, is_cpus: bool) -> tuple[str, str]:
    """Where the unoptimized model ran, as words to follow its name, and why not on the CPU."""
    if is_cpus:
        return " on the CPU", ""
    if not isinstance(outputs, DeviceOutputs):
        return "", ""
    if isinstance(outputs.on_cpu, str):
        return "", f"{device} was not held to the CPU, where the model fails. {outputs.on_cpu}"
    return f" on {device} and on the CPU", ""
