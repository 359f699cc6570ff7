"""Checking the settings that `debug` and `configure` take."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from gdebug.backend.config import Config, Mode, device_name
from gdebug.backend.options import Option
from gdebug.backends import registry
from gdebug.errors import InputError, UsageError, suggestion

_EVERYWHERE = ("precision", "level", "order", "allow", "block", "provider_options")
"""Every session lists these and takes their defaults, so one script serves all targets."""


def declarations() -> dict[str, dict[Mode, Option]]:
    """option → the backends that have it"""
    found: dict[str, dict[Mode, Option]] = {}
    for mode in registry.BACKENDS:
        for name, option in registry.options_of(mode).declared().items():
            found.setdefault(name, {})[mode] = option
    return found


def settings_of(config: Config, sizes: Mapping[str, int]) -> dict[str, Any]:
    first = {name: next(iter(declarations()[name].values())) for name in _EVERYWHERE}
    return {
        "target": config.target,
        "device": config.device,
        "train": config.train,
        **{name: {"names": [], "pairs": {}}.get(o.kind, o.default) for name, o in first.items()},
        **config.options.to_dict(),
        "dims": dict(config.dims) | dict(sizes),
    }


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    """`changes` holds the device, the sizes and options of the config's own backend."""
    own, options = config.options.declared(), dict[str, Any]()
    for name, given in changes.items():
        if name == "device":
            if len({device_name(d).partition(":")[0] for d in (str(given), config.device)}) > 1:
                options = {n: o.default for n, o in own.items() if o.is_for_device} | options
            config = replace(config, device=str(given))
        elif name == "dims":
            dims = {} if given is None else dict((*config.dims, *checked_dims(given)))
            config = replace(config, dims=tuple(sorted(dims.items())))
        elif name in own:
            options[name] = own[name].read(name, given)
            if own[name].drops_plan and options[name] != getattr(config.options, name):
                config = replace(config, recompute=frozenset())
        else:
            _refuse_unless_idle(name, given)
    return replace(config, options=config.options.updated(options))


def _refuse_unless_idle(name: str, given: Any) -> None:
    known = declarations()
    if name not in known:
        names = ("target", "train", "device", "dims", "inputs", "loss", *known)
        raise UsageError(f"There is no setting {name}=.{suggestion(name, names)}")
    option = next(iter(known[name].values()))
    if name in _EVERYWHERE and option.read(name, given) == option.default:
        return
    places = (
        f'target="{target}"'
        if (target, not train) in known[name]
        else f'target="{target}" with train={train}'
        for target, train in known[name]
    )
    raise UsageError(f"{name}= needs {' or '.join(dict.fromkeys(places))}. {option.advice}".strip())


def checked_dims(dims: Any) -> list[tuple[str, int]]:
    if not isinstance(dims, Mapping):
        raise InputError(f'dims takes sizes by name, such as {{"batch": 8}}, not {dims!r}.')
    for name, size in dims.items():
        if not isinstance(name, str) or not isinstance(size, Integral) or int(size) < 0:
            raise InputError(
                f"dims gives {name!r} the size {size!r}; a size is a whole number from 0 up."
            )
    return [(name, int(size)) for name, size in dims.items()]
