"""A file holds live dataclasses, so a change to one is a change to the format."""

import dataclasses
import json
import os
import typing
from enum import Enum
from pathlib import Path

from gdebug.backend.optimized import Optimized
from gdebug.engine.analyses import ANALYSES
from gdebug.saved.archive import VERSION
from gdebug.saved.codec import stored_fields
from gdebug.saved.contents import Contents

PINNED = Path(__file__).with_name("format.json")


def described(kind, found):
    """class → its fields or members. A field that a file may lack ends in a question mark."""
    if isinstance(kind, type) and issubclass(kind, Enum):
        found[kind.__name__] = sorted(kind.__members__)
    elif dataclasses.is_dataclass(kind) and kind.__name__ not in found:
        missing, stored = dataclasses.MISSING, stored_fields(kind)
        found[kind.__name__] = sorted(
            field.name + ("" if field.default is field.default_factory is missing else "?")
            for field in dataclasses.fields(kind)
            if field.name in stored
        )
        for hint in stored.values():
            described(hint, found)
    for argument in typing.get_args(kind):
        described(argument, found)
    return found


def test_no_stored_field_is_renamed_or_dropped_and_a_new_one_has_a_default():
    """With GDEBUG_PIN=1 it pins the present fields. Do that for a release."""
    now = {}
    for kind in (Contents, Optimized, *(analysis.record for analysis in ANALYSES.values())):
        described(kind, now)
    if os.environ.get("GDEBUG_PIN"):
        lines = (f'  "{name}": {json.dumps(now[name])}' for name in sorted(now))
        PINNED.write_text(f'{{\n  "version": {VERSION},\n' + ",\n".join(lines) + "\n}\n")
    pinned = json.loads(PINNED.read_text())
    assert pinned.pop("version") == VERSION
    for name, fields in pinned.items():
        assert set(fields) <= set(now[name]), name
        assert all(new.endswith("?") or new.isupper() for new in set(now[name]) - set(fields)), name
