"""onnxruntime-training called directly, in a process that imports nothing of gdebug."""

import ctypes
import json
import pickle
import sys
from pathlib import Path

folder, job = sys.argv[1], pickle.loads(Path(sys.argv[2]).read_bytes())
sys.path.insert(0, folder)
sys.modules["onnxruntime.training"] = None

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402
from onnxruntime.capi import _pybind_state as native  # noqa: E402


def gradient_graph(strategy="FLOOD_FILL", level=1):
    setup = native.OrtModuleGraphBuilderConfiguration()
    setup.initializer_names, setup.initializer_names_to_train = job["weights"], job["trained"]
    setup.build_gradient_graph = True
    options = native.TrainingGraphTransformerConfiguration()
    options.propagate_cast_ops_config.strategy = getattr(native.PropagateCastOpsStrategy, strategy)
    options.propagate_cast_ops_config.level = level
    builder = native.OrtModuleGraphBuilder()
    builder.initialize(job["model"], setup)
    builder.build(options)
    return builder.get_gradient_model()


class Heap(ctypes.Structure):
    _fields_ = [(f"field{at}", ctypes.c_size_t) for at in range(10)]


def heap_in_use():
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    heap = read()
    return heap.field4 + heap.field7


def vector(values):
    found = native.OrtValueVector()
    for value in values:
        found.push_back(value._ortvalue)
    return found


def held_after_forward(plan):
    options, file = ort.SessionOptions(), Path(sys.argv[2]).with_suffix(".json")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.execution_order = ort.ExecutionOrder.MEMORY_EFFICIENT
    file.write_text(json.dumps(plan))
    options.add_session_config_entry(
        "optimization.memory_optimizer_config", str(file) if plan else ""
    )
    options.add_session_config_entry("optimization.enable_memory_probe_recompute_config", "1:0")
    session = ort.InferenceSession(gradient_graph(), options)
    inputs, outputs = (
        [end.name for end in ends] for ends in (session.get_inputs(), session.get_outputs())
    )
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    agent = native.TrainingAgent(session._sess, inputs, [cpu], outputs, [cpu] * len(outputs), 0)
    feeds = [ort.OrtValue.ortvalue_from_numpy(job["feeds"][name]) for name in inputs]
    one = ort.OrtValue.ortvalue_from_numpy(np.ones((), np.float32))
    for _ in range(2):
        state, before = native.PartialGraphExecutionState(), heap_in_use()
        agent.run_forward(vector(feeds), native.OrtValueVector(), state, None)
        held = heap_in_use() - before
        agent.run_backward(vector([one]), native.OrtValueVector(), state)
        del state
    return held


results = [globals()[name](*arguments) for name, *arguments in job["calls"]]
Path(sys.argv[2]).write_bytes(pickle.dumps(results))
