"""Makes the README's picture from pretrained BERT-base: `make screenshot`."""

from pathlib import Path

from playwright.sync_api import expect

from scripts.lab import jupyter_lab

ROOT = Path(__file__).parents[1]
_LOAD = f"""%load_ext gdebug
import sys
sys.path.append({str(ROOT)!r})
from benchmarks.models import example_inputs, pretrained
model, x = pretrained("bert"), example_inputs("bert")"""


def main() -> None:
    with (
        jupyter_lab() as lab,
        lab.notebook(_LOAD, "%gdebug model x", width=1640, height=1400, scale=1.25) as notebook,
    ):
        notebook.run(0)
        notebook.run(1)
        notebook.debugger().get_by_role("checkbox", name="MatMulAddFusion", exact=True).uncheck()
        debugger = notebook.debugger()
        debugger.get_by_role("searchbox").fill("BiasGelu")
        debugger.get_by_role("searchbox").press("Enter")
        expect(debugger).to_contain_text("Made by BiasGeluFusion")
        debugger.get_by_role("button", name="Run to here").click()
        notebook.debugger().get_by_role("tab", name="Memory").click()
        expect(debugger.get_by_role("img", name="Buffers over time")).to_be_visible()
        notebook.debugger().screenshot(path=ROOT / "docs" / "screenshot.png")


if __name__ == "__main__":
    main()
