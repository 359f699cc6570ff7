"""The built front end."""

from functools import cache
from pathlib import Path

from gdebug.errors import SetupError


@cache
def asset(name: str) -> str:
    try:
        return Path(__file__).with_name("static").joinpath(name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise SetupError(
            "The front end is not built. In a checkout, run `make frontend`."
        ) from None
