import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a cell of a new notebook, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    InteractiveShell.clear_instance()
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run_cell(code):
        shell.run_cell(code).raise_error()
        return shell.user_ns

    yield run_cell
    InteractiveShell.clear_instance()
