"""What a saved page holds for the settings that its switches lead to."""

import base64
import gzip
import json
import re

import pytest

from gdebug.examples.training import small_language_model
from tests.models import conv_bn_relu


def stored(session, tmp_path):
    """The documents of each setting, by what it switches off beyond the first."""
    session.to_html(tmp_path / "a.html")
    text = re.search('id="gdebug-page">(.*?)</script>', (tmp_path / "a.html").read_text(), re.S)[1]
    first, *others = json.loads(text)["settings"]
    return first["documents"], {
        tuple(set(other["disabled"]) - set(first["disabled"])): json.loads(
            gzip.decompress(base64.b64decode(other["packed"]))
        )
        for other in others
    }


def test_a_switch_keeps_the_effects_of_the_passes(debug, tmp_path, monkeypatch):
    s = debug(conv_bn_relu())
    first, others = stored(s, tmp_path)
    effects = others["ConvBNFusion",]["attribution"]["effects"]
    monkeypatch.setattr("gdebug.ui.export.page._MOST_NODES", 0)
    borrowed = stored(s, tmp_path)[1]["ConvBNFusion",]["attribution"]["effects"]
    known = {name: effect for name, effect in borrowed.items() if effect}
    assert known
    for name, effect in known.items():
        assert effect["isBorrowed"]
        assert effect["nodes"] == first["attribution"]["effects"][name]["nodes"]

    s.passes.disable("ConvBNFusion")
    count = len(s.optimized.nodes)
    assert effects
    for name, effect in effects.items():
        s.passes.disable(name)
        assert (effect["nodes"], "isBorrowed" in effect) == (count - len(s.optimized.nodes), False)
        s.passes.enable(name)


@pytest.mark.slow
def test_a_switch_keeps_the_recompute_panel(debug, tmp_path):
    others = stored(debug(*small_language_model(1), train=True), tmp_path)[1]
    assert others
    for documents in others.values():
        assert documents["recompute"]["options"]
        assert documents["frontier"]["optimized"]["points"]
