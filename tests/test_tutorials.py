from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

TUTORIALS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_tutorial_runs_and_leaves_a_small_notebook_with_a_picture(path, tmp_path, request):
    is_cast_propagation = "precision" in path.stem
    if is_cast_propagation:
        request.getfixturevalue("training_runtime")
    notebook = NotebookClient(
        nbformat.read(path, 4), resources={"metadata": {"path": tmp_path}}, store_widget_state=False
    ).execute()
    text = nbformat.writes(notebook)
    assert "application/vnd.jupyter.widget-view+json" in text
    assert '"stderr"' not in text
    assert len(text) < 150_000
    assert ("FLOOD_FILL " in text) == is_cast_propagation
    html = HTMLExporter().from_notebook_node(notebook)[0]
    assert 'alt="The exported and the optimized graph"' in html
    assert " optimized." in html
