"""`gdebug.debug` and `gdebug.load`."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.backend.request import OpenRequest
from gdebug.engine.engine import Engine, first_config
from gdebug.engine.settings import with_changes
from gdebug.errors import InputError, UsageError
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
    provider_options: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    precision: str | None = None,
    runtime: str | os.PathLike[str] | None = None,
    against: Any = None,
    custom_ops: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    limits: Limits | Mapping[str, int] | None = None,
    parallelize: Callable[[Any, Any], Any] | None = None,
    **options: Any,
) -> Session:
    """Open a model in the debugger. The model is never changed.

    Args:
        model: A `torch.nn.Module`, a function, an `ExportedProgram`, an `ONNXProgram`, an
            `onnx.ModelProto` or the path of an ONNX file.
        inputs: A tensor or array, a tuple (positional), a dict (by name), a tokenizer's output,
            or an `.npz` or `.npy` path. An ONNX model also takes a folder of `input_N.pb` files,
            and seeded inputs are made up for it if none are given.
        target: `"onnx"` (the default), `"torch"` for PyTorch's own ATen graph, or `"compile"`
            for `torch.compile`, which also takes `compile_options`.
        train: Show one training step. A module's target is then `"torch"` unless you name one.
        loss: From the outputs to a scalar. The default is the output's `.loss`, or its only
            scalar. For an ONNX model, the name of an output.
        device: `"cpu"`, `"cuda"` or `"cuda:1"`. For ONNX, any execution provider of the build,
            such as `"webgpu"` or `"openvino"`; for torch, any torch device.
        provider_options: The options of that provider, as ONNX Runtime takes them.
        precision: For ONNX inference, `"int8"`, `"int8-static"`, `"int4"` or `"fp16"`. For
            `target="torch"` or in training, mixed precision: `"fp16"` or `"bf16"`.
        dims: Sizes of symbolic dimensions, as `{"batch": 8}`. For a module, the axes that it
            names are exported as dynamic.
        runtime: Another ONNX Runtime build: a name from `gdebug runtimes`, or a folder made by
            `pip install --target`.
        against: A second ONNX model to stand on the right, in place of the optimizer's result.
        custom_ops: The path of an ONNX Runtime custom-op library, or a list of them.
        limits: Other bounds than the default `Limits` on the size of a model.
        parallelize: With `train=True` and `world_size=`: a function of a model and a `DeviceMesh`,
            which shards a copy of the model in place. The default is FSDP2 on each layer.
        options: Any other setting that `Session.configure` takes, such as `level`.
    """
    request = OpenRequest(
        model, loss, runtime, against, custom_ops, limits_from(limits), parallelize
    )
    if parallelize is not None and "world_size" not in options:
        raise UsageError("parallelize= needs train=True and world_size=, the number of ranks.")
    config = first_config(request, target, bool(train), inputs)
    changes = {"device": device, "dims": dims, "precision": precision, **options}
    changes["provider_options"] = provider_options
    engine = Engine(request, with_changes(config, changes))
    try:
        if request.is_onnx:
            _check_sizes_agree(engine)
    except BaseException:
        engine.close()
        raise
    return _announced(engine)


def _check_sizes_agree(engine: Engine) -> None:
    """Given together, two sizes for one dimension are more likely a slip than a wish to resize."""
    snapshot = engine.snapshot()
    config = snapshot.base
    sizes = require(snapshot.can.new_inputs)(config, config.inputs.data)
    for name, size in config.dims:
        if sizes.get(name, size) != size:
            raise InputError(
                f'dims gives "{name}" the size {size}, but the inputs have {sizes[name]}.'
            )


def load(
    path: str | os.PathLike[str], model: Any = None, inputs: Any = None, **options: Any
) -> Session:
    """Open what `Session.save` wrote: its graphs, choices, breakpoints and results.

    That takes neither the model nor PyTorch, and runs no code from the file.

    Args:
        path: The saved session.
        model: The model that was saved, which is checked by hash. The session is then live.
        inputs: As for `debug`. The default is the saved ones. With others, or on another device,
            the saved results are dropped.
        options: What `debug` was given that a file cannot hold, such as `loss`, `runtime` and
            `against`; or another `device` or `provider_options`.
    """
    from gdebug.saved.loading import load_engine

    engine = load_engine(path, model, inputs, options)
    return _announced(engine) if engine.is_live else Session(engine)


def _announced(engine: Engine) -> Session:
    for notice in engine.snapshot().exported.notices:
        warnings.warn(notice, stacklevel=3)
    return Session(engine)
