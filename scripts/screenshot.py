"""Makes the README's pictures from pretrained BERT-base: `make screenshot`."""

from pathlib import Path

from playwright.sync_api import expect

from scripts.lab import Lab, jupyter_lab

ROOT = Path(__file__).parents[1]
_LOAD = f"""%load_ext gdebug
import sys, gdebug
sys.path.append({str(ROOT)!r})
from benchmarks.models import example_inputs, pretrained
model, x = pretrained("bert"), example_inputs("bert")"""
_TRAIN = """import torch
batch = {"input_ids": torch.zeros(16, 256, dtype=torch.long)}
gdebug.debug(model, batch, train=True, loss=lambda output: output[0].mean())"""


def inference(lab: Lab) -> None:
    with lab.notebook(_LOAD, "%gdebug model x", width=1640, height=1400, scale=1.25) as notebook:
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


def training(lab: Lab) -> None:
    with lab.notebook(_LOAD, _TRAIN, width=1640, height=1400, scale=1.25) as notebook:
        notebook.run(0)
        notebook.run(1)
        notebook.debugger().get_by_label("Budget").fill("1.5 GiB")
        notebook.debugger().get_by_role("button", name="Fit", exact=True).click()
        search = notebook.debugger().get_by_role("searchbox")
        search.fill("gelu")
        search.press("Enter")
        notebook.debugger().screenshot(path=ROOT / "docs" / "recompute.png")


def main() -> None:
    with jupyter_lab() as lab:
        inference(lab)
        training(lab)


if __name__ == "__main__":
    main()
