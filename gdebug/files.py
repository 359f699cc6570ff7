"""Writing a file so that a failure leaves what was there."""

import os
import uuid
from pathlib import Path

from gdebug.errors import StorageError


def write_whole(path: Path, data: bytes) -> None:
    path = path.expanduser().resolve()
    partial = path.parent / f".{uuid.uuid4().hex}.saving"
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write to {path}: {error.strerror or error}.") from None
    finally:
        if partial.exists():
            partial.unlink()
