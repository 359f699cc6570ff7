"""The tools' private names are still there, and the written lists are still theirs."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir
import pytest

from gdebug.backends.onnx.fusions import passes
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.stages import script_passes
from gdebug.backends.onnx.stages.script_patterns import Alternatives
from tests.fusions.blocks import attention_block

TOOL = Path(find_spec("onnxruntime").origin).with_name("transformers")


@pytest.mark.slow
def test_optimize_for_ort_runs_the_listed_fusions_in_their_order():
    ran = []

    def watched(name, rule):
        ran.append(name)
        return rule

    def optimize(_model):
        ran.append(passes.OPTIMIZE)

    model = ir.from_proto(attention_block())
    script_passes.fuse_for_ort(model, watched, lambda _name, work: work(), optimize)
    ran.remove("replace_sdpa_by_mha")
    assert list(dict.fromkeys(ran)) == [info.name for info in passes.ORT_FUSIONS_PASSES]


def test_a_pattern_is_read_with_its_alternatives():
    [rule] = script_passes.fusion_rules()["fuse_sdpa"].rules
    pattern = script_passes.pattern_of(rule)
    assert pattern.op == "MatMul" and isinstance(pattern.inputs[0], Alternatives)
    assert sorted(each.op for each in pattern.least) == ["MatMul", "MatMul", "Softmax", "Transpose"]


def test_each_fusion_of_the_transformer_optimizer_has_a_switch():
    text = "\n".join(path.read_text() for path in TOOL.glob("*.py"))
    classes = set(re.findall(r"^class (Fusion\w+)\(Fusion", text, re.MULTILINE))
    bases = {"FusionEmbedLayerNoMask", "FusionGptAttentionPastBase"}
    only_on_request = {"FusionGeluApproximation", "FusionGemmFastGelu"}
    assert classes - bases - only_on_request == passes.SWITCH_OF.keys() - {"FusionQOrdered"}


def test_the_model_types_are_the_tools():
    body = ast.parse((TOOL / "optimizer.py").read_text()).body
    [table] = [s.value for s in body if ast.unparse(s).startswith("MODEL_TYPES =")]
    choices = InferenceOptions.declared()["model_type"].choices
    assert set(choices) == {key.value for key in table.keys}
