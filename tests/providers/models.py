"""Models for OpenVINO, and a plain session on it in a process without gdebug."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx

from tests.models import normal, parse

OPTIONS = {"device_type": "CPU", "num_of_threads": "1"}
_PLAIN = """
import json, sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.enable_profiling = True
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
providers = [("OpenVINOExecutionProvider", json.loads(sys.argv[1])), "CPUExecutionProvider"]
session = ort.InferenceSession("model.onnx", options, providers=providers)
np.savez("outputs.npz", *session.run(None, dict(np.load("inputs.npz"))))
events = [e for e in json.load(open(session.end_profiling())) if e["name"].endswith("_kernel_time")]
parts = session.get_provider_graph_assignment_info()
print(json.dumps({
    "groups": [[part.ep_name, [node.name for node in part.get_nodes()]] for part in parts],
    "ran": [event["args"]["provider"] for event in events],
}))
"""


def plain_openvino(build, model, inputs, folder):
    """Its groups of nodes, the provider of each kernel as they ran, and its outputs."""
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    command = [sys.executable, "-c", _PLAIN, json.dumps(OPTIONS)]
    text = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(build)})
    return json.loads(text) | {"outputs": list(np.load(folder / "outputs.npz").values())}


def hashed():
    """OpenVINO has no Hardmax or Det, takes HardSwish whole, and keeps int64 in 32 bits."""
    return parse(
        """g (int64[N] ids, float[N,4] x, float[2,2] m) => (float[N,1] y) {
            [relu] a = Relu(x)
            [folded] minus = Neg(w)
            [scale] b = Mul(a, minus)
            [swish] q = HardSwish(b)
            [hardmax] v = Hardmax(q)
            [product] h = Mul(ids, k)
            [bucket] r = Mod(h, p)
            [look_up] e = Gather(table, r)
            [column] u = Unsqueeze(e, axis)
            [mix] c = Add(v, q)
            [reduce] s = ReduceSum(c, axis)
            [det] d = Det(m)
            [shift] t = Add(d, s)
            [end] y = Add(t, u)
        }""",
        k=np.int64(1_000_003),
        p=np.int64(7),
        w=normal(4),
        table=normal(7, seed=1),
        axis=np.array([1]),
    )


def hashed_inputs(*ids):
    return {"ids": np.array(ids), "x": normal(len(ids), 4, seed=2), "m": normal(2, 2, seed=3)}


SMALL, LARGE = hashed_inputs(1, 5, 9), hashed_inputs(1, 5000, 9002)
