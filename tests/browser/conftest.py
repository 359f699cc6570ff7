from contextlib import ExitStack
from pathlib import Path

import pytest

from scripts.lab import jupyter_lab

_PRELUDE = f"""%load_ext gdebug
import sys, time, gdebug
sys.path.append({str(Path(__file__).parents[2])!r})
from gdebug.examples import *
from tests.models import *"""


@pytest.fixture(scope="package")
def lab():
    with jupyter_lab() as started:
        yield started


@pytest.fixture
def notebook(lab):
    """Opens a notebook of these cells, numbered from 1, and runs the imports in cell 0."""
    opened = []
    with ExitStack() as stack:

        def open_notebook(*cells, **size):
            opened.append(stack.enter_context(lab.notebook(_PRELUDE, *cells, **size)))
            opened[-1].run(0)
            return opened[-1]

        yield open_notebook
        assert [problem for book in opened for problem in book.problems] == []
