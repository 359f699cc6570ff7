"""JSON for the page, gzipped and in base 64."""

import base64
import gzip

_LARGE = 256 << 10


def packed(text: str, level: int = 9) -> str:
    return base64.b64encode(gzip.compress(text.encode(), level, mtime=0)).decode()


def packed_if_large(text: str) -> str:
    """A large graph shrinks to a seventh, in less time than Jupyter takes to pass the rest on."""
    return packed(text, level=1) if len(text) > _LARGE else text
