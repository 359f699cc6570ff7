import shutil
import xml.etree.ElementTree as ET

import pytest

import gdebug
from gdebug.examples import small_cnn
from gdebug.tables import Row, Table
from tests.models import LOOP_INPUTS, chain, loop

HOSTILE = ['<img src=x onerror="alert(1)">', 'a"];b[label="c', "x:y\\N&amp;[bold]z"]
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def hostile_model():
    model = chain(3)
    for node, name in zip(model.graph.node, HOSTILE, strict=True):
        node.name = name
    return model


def test_sorting_keeps_details_under_their_row_and_blanks_last():
    rows = [Row(("a", 1), [Row(("a1", 1)), Row(("a2", 5))]), Row(("none", None)), Row(("b", 20))]
    table = Table("T", ("name", "size"), rows)
    lines = str(table.sort("size", descending=True)).splitlines()[3:]
    assert [line.split() for line in lines] == [
        ["b", "20"],
        ["a", "1"],
        ["└", "a2", "5"],
        ["└", "a1", "1"],
        ["none"],
    ]
    with pytest.raises(gdebug.UsageError, match="Did you mean size"):
        table.sort("sise")


def test_names_from_a_model_stay_text_in_tables(debug):
    graph = debug(hostile_model()).exported
    assert all(name in repr(graph) for name in HOSTILE)
    cells = [cell.text for cell in ET.fromstring(graph._repr_html_()).iter("td")]
    assert set(HOSTILE) <= set(cells)


@needs_dot
def test_names_from_a_model_stay_text_in_pictures(debug, tmp_path):
    debug(hostile_model()).draw(tmp_path / "g.svg")
    texts = [element.text for element in ET.parse(tmp_path / "g.svg").findall(".//{*}text")]
    assert set(HOSTILE) <= set(texts)


@needs_dot
def test_pictures_show_scopes_bodies_and_the_diff(debug, tmp_path):
    s = debug(small_cnn())
    dot = s.to_dot("exported", scope="block.1")
    assert (dot.count("− BatchNormalization"), dot.count("subgraph cluster")) == (2, 3)
    assert "else_branch" in debug(loop(), LOOP_INPUTS).to_dot()
    s.draw(tmp_path / "g.png")
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(gdebug.UsageError, match="suffix"):
        s.draw(tmp_path / "g.onnx")
