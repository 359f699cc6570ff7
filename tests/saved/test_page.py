import base64
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from gdebug.examples import faulty_fusion
from tests.models import parse


def data_of(path):
    """All the text that a page carries, unpacked."""
    html = Path(path).read_text()
    text = re.search(r'id="gdebug-page">(.*?)</script>', html, re.DOTALL)[1]
    packed = (setting.get("packed") for setting in json.loads(text)["settings"])
    return text + "".join(gzip.decompress(base64.b64decode(p)).decode() for p in packed if p)


class Secretive(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)
        self.gain = nn.Parameter(torch.tensor(0.987125))
        nn.init.constant_(self.linear.weight, 0.123125)
        nn.init.constant_(self.linear.bias, 0.456125)

    def forward(self, x):
        hush_hush = torch.relu(self.linear(x)) * self.gain
        return hush_hush.tanh()


@pytest.mark.slow
def test_a_page_holds_no_weights_inputs_or_absolute_paths(debug, tmp_path):
    session = debug(Secretive(), torch.full((2, 3), 0.789125))
    for target in ("onnx", "torch"):
        session.configure(target=target)
        session.compare(), session.blame(), session.memory(), session.profile(repeats=1)
        session.to_html(tmp_path / "a.html")
        text = data_of(tmp_path / "a.html")
        assert "hush_hush = torch.relu" in text
        assert "test_page.py" in text
        assert not re.findall(r"0\.(?:123|456|789|987)125\b", text)
        assert not [p for p in (Path(__file__).parent, sys.prefix, tmp_path) if str(p) in text]
        session.to_html(tmp_path / "a.html", source=False)
        assert not re.findall("hush_hush|test_page", data_of(tmp_path / "a.html"))


def test_a_weight_that_a_fusion_made_into_an_attribute_is_left_out(debug, tmp_path):
    text = "g (float[4] x) => (float[4] y) { a = Mul(x, beta) b = Sigmoid(a) y = Mul(x, b) }"
    session = debug(parse(text, beta=np.float32(0.999191)))
    assert session.optimized.nodes[0].attributes["alpha"] == pytest.approx(0.999191)
    session.to_html(tmp_path / "a.html")
    assert "0.99919" not in data_of(tmp_path / "a.html")


def test_errors_lose_their_paths_and_names_keep_their_slashes(debug, tmp_path):
    folder = tmp_path / "my models"
    folder.mkdir()
    model = faulty_fusion()
    model.graph.node[1].name = "/encode/</script><!--<script>"
    onnx.save(
        model, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    (folder / "m.data").unlink()
    debug(folder / "m.onnx").to_html(tmp_path / "a.html")
    text = data_of(tmp_path / "a.html")
    assert "cannot read m.data" in text
    assert not re.findall(f"my models|{tmp_path.name}", text)
    assert json.loads(text)["common"]["left"]["nodes"][1]["name"] == model.graph.node[1].name


@pytest.mark.slow
def test_the_report_command_writes_every_result(tmp_path):
    onnx.save(faulty_fusion(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.ones((4, 16), np.float32))
    command = [sys.executable, "-m", "gdebug", "report", "m.onnx", "--inputs", "x.npy"]
    subprocess.run([*command, "--enable", "onnxscript", "-o", "r.html"], cwd=tmp_path, check=True)
    first = json.JSONDecoder().raw_decode(data_of(tmp_path / "r.html"))[0]["settings"][0][
        "documents"
    ]
    assert first["blame"]["optimized"]["passes"] == ["add_0_rule"]
    assert set(first["memory"]) == set(first["profile"]) == {"exported", "optimized"}
    refused = subprocess.run(
        [*command, "-o", "m.onnx"], cwd=tmp_path, capture_output=True, check=False
    )
    assert (refused.returncode, b"Traceback" in refused.stderr) == (2, False)
    assert onnx.load(tmp_path / "m.onnx") == faulty_fusion()
