"""Asking ONNX Runtime for its optimized graph, and reading from its log what ran."""

import contextlib
import ctypes
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import onnxruntime as ort

from gdebug.backends.onnx.ort.worker.sessions import build, fresh_log, options_for, read_log
from gdebug.backends.onnx.ort.worker.settings import (
    INLINE_BYTES,
    WIDENED,
    NewWeights,
    SessionSettings,
)
from gdebug.backends.onnx.ort.worker.values import raw_bytes
from gdebug.tensors.arrays import Array

_SCRATCH = "unbuilt.bin"
_PIECE_BYTES = 128 << 10
_VERSION = tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))
_COMPILER_STOPS_AT_PARTITIONING = (1, 23) <= _VERSION <= (1, 28)
_COMPILER_RUNS_ALL = _VERSION >= (1, 30)
"""Before 1.30, ModelCompiler writes the model ahead of the extended and layout passes, which
still run and log that they fired."""


def passes_in(log: str) -> list[tuple[str, bool]]:
    """Each application of a transformer, and whether it changed the graph."""
    found = re.findall(r"GraphTransformer (\S+) modified: ([01])", log)
    return [(name, modified == "1") for name, modified in found]


def _passes_logged() -> list[tuple[str, bool]]:
    os.write(2, bytes(4096))
    os.write(2, b"\n")  # raises on a full disk, where the log has lost lines without a word
    return passes_in(read_log())


def list_passes(model: bytes, settings: SessionSettings) -> tuple[list[str], list[str]]:
    """The transformers in order, and those that run even when disabled.

    `model` must be trivial: a pass that throws never logs its name.
    """

    def logged(settings: SessionSettings) -> list[str]:
        options, providers = options_for(settings)
        options.log_severity_level = 1
        with fresh_log():
            build(model, settings, options, providers)
        return list(dict.fromkeys(name for name, _ in _passes_logged()))

    settings = replace(settings, level="all")
    names = logged(settings)
    return names, logged(replace(settings, disabled=tuple(names)))


def save(model: str, settings: SessionSettings, target: str, weights: str | None) -> None:
    """What a plain session saves. `weights` names a file beside `target`."""
    options, providers = options_for(settings)
    options.log_severity_level = 1
    options.optimized_model_filepath = target
    options.add_session_config_entry("session.disable_prepacking", "1")
    if weights:
        key = "session.optimized_model_external_initializers_"
        options.add_session_config_entry(key + "file_name", weights)
        options.add_session_config_entry(key + "min_size_in_bytes", str(INLINE_BYTES))
    with fresh_log():
        build(model, settings, options, providers)


def optimize(
    model: str, settings: SessionSettings, weights: NewWeights | None, heavy: bool
) -> tuple[bytes, list[tuple[str, bool]]]:
    """The optimized model without its large tensors; new ones go to `weights` if it is given."""
    if heavy and settings.device == "cpu" and _COMPILER_RUNS_ALL:
        with contextlib.suppress(Exception):  # a fault that `save` will name
            compiled = _compile(model, settings, weights)
            if weights and os.path.getsize(weights.file):
                _give_memory_back()
            return compiled, _passes_logged()
    saved = _saved(model, settings, weights)
    # A provider is handed float16 nodes as they are. The CPU's casts around them come later.
    if settings.beside and _COMPILER_STOPS_AT_PARTITIONING and WIDENED.encode() in saved[0]:
        with contextlib.suppress(Exception):
            return _compile(model, settings, weights), _passes_logged()
        return _saved(model, settings, weights)  # its weights were overwritten
    return saved


def optimize_in_place(
    model: bytes, folder: str, settings: SessionSettings
) -> tuple[bytes, list[tuple[str, bool]]] | None:
    """Like `optimize`, with the weights read from `folder`. None leaves the model to that."""
    if settings.device == "cpu" and _COMPILER_RUNS_ALL:
        with contextlib.suppress(Exception):
            return _compile(model, settings, None, folder), _passes_logged()
    return None


def _saved(
    model: str, settings: SessionSettings, weights: NewWeights | None
) -> tuple[bytes, list[tuple[str, bool]]]:
    target = Path("optimized.onnx")
    try:
        save(model, settings, str(target.resolve()), weights.file if weights else _SCRATCH)
        return target.read_bytes(), _passes_logged()
    finally:
        target.unlink(missing_ok=True)
        Path(_SCRATCH).unlink(missing_ok=True)


def _give_memory_back() -> None:
    """glibc would keep the room of the folded weights, which the stepping worker needs next."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _is_in(file: str, offset: int, raw: Array) -> bool:
    with open(file, "rb", buffering=0) as earlier:
        earlier.seek(offset)
        pieces = (raw[start : start + _PIECE_BYTES] for start in range(0, raw.size, _PIECE_BYTES))
        return all(earlier.read(piece.size) == piece.tobytes() for piece in pieces)


def _compile(
    model: str | bytes, settings: SessionSettings, weights: NewWeights | None, folder: str = ""
) -> bytes:
    """The same graph as `save` gives, without rewriting the weights that did not change."""
    options, _ = options_for(settings)
    options.log_severity_level = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    if settings.disabled:
        disabled = ";".join(settings.disabled)
        options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    file: IO[bytes] | None

    def locate(name: str, value: Any, existing: Any) -> Any:
        if existing is not None:
            return existing
        if value.data_type() == "tensor(string)" or value.tensor_size_in_bytes() < INLINE_BYTES:
            return None
        if file is None or weights is None:
            return ort.OrtExternalInitializerInfo(_SCRATCH, 0, value.tensor_size_in_bytes())
        raw, (offset, length) = raw_bytes(value), weights.earlier.get(name, (0, 0))
        if length == raw.size and _is_in(weights.earlier_file, offset, raw):
            return ort.OrtExternalInitializerInfo(weights.earlier_file, offset, length)
        offset = file.seek(-(-file.tell() // 64) * 64)
        for start in range(0, raw.size, _PIECE_BYTES):
            file.write(raw[start : start + _PIECE_BYTES].data)
        return ort.OrtExternalInitializerInfo(weights.file, offset, raw.size)

    with fresh_log(), open(weights.file, "wb") if weights else contextlib.nullcontext() as file:
        compiler = ort.ModelCompiler(
            options,
            model,
            graph_optimization_level=options.graph_optimization_level,
            get_initializer_location_func=locate,
        )
        return bytes(compiler.compile_to_bytes())
