"""What a backend is opened with."""

import os
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gdebug.cache import Caches
from gdebug.errors import UsageError
from gdebug.files import SourceFiles
from gdebug.limits import Limits

for_a_page = ContextVar("for_a_page", default=False)
"""Set while a session is opened whose page follows, and so will want the optimized graph."""


@dataclass(frozen=True, eq=False)
class OpenRequest:
    """The arguments of `debug` that hold for the whole session."""

    model: Any
    loss: Any = None
    runtime: Any = None
    against: Any = None
    custom_ops: Any = None
    limits: Limits = field(default_factory=Limits)
    parallelize: Any = None
    caches: Caches = field(default_factory=Caches)
    """Where the backend keeps what `clear_cache` should forget."""
    sources: SourceFiles = field(default_factory=SourceFiles)
    is_for_a_page: bool = field(default_factory=for_a_page.get)

    def __post_init__(self) -> None:
        if not (self.parallelize is None or callable(self.parallelize)):
            raise UsageError(
                f"parallelize= takes a function of a model and a mesh, not {self.parallelize!r}."
            )
        is_name = isinstance(self.loss, str) and not callable(self.model)
        if not (self.loss is None or callable(self.loss) or is_name):
            raise UsageError(
                f"loss= takes a function from the outputs to a scalar, not {self.loss!r}."
            )

    @property
    def path(self) -> Path | None:
        """The model's file, if it is one."""
        is_path = isinstance(self.model, str | os.PathLike)
        return Path(os.path.expanduser(self.model)).absolute() if is_path else None

    @property
    def is_onnx(self) -> bool:
        """Whether the model is a file or a ModelProto."""
        return self.path is not None or hasattr(self.model, "opset_import")

    @property
    def is_pytorch(self) -> bool:
        """Whether the model is a module, a function or an ExportedProgram."""
        is_torch = callable(self.model) or hasattr(self.model, "graph_signature")
        return is_torch and not hasattr(self.model, "model_proto")
