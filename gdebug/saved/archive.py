"""The file of a saved session: a zip of JSON and raw arrays."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gdebug
from gdebug.errors import ModelError
from gdebug.saved.codec import Decoded, decode, encode
from gdebug.saved.upgrade import from_v1

VERSION = 2
MANIFEST = "manifest.json"
_FORMAT = "gdebug session"
_MOST_BYTES = 4 << 30


def as_json(item: Any) -> bytes:
    return json.dumps(encode(item), separators=(",", ":"), allow_nan=False, default=str).encode()


def pack(members: Mapping[str, bytes]) -> bytes:
    manifest = {"format": _FORMAT, "version": VERSION, "written_by": gdebug.__version__}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in {
            MANIFEST: as_json(manifest | {"members": list(members)}),
            **members,
        }.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class Archive:
    """Read whole and checked at once, so that the file may then change or go."""

    def __init__(self, path: Path) -> None:
        self._name, self._version = path.name, VERSION
        try:
            raw = path.read_bytes()
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
        if not raw.startswith(b"PK"):
            raise self._foreign()
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(raw))
            if sum(member.file_size for member in self._zip.infolist()) > _MOST_BYTES:
                raise self.damaged("it would unpack to over 4 GiB")
            if broken := self._zip.testzip():
                raise self.damaged(f"{broken} fails its checksum")
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            raise self.damaged("it is cut short, or its bytes have changed") from None
        manifest = self.read(dict[str, Any], MANIFEST) if MANIFEST in self._zip.namelist() else {}
        if manifest.get("format") != _FORMAT:
            raise self._foreign()
        version, members = manifest.get("version"), manifest.get("members")
        if type(version) is int and version > VERSION:
            raise ModelError(
                f"{self._name} has format version {version}, from a newer gdebug "
                f"({manifest.get('written_by')}). This one reads up to version {VERSION}: "
                "`pip install --upgrade gdebug`."
            )
        if type(version) is not int or version < 1 or not isinstance(members, list):
            raise self.damaged("its manifest is not valid")
        if missing := [name for name in members if name not in self._zip.namelist()]:
            raise self.damaged(f"{missing[0]} is missing")
        self._version = version

    def _foreign(self) -> ModelError:
        return ModelError(f"{self._name} is not a saved session. gdebug.debug opens a model.")

    def damaged(self, how: str) -> ModelError:
        return ModelError(f"{self._name} is damaged: {how}. Copy or save it again.")

    def raw(self, member: str) -> bytes:
        if member not in self._zip.namelist():
            raise self.damaged(f"{member} is missing")
        return self._zip.read(member)

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """`what` goes before "not valid"."""
        try:
            yield
        except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged(f"{what} not valid ({error})") from None

    def decode(self, kind: type[Decoded], data: Any, member: str) -> Decoded:
        with self.checking(f"{member} is"):
            return decode(kind, data)

    def read(self, kind: type[Decoded], member: str) -> Decoded:
        with self.checking(f"{member} is"):
            data = json.loads(self.raw(member))
            return decode(kind, from_v1(member, data) if self._version == 1 else data)
