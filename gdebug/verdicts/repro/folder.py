"""The folder of a reproduction: its report, and replacing only what gdebug itself wrote there."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from gdebug.errors import StorageError, printable
from gdebug.files import SourceFiles, output_path, replacing, writing

_REPORT = "report.md"
_FILES = ("model.onnx", "inputs.npz", "tensors.pt", "repro.py", _REPORT)
_SEAL = b"\n<!-- SHA-256 of what gdebug wrote: "
"""The report ends with the hashes of the other files, and of its own text above."""


def as_text(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"([\\`*\[\]<>&#|~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text))


def as_code(lines: Iterable[str]) -> str:
    text = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _foreign(folder: Path) -> list[Path]:
    """The files with a reproduction's names that gdebug did not write, or that were edited."""
    report = folder / _REPORT
    text, _, seal = (report.read_bytes() if report.is_file() else b"").rpartition(_SEAL)
    hashes = seal.removesuffix(b" -->\n").split()

    def is_ours(file: Path) -> bool:
        return file.is_file() and _hash(text if file == report else file.read_bytes()) in hashes

    present = (folder / name for name in _FILES if (folder / name).exists())
    is_sealed = seal.endswith(b" -->\n")
    return [file for file in present if not (is_sealed and is_ours(file))]


def holds_repro(folder: str | Path) -> bool:
    with writing(folder):
        return (output_path(folder) / _REPORT).exists() and not _foreign(output_path(folder))


def check_free(folder: Path) -> None:
    with writing(folder):
        if foreign := _foreign(folder):
            raise StorageError(
                f"{foreign[0]} exists and would be overwritten: it is not as gdebug wrote it. "
                "Choose another folder."
            )


def write_folder(
    folder: Path, write: Callable[[Path], None], report: str, sources: SourceFiles | None
) -> None:
    """`write` puts the model, its inputs and the script into the folder that it is given."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _REPORT, sources) as scratch:
        write(scratch.parent)
        parts = [report.encode(), *(file.read_bytes() for file in sorted(scratch.parent.iterdir()))]
        scratch.write_bytes(parts[0] + _SEAL + b" ".join(map(_hash, parts)) + b" -->\n")
