"""Naming a provider and its options, with the installed build."""

import subprocess
import sys

import numpy as np
import pytest

import gdebug
from gdebug.backend.options import pairs_from
from gdebug.magic import debug_arguments
from tests.backends.test_installs import stand_in
from tests.models import chain, normal, parse


@pytest.fixture(scope="module")
def s():
    with gdebug.debug(chain(3)) as session:
        yield session


@pytest.mark.parametrize(
    ("settings", "error", "said"),
    [
        ({"device": "openvino"}, gdebug.SetupError, "has cpu, azure.*runtimes add openvino"),
        ({"device": "QNNExecutionProvider"}, gdebug.SetupError, "has cpu, azure.*runtime=FOLDER"),
        ({"device": "opnvino"}, gdebug.UsageError, "has cpu, azure.*Did you mean openvino"),
        ({"provider_options": {"a": 1}}, gdebug.UsageError, "CPU takes no provider_options"),
        ({"provider_options": ["a"]}, gdebug.UsageError, "key=value"),
        ({"provider_options": {"a": None}}, gdebug.UsageError, "not None"),
    ],
)
def test_what_cannot_be_had_is_refused_with_what_there_is(s, settings, error, said):
    with pytest.raises(error, match=said):
        s.configure(**settings)
    assert s.settings["device"] == "cpu"


def test_the_cpu_is_one_partition(s):
    assert [(p.provider, p.nodes, p.is_fallback) for p in s.partitions] == [
        ("CPUExecutionProvider", ("n0", "n1", "n2"), False)
    ]


def test_a_provider_that_takes_nothing_is_not_said_to_be_checked(debug):
    s = debug(chain(3), device="AzureExecutionProvider")
    assert [part.is_fallback for part in s.partitions] == [True]
    for result in (s.compare(), s.check(), s.blame()):
        assert "Nothing was checked on azure" in result.skipped[0]


@pytest.mark.slow
def test_a_fallback_has_the_runtimes_own_reason(debug, device):
    text = "g (float[3,3] x) => (float y) { [a] r = Relu(x) [det] d = Det(r) [b] y = Neg(d) }"
    s = debug(parse(text), normal(3, 3), device=device)
    fallen = [(part.nodes, part.reason) for part in s.partitions if part.is_fallback]
    reason = f"{device} kernel not found in registries for op type: det"
    assert [(nodes, why.lower()) for nodes, why in fallen] == [(("det",), reason)] * (
        device != "cpu"
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", ["webgpu"], indirect=True)
def test_a_device_that_is_wrong_unoptimized_too_is_caught_by_the_cpu(debug, device, tmp_path):
    """A shader's sine is good only for small angles."""
    model = parse("g (float[4] x) => (float[4] y) { [a] n = Neg(x) [b] v = Sin(n) [c] y = Abs(v) }")
    s, large = debug(model, normal(4), device=device), normal(4) * 1e7
    assert [row.ok for row in s.check([normal(4), large]).rows] == [True, False]
    s.configure(inputs=large)
    assert np.abs(s.run("exported").resume().outputs["y"] - np.abs(np.sin(large))).max() > 0.01
    blame = s.blame()
    assert (blame.stage, blame.passes, blame.node.name) == ("provider", [], "b")
    script = blame.save_repro(tmp_path).folder / "repro.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, "v differs" in done.stdout) == (1, True)


@pytest.mark.slow
def test_a_build_that_does_not_tell_what_is_taken_says_so(debug, tmp_path):
    older = "del InferenceSession.__mro__[1].get_provider_graph_assignment_info"
    s = debug(chain(3), device="azure", runtime=stand_in(tmp_path, older))
    assert [part.nodes for part in s.partitions] == [("n0", "n1", "n2")]
    assert "does not tell which nodes azure takes" in s.compare().skipped[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--provider-options device_type=HETERO:GPU,CPU,threads=2",
        "--provider-options 'device_type=HETERO:GPU,CPU' --provider-options threads=2",
        '--provider-options {"device_type": "HETERO:GPU,CPU", "threads": 2}',
        "--provider-options mine",
    ],
)
def test_the_magic_takes_options_as_text_or_as_a_dict(flags):
    wanted = {"device_type": "HETERO:GPU,CPU", "threads": "2"}
    given = debug_arguments(f"m.onnx --device openvino {flags}", {"mine": wanted})
    assert dict(pairs_from("", given["provider_options"])) == wanted


@pytest.mark.parametrize("options", [{}, {"a": "1,2", "b": ""}, {"a": "x,b=2"}, {"a b": " c"}])
def test_the_pages_text_for_options_reads_back_as_them(options):
    assert dict(pairs_from("", str(pairs_from("", options)))) == options
