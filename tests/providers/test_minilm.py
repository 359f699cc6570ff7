import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from tests.providers.models import OPTIONS, plain_openvino

pytestmark = pytest.mark.pretrained


def test_minilm_has_a_plain_sessions_partitions_and_agrees_with_the_cpu(debug, build, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    plain = plain_openvino(build, onnx.load(path), inputs, tmp_path)
    s = debug(path, inputs, device="openvino", provider_options=OPTIONS, runtime=build)
    assert [part.provider for part in s.partitions for _ in part.steps] == plain["ran"]
    places = {name: part for part in s.partitions for name in part.nodes}
    assert len(places) == sum(len(part.nodes) for part in s.partitions) > 300
    for provider, names in plain["groups"]:
        found = {places[name].name: places[name].provider for name in names if name in places}
        assert list(found.values()) == [provider]
    (stepped,) = s.run().resume().outputs.values()
    np.testing.assert_allclose(stepped, plain["outputs"][0], atol=1e-5)
    compared = s.compare()
    assert (compared.ok, compared.skipped) == (True, [])
