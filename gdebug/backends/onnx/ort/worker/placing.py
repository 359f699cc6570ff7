"""Whether a provider starts, and which nodes it takes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gdebug.backends.onnx.ort.worker import providers
from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.optimizing import passes_in
from gdebug.backends.onnx.ort.worker.sessions import (
    KEPT,
    advice_for,
    build,
    fresh_log,
    options_for,
    read_log,
    run_whole,
)
from gdebug.backends.onnx.ort.worker.settings import Assignment, Group, SessionSettings
from gdebug.errors import OptimizerError, SetupError

_RECORD = "session.record_ep_graph_assignment_info"
_REASONS = (
    r"\] (?P<reason>\w+ kernel not found in registries for Op type: \S+) node name: (?P<node>.+)",
    r"[Ff]allback to CPU execution for node: (?P<node>.+?) because (?P<reason>.+)",
)


def assignment(model: str | bytes, settings: SessionSettings) -> Assignment:
    """As a whole session makes it."""
    options, chosen = options_for(settings)
    options.log_severity_level = 1
    options.add_session_config_entry(_RECORD, "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    with fresh_log():
        session = build(model, settings, options, chosen)
    log = re.sub(r"\x1b\[[\d;]*m|\r", "", read_log())
    found = (match for pattern in _REASONS for match in re.finditer(pattern, log))
    names = session.get_providers()
    return Assignment(
        next(n for n in names if providers.device_of(n, settings.device) == settings.device),
        _groups(session, settings.device),
        {match["node"]: match["reason"].strip(" .") for match in found},
        tuple(dict.fromkeys(name for name, fired in passes_in(log) if fired)),
    )


def _groups(session: Any, device: str) -> tuple[Group, ...] | None:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    return tuple(
        Group(
            providers.device_of(part.ep_name, device),
            tuple((node.name, node.op_type) for node in part.get_nodes()),
        )
        for part in session.get_provider_graph_assignment_info()
    )


def run_part(
    key: str, model: str, settings: SessionSettings, inputs: Mapping[str, Any]
) -> tuple[dict[str, Any], int]:
    """A partition's results, and how many of its nodes the provider left to the CPU this time."""
    with fresh_log():
        if key not in KEPT:
            options, chosen = options_for(settings)
            options.add_session_config_entry(_RECORD, "1")
            KEPT[key] = build(model, settings, options, chosen)
        groups = _groups(KEPT[key], settings.device) or ()
        strays = sum(len(group.nodes) for group in groups if group.device != settings.device)
        return run_whole(KEPT[key], inputs), strays


def check_device(model: bytes, settings: SessionSettings) -> None:
    """`model` is one that any provider would be glad to take."""
    device = settings.device

    def is_taken(asked: SessionSettings) -> bool:
        groups = assignment(model, asked).groups
        return groups is None or any(group.device == device for group in groups)

    check = "its driver and provider_options" if settings.provider_options else "its driver"
    try:
        if is_taken(settings) or not settings.provider_options:
            return
    except (OptimizerError, RuntimeError) as error:
        # It has started, and its options may be about the user's model, such as its inputs' names.
        if settings.provider_options and "during initialization" in str(error):
            return
        problem = f'"{device}" does not start; check {check}. {readable(error)}'
        raise SetupError(problem + advice_for(device)) from None
    try:
        is_at_fault = is_taken(replace(settings, provider_options=()))
    except (OptimizerError, SetupError):
        return
    if is_at_fault:
        raise SetupError(
            f'With {dict(settings.provider_options)}, "{device}" takes no node, not even of a '
            "model that it takes without them, so all would run on the CPU. Check provider_options."
        )
