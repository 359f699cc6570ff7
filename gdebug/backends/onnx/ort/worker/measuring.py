"""Whole runs under ONNX Runtime's own profiler."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gdebug.backends.onnx.ort.worker.providers import device_of
from gdebug.backends.onnx.ort.worker.sessions import (
    build,
    disk_full,
    options_for,
    run_whole,
)
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.errors import RunError

_READ = {"op_name", "provider", "output_type_shape"}
_READ |= {"mem_bytes_requested_in_use", "mem_requested_in_use_delta"}


def profile(
    model: str,
    settings: SessionSettings,
    inputs: Mapping[str, Any],
    runs: int,
    tuning: Mapping[str, bool],
) -> dict[str, Any]:
    """Build one session and run it `runs` times. `tuning` sets attributes of its options."""
    options, providers = options_for(settings)
    options.profile_file_prefix = "profile"
    for name, value in tuning.items():
        setattr(options, name, value)
    started = time.perf_counter()
    session = build(model, settings, options, providers)
    setup = time.perf_counter() - started
    seconds = []
    try:
        for _ in range(runs):
            started = time.perf_counter()
            run_whole(session, inputs)
            seconds.append(time.perf_counter() - started)
    finally:
        events = read_profile(session) if options.enable_profiling else []
    profiled = kernel_runs(events, settings.device)
    if options.enable_profiling and len(profiled) < runs:
        raise RunError("ONNX Runtime's profiler stopped recording: it holds a million events.")
    return {"setup": setup, "seconds": seconds, "runs": profiled}


def read_profile(session: Any) -> list[dict[str, Any]]:
    file = Path(session.end_profiling())
    text = file.read_text("utf-8", "replace")
    file.unlink()
    if not text[-16:].rstrip().endswith("]"):
        raise disk_full()
    return list(json.loads(text, strict=False, object_hook=_what_is_read))


def _what_is_read(found: dict[str, Any]) -> dict[str, Any]:
    return {key: found[key] for key in _READ & found.keys()} if "op_name" in found else found


def kernel_runs(
    events: list[dict[str, Any]], device: str, end: str = "model_run"
) -> list[list[tuple[Any, ...]]]:
    """Per run: name, op, start, seconds, device, bytes in use and output shapes of each kernel."""
    runs: list[list[tuple[Any, ...]]] = [[]]
    standing = None  # the session's own memory, such as packed weights
    has_own_allocator = not SessionSettings(device).is_delegated
    for event in events:
        details = event.get("args", {})
        if event["name"] == end:
            runs.append([])
        elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            where = device_of(details["provider"], device)
            # A kernel reports its own device's allocator, and the host's is not the one asked for.
            is_counted = where == device or not has_own_allocator
            in_use = details.get("mem_bytes_requested_in_use") if is_counted else None
            if in_use is not None and standing is None:
                standing = int(in_use) - int(details.get("mem_requested_in_use_delta", 0))
            shapes = details.get("output_type_shape", [])
            runs[-1].append(
                (
                    event["name"].removesuffix("_kernel_time"),
                    details["op_name"],
                    event["ts"] / 1e6,
                    event["dur"] / 1e6,
                    where,
                    None if in_use is None else int(in_use) - (standing or 0),
                    tuple(tuple(shape) for output in shapes for shape in output.values()),
                )
            )
    return runs[:-1]
