from typing import TypedDict

import numpy as np

from gdebug.ui.export.privacy import Scrubber
from gdebug.ui.protocol.names import Name
from tests.models import normal, parse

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


def test_a_page_holds_no_index_of_a_sample_and_no_weight_that_was_fused(debug, tmp_path):
    text = """g (float[2,2] x, int64[1] user) => (float[1,2] y) {
        m = MatMul(x, w) s = Mul(m, scale) y = Gather(s, user) }"""
    good = {"x": normal(2, 2), "user": np.array([0])}
    s = debug(parse(text, w=normal(2, 2), scale=np.float32(9323.25)), good)
    assert "987654321" in s.check([good | {"user": np.array([987654321])}]).worst.cause
    assert s.optimized.nodes[0].attributes["alpha"] == 9323.25
    s.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ("idx=(left out)" in page, "987654321" in page, "9323.25" in page) == (
        True,
        False,
        False,
    )
