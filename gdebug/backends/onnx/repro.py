"""Code and files that show or avoid a fault without gdebug."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.ort.worker.settings import LEVELS, SessionSettings
from gdebug.graph.model import Graph, Node

_SCRIPT = Template('''\
"""Runs model.onnx without and with optimization. Exits with 1 if the results differ."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

here = Path(__file__).parent
model = onnx.load(here / "model.onnx")
stored = np.load(here / "inputs.npz")
inputs = $inputs
# For each output, an element may be off by atol + rtol * |expected|.
tolerances = $tolerances


def run(model, level, disabled=()):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
$providers$libraries
    session = ort.InferenceSession(
        model.SerializeToString(), options, providers=providers, disabled_optimizers=set(disabled)
    )
    taken = {end.name for end in model.graph.input}  # a stage may drop an unused input
    return session.run(None, {name: data for name, data in inputs.items() if name in taken})


expected = run(model, "ORT_DISABLE_ALL")
print("Unoptimized, the model runs on onnxruntime", ort.__version__, flush=True)
$onnxscript
# Passes at fault: $guilty
actual = run(model, "$level", disabled=$disabled)

failed = False
for output, want, got in zip(model.graph.output, expected, actual):
    want, got = np.asarray(want), np.asarray(got)
    atol, rtol = tolerances.get(output.name, (0, 0))
    same = want.shape == got.shape and want.dtype == got.dtype
    if same and want.dtype.kind in "fiu":
        same = np.allclose(got.astype(float), want.astype(float), rtol, atol, equal_nan=True)
    elif same:
        same = np.array_equal(got, want)
    if not same:
        failed = True
        print(f"{output.name} differs.\\nexpected {want.dtype}{list(want.shape)}\\n{want}")
        print(f"got {got.dtype}{list(got.shape)}\\n{got}")
print("The optimized model is wrong." if failed else "The optimized model agrees.")
sys.exit(int(failed))
''')
_PROVIDERS = {
    "cpu": ['providers = ["CPUExecutionProvider"]'],
    "cuda": [
        'if hasattr(ort, "preload_dlls"):',
        "    ort.preload_dlls()",
        'providers = [("CUDAExecutionProvider", {"device_id": $card}), "CPUExecutionProvider"]',
    ],
    "webgpu": [
        'gpus = [d for d in ort.get_ep_devices() if d.ep_name == "WebGpuExecutionProvider"]',
        "if not gpus:",
        "    import onnxruntime_ep_webgpu as plugin",
        '    ort.register_execution_provider_library("webgpu", plugin.get_library_path())',
        "    return run(model, level, disabled)",
        "options.add_provider_for_devices(gpus[:1], {})",
        "providers = None",
    ],
}


def write_repro(
    folder: Path,
    model: ModelProto,
    inputs: Mapping[str, Any],
    settings: SessionSettings,
    script_off: Sequence[str] | None,
    guilty: Collection[str],
    tolerances: Mapping[str, tuple[float, float]],
    libraries: Sequence[str] = (),
    later: Sequence[str] = (),
) -> None:
    """`script_off` are onnxscript's passes to leave out; None leaves the whole stage out. `later`
    are statements that take `model` through the stages after it."""
    arrays: dict[str, Any] = {}

    def stored(name: str, data: Any) -> str:
        if isinstance(data, list):
            return f"[{', '.join(stored(f'{name}.{at}', item) for at, item in enumerate(data))}]"
        if data is None:
            return "None"
        key = f"_{name}" if name in ("file", "allow_pickle") else name
        arrays[key] = data.astype(str) if data.dtype == object else data
        return f"stored[{key!r}]" + (".astype(object)" if data.dtype == object else "")

    feeds = ", ".join(f"{name!r}: {stored(name, data)}" for name, data in inputs.items())
    stage = []
    if script_off is not None:
        from gdebug.backends.onnx.stages.script_passes import code_to_skip

        stage = ["", "import onnxscript.optimizer", *code_to_skip(script_off)]
        stage += ["", "model = onnxscript.optimizer.optimize(model)"]
    kind, _, card = settings.device.partition(":")
    providers = "\n".join(f"    {line}" for line in _PROVIDERS[kind])
    text = _SCRIPT.substitute(
        asdict(settings),
        inputs=f"{{{feeds}}}",
        tolerances=dict(tolerances),
        providers=Template(providers).substitute(card=card or 0),
        libraries="".join(f"\n    options.register_custom_ops_library({p!r})" for p in libraries),
        onnxscript="\n".join([*stage, *(["", *later] if later else [])]),
        guilty=", ".join(guilty),
        level=LEVELS[settings.level],
        disabled=list(settings.disabled),
    )
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **arrays)
    (folder / "repro.py").write_text(text, encoding="utf-8")


def cut_model(
    model: ModelProto, graph: Graph, nodes: Sequence[Node], values: Mapping[str, Any]
) -> tuple[ModelProto, dict[str, Any]]:
    """A model of only `nodes`, and its inputs. What was constant stays constant."""
    cut = ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    cut.functions.extend(model.functions if any(node.subgraphs for node in nodes) else ())
    cut.graph.name = "repro"
    kept = {node.name for node in nodes}
    cut.graph.node.extend(node for node in model.graph.node if node.name in kept)
    for node in (node for body in protos.graphs(cut.graph) for node in body.node):
        node.ClearField("metadata_props")  # these hold the user's paths and code
        node.ClearField("doc_string")
    made = {name for node in nodes for name in node.writes}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    declared = {
        v.name: v for v in (*model.graph.value_info, *model.graph.output, *model.graph.input)
    }
    inputs = {}
    for name in (name for name in read if name not in made):
        data = values.get(name)
        if name in weights:
            cut.graph.initializer.append(weights[name])
        elif name in graph.constants and isinstance(data, np.ndarray):
            cut.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
        else:
            inputs[name] = data
            if name in graph.inputs:
                cut.graph.input.add(name=name, type=declared[name].type)
            elif isinstance(data, np.ndarray):
                kind = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
                cut.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, data.shape))
            else:
                kind_name = graph.values[name].dtype or "sequence<float32>"
                cut.graph.input.add(name=name, type=protos.make_type(kind_name, None))
    for name in (name for node in nodes for name in node.writes):
        is_end = (name not in read and name in graph.consumers) or name in graph.outputs
        value = graph.values[name]
        info = (cut.graph.output if is_end else cut.graph.value_info).add(name=name)
        if name in declared:
            info.type.CopyFrom(declared[name].type)
        elif not is_end:
            cut.graph.value_info.pop()
        elif value.dtype and "map" not in value.dtype:
            rank = None if value.shape is None else [None] * len(value.shape)
            info.type.CopyFrom(protos.make_type(value.dtype, rank))
    return cut, inputs
