"""What a stepped run holds on a card, and what leaves it."""

import numpy as np
import pytest

from benchmarks import cuda
from benchmarks.scale import alone, peak_added
from tests.models import parse

pytestmark = pytest.mark.slow


def test_stepping_bert_base_holds_at_most_a_gibibyte_more_than_a_plain_session(
    debug, onnx_gpu, tmp_path
):
    path, feeds = cuda.exported_encoder(onnx_gpu, tmp_path)
    plain = alone(cuda.plain_runs, path, feeds, onnx_gpu)
    before, most, history = cuda.bytes_in_use(onnx_gpu), 0, 0
    s = debug(path, feeds, device=onnx_gpu)
    run = s.run()
    while not run.done:
        history = max(history, run.step().held_bytes)
        if run.position % 25 == 0 or run.done:
            most = max(most, cuda.bytes_in_use(onnx_gpu) - before)
    assert 0 < most <= plain.held_bytes + (1 << 30)
    assert history <= (256 << 20) + 2 * s.memory().peak_bytes
    stepped = run.outputs
    for found, expected in zip(stepped.values(), plain.outputs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-2, 1e-2)  # TF32
    np.testing.assert_equal(s.run().resume().outputs, stepped)


def test_a_value_stays_on_the_card_and_is_summarized_there(debug, onnx_gpu):
    side = 512 if onnx_gpu == "cpu" else 16_384  # 1 GiB
    model = parse(
        "g (float[N,1] a, float[1,N] b) => (float[N,N] y) { p = Mul(a, b) [log] y = Log(p) }", 17
    )
    a = np.linspace(1, 2, side, dtype="f4")[:, None]
    b = np.where(np.arange(side) < 3, -1, 1).astype("f4")[None]
    s = debug(model, (a[:512], b[:, :512]), device=onnx_gpu)
    s.run().resume().summary("y")  # the card's libraries load into the host's memory
    s.configure(inputs=(a, b))
    run = s.run().break_on(nonfinite=True)
    with peak_added() as megabytes:
        run.resume()
        summary, window = run.summary("y"), run.window("y", start=(side - 1, 3))
    assert (run.node.name, run.device_of("y"), summary.device) == ("log", onnx_gpu, onnx_gpu)
    assert (summary.nan, summary.size) == (3 * side, side**2)
    assert summary.mean == pytest.approx(np.log(a.astype("f8")).mean(), 1e-5)
    assert window.cells[0] == pytest.approx([np.log(2)] * 64, 1e-5)
    assert megabytes[0] < 500  # of the host's memory
