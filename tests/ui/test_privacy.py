from typing import TypedDict

from gdebug.ui.export.privacy import Scrubber
from gdebug.ui.protocol.names import Name

PATH = "/home/someone/secret/model.py"


class Break(TypedDict):
    node: Name
    reason: str
    notes: dict[str, list[str]]


def test_a_new_text_field_is_cleaned_unless_it_is_declared_a_name(fake):
    document = {
        "node": PATH,
        "reason": f"at {PATH}:3",
        "notes": {PATH: [PATH]},
        "new": [{"a": PATH}],
    }
    assert Scrubber(fake.exported, None, True).clean(document, Break) == {
        "node": PATH,
        "reason": "at model.py:3",
        "notes": {"model.py": ["model.py"]},
        "new": [{"a": "model.py"}],
    }
