"""Code and files that show or avoid a fault without gdebug."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from gdebug.backend.optimized import PROVIDER
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.ort.installs import Runtime
from gdebug.backends.onnx.ort.session_code import plugin_code, provider_options
from gdebug.backends.onnx.ort.worker.settings import LEVELS, SessionSettings
from gdebug.graph.model import Graph, Node

_SCRIPT = Template('''\
"""Runs model.onnx $how.

Exits with 1 if the results differ.
"""

import importlib.metadata
import sys
from pathlib import Path

${build}import numpy as np
import onnx
import onnxruntime as ort

${provider}here = Path(__file__).parent
model = onnx.load(here / "model.onnx")
stored = np.load(here / "inputs.npz")
inputs = $inputs
# For each output, an element may be off by atol + rtol * |expected|.
tolerances = $tolerances


def run(model, level, disabled=(), on_cpu=False):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    providers = ["CPUExecutionProvider"]
    if not on_cpu:
        $choice$libraries
    session = ort.InferenceSession(
        model.SerializeToString(), options, providers=providers, disabled_optimizers=set(disabled)
    )
    session.disable_fallback()
    if not on_cpu and provider not in session.get_providers():
        print(provider, "did not start, so nothing was tested.")
        sys.exit(2)
    taken = {end.name for end in model.graph.input}  # a stage may drop an unused input
    return session.run(None, {name: data for name, data in inputs.items() if name in taken})


expected = run(model, "ORT_DISABLE_ALL", on_cpu=$on_cpu)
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
        name = repr(output.name)[1:-1]
        print(f"{name} differs.\\nexpected {want.dtype}{list(want.shape)}\\n{want}")
        print(f"got {got.dtype}{list(got.shape)}\\n{got}")
print("The $candidate is wrong." if failed else "The $candidate agrees.")
sys.exit(int(failed))
''')
_BUILD = Template("""\
# It needs `pip install $package==$version`, or else the folder that showed the fault.
try:
    importlib.metadata.version("$package")
except importlib.metadata.PackageNotFoundError:
    sys.path.insert(0, str(Path($folder).expanduser()))
""")


@dataclass(frozen=True)
class ProviderBuild:
    """Where a device comes from."""

    runtime: Runtime
    provider: str | None
    """Its full name. None for a plugin."""


def _provider_code(settings: SessionSettings, build: ProviderBuild) -> dict[str, str]:
    """The parts of the script that find the provider and choose it."""
    kind, runtime = settings.device.partition(":")[0], build.runtime
    own = provider_options(settings)
    found = {"build": "", "provider": f"provider = {build.provider!r}\n"}
    found["choice"] = f'providers = [(provider, {own!r}), "CPUExecutionProvider"]'
    if kind == "cpu":
        return found | {"choice": "providers = [provider]"}
    if runtime.folder and runtime.version != "unknown" and not runtime.is_plain:
        folder = runtime.folder
        if folder.is_relative_to(Path.home()):
            folder = "~" / folder.relative_to(Path.home())
        found["build"] = _BUILD.substitute(vars(runtime), folder=repr(str(folder))) + "\n"
    if build.provider is None:
        found["provider"] = "\n".join([*plugin_code(kind), ""])
        found["choice"] = f"providers = options.add_provider_for_devices(hardware, {own!r})"
    elif runtime.package == "onnxruntime-gpu":
        found["provider"] += 'if hasattr(ort, "preload_dlls"):\n    ort.preload_dlls()\n'
    return found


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
    *,
    build: ProviderBuild,
) -> None:
    """`script_off` are onnxscript's passes to leave out; None leaves the whole stage out. `later`
    are statements that take `model` through the stages after it."""
    arrays: dict[str, Any] = {}

    def stored(name: str, data: Any) -> str:
        if isinstance(data, list):
            return f"[{', '.join(stored(f'{name}.{at}', item) for at, item in enumerate(data))}]"
        if data is None:
            return "None"
        is_fit = name.isprintable() and name not in ("file", "allow_pickle")
        key = name if is_fit else f"_{len(arrays)}"
        arrays[key] = data.astype(str) if data.dtype == object else data
        return f"stored[{key!r}]" + (".astype(object)" if data.dtype == object else "")

    feeds = ", ".join(f"{name!r}: {stored(name, data)}" for name, data in inputs.items())
    stage = script_code(script_off)
    on_cpu = PROVIDER in guilty
    text = _SCRIPT.substitute(
        _provider_code(settings, build),
        how=f"on the CPU and on {settings.device}" if on_cpu else "without and with optimization",
        on_cpu=on_cpu,
        candidate=f"model on {settings.device}" if on_cpu else "optimized model",
        inputs=f"{{{feeds}}}",
        tolerances=dict(tolerances),
        libraries="".join(f"\n    options.register_custom_ops_library({p!r})" for p in libraries),
        onnxscript="\n".join([*stage, *(["", *later] if later else [])]),
        guilty=", ".join(name for name in guilty if name != PROVIDER) or "none",
        level=LEVELS[settings.level],
        disabled=list(settings.disabled),
    )
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **arrays)
    (folder / "repro.py").write_text(text, encoding="utf-8")


def script_code(off: Sequence[str] | None) -> list[str]:
    """Statements that take `model` through onnxscript without those passes. None leaves it out."""
    if off is None:
        return []
    from gdebug.backends.onnx.stages.script_passes import code_to_optimize

    return ["", *code_to_optimize(off)]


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
            if name not in graph.inputs:  # or that was only its default
                continue
        if name in graph.constants and isinstance(data, np.ndarray):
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
