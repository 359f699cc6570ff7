"""Printing to a stream that is not UTF-8, as redirected output is on Windows."""

import codecs
import io
import sys

_PLAIN = {"─": "-", "−": "-", "→": "->", "›": ">", "…": "...", "×": "x"}


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN.get(c) or ascii(c)[1:-1] for c in lacking), error.end


def spell_out_what_cannot_be_encoded() -> None:
    codecs.register_error("gdebug.spell_out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="gdebug.spell_out")
