"""The backends, by target and mode.

Each is a package with `options.OPTIONS`, which imports no framework, and `backend.open_backend`.
"""

import inspect
from contextlib import suppress
from importlib import import_module

from gdebug.backend.config import Config, Mode
from gdebug.backend.options import Options
from gdebug.backend.protocol import Backend
from gdebug.backend.request import OpenRequest
from gdebug.backends.mapped import note_files_behind
from gdebug.errors import SetupError, UsageError
from gdebug.files import note_read

BACKENDS: dict[Mode, str] = {  # a model's default target is the first that accepts it
    ("onnx", False): "gdebug.backends.onnx",
    ("torch", False): "gdebug.backends.aten",
    ("torch", True): "gdebug.backends.aten.training",
    ("onnx", True): "gdebug.backends.onnx.training",
    ("compile", False): "gdebug.backends.compile",
    ("compile", True): "gdebug.backends.compile",
}


def options_of(mode: Mode) -> type[Options]:
    if mode not in BACKENDS:
        targets = dict.fromkeys(f'"{target}"' for target, _ in BACKENDS)
        if f'"{mode[0]}"' in targets:
            raise UsageError(f'target="{mode[0]}" has no mode with train={mode[1]}.')
        raise UsageError(f"target= is {' or '.join(targets)}, not {mode[0]!r}.")
    kind: type[Options] = import_module(f"{BACKENDS[mode]}.options").OPTIONS
    return kind


def modes_for(request: OpenRequest) -> list[Mode]:
    return [mode for mode in BACKENDS if options_of(mode).accepts(request)]


def default_target(request: OpenRequest, train: bool) -> str:
    """For a model that none accepts, the one whose error says what may be passed."""
    return next((target for target, trains in modes_for(request) if trains == train), "onnx")


def open_backend(request: OpenRequest, config: Config) -> Backend:
    if config.train and (request.against is not None or request.custom_ops):
        raise UsageError("A training step takes neither against= nor custom_ops=.")
    try:
        module = import_module(f"{BACKENDS[config.mode]}.backend")
    except ImportError as error:
        raise SetupError(
            f'target="{config.target}" needs {error.name}: `pip install {error.name}`. {error}'
        ) from None
    if hasattr(request.model, "named_buffers") and not isinstance(request.model, type):
        note_files_behind((*request.model.parameters(), *request.model.buffers()))
    if callable(model := request.model):
        with suppress(TypeError, OSError):  # a builtin, or a class of a notebook's
            note_read(inspect.getfile(model if inspect.isroutine(model) else type(model)))
    backend: Backend = module.open_backend(request, config)
    return backend
