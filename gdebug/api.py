"""`gdebug.debug`: choosing the backend for a model, and opening a session on it."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gdebug.backend.protocol import Backend, Spec
from gdebug.engine.settings import TARGETS, changed
from gdebug.errors import SetupError, UsageError
from gdebug.limits import Limits, limits_from
from gdebug.session import Session


def debug(
    model: Any,
    inputs: Any = None,
    *,
    target: str | None = None,
    train: bool = False,
    loss: Callable[[Any], Any] | str | None = None,
    device: str = "cpu",
    dims: Mapping[str, int] | None = None,
    precision: str | None = None,
    runtime: str | os.PathLike[str] | None = None,
    against: Any = None,
    custom_ops: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    limits: Limits | Mapping[str, int] | None = None,
) -> Session:
    """Open a model in the debugger. The model is never changed.

    Args:
        model: A `torch.nn.Module`, a function, an `ExportedProgram`, an `ONNXProgram`, an
            `onnx.ModelProto` or the path of an ONNX file.
        inputs: A tensor or array, a tuple (positional), a dict (by name), a tokenizer's output,
            or an `.npz` or `.npy` path. An ONNX model also takes a folder of `input_N.pb` files,
            and seeded inputs are made up for it if none are given.
        target: `"onnx"` (the default), or `"torch"` for PyTorch's own ATen graph.
        train: Show one training step. A module's target is then `"torch"` unless you name one.
        loss: From the outputs to a scalar. The default is the output's `.loss`, or its only
            scalar. For an ONNX model, the name of an output.
        device: `"cpu"`, `"cuda"` or `"cuda:1"`; `"webgpu"` for ONNX; any torch device for torch.
        precision: `"fp16"` or `"bf16"`: mixed precision, for `target="torch"` or in training.
        dims: Sizes of symbolic dimensions, as `{"batch": 8}`. For a module, the axes that it
            names are exported as dynamic.
        runtime: Another ONNX Runtime build: a name from `gdebug runtimes`, or a folder made by
            `pip install --target`.
        against: A second ONNX model to stand on the right, in place of the optimizer's result.
        custom_ops: The path of an ONNX Runtime custom-op library, or a list of them.
        limits: Other bounds than the default `Limits` on the size of an ONNX model.
    """
    if not (loss is None or callable(loss) or (isinstance(loss, str) and not callable(model))):
        raise UsageError(f"loss= takes a function from the outputs to a scalar, not {loss!r}.")

    bounds = limits_from(limits)

    def open_backend(spec: Spec) -> Backend:
        if spec.train and (against is not None or custom_ops):
            raise UsageError("A training step takes neither against= nor custom_ops=.")
        if spec.target == "onnx" and spec.train:
            from gdebug.backends.onnx.training.factory import open_backend as open_step

            return open_step(model, inputs, loss, spec, runtime, bounds)
        if spec.target == "onnx":
            from gdebug.backends.onnx.factory import open_backend as open_onnx

            return open_onnx(model, inputs, spec, runtime, against, custom_ops, bounds)
        if against is not None:
            raise UsageError('against= compares ONNX models, and needs target="onnx".')
        try:
            from gdebug.backends.aten.backend import open_backend as open_torch
            from gdebug.backends.aten.training.backend import open_backend as open_torch_step
        except ImportError as error:
            raise SetupError(
                f'target="torch" needs PyTorch: `pip install torch`. {error}'
            ) from None
        return open_torch_step(model, inputs, loss) if spec.train else open_torch(model, inputs)

    is_torch = callable(model) or hasattr(model, "graph_signature")
    target = target or (
        "torch" if train and is_torch and not hasattr(model, "model_proto") else None
    )
    choices = {"target": target, "train": train, "device": device, "dims": dims}
    spec = changed(Spec(), choices | {"precision": precision})
    source = (
        Path(os.path.expanduser(model)).absolute() if isinstance(model, str | os.PathLike) else None
    )
    targets = TARGETS if is_torch and against is None else ()
    session = Session(open_backend, spec, targets, against is not None, source, inputs)
    for notice in session._backend.notices():
        warnings.warn(notice, stacklevel=2)
    return session
