"""How the files in this folder were written. It is to be run at commit ad29c52, and no later one.

From this folder, with that commit on PYTHONPATH and after `gdebug runtimes add training`:
`python write.py [NAME ...]`. Beside each file goes what that release said of it once loaded.
"""

import gzip
import json
import sys
import types
from pathlib import Path

import torch
from answers import SIDES, answers

import gdebug

# Compiled under a relative name, so that the source lines in the files name no folder.
models = sys.modules["models"] = types.ModuleType("models")
exec(compile(Path("models.py").read_text(), "models.py", "exec"), vars(models))


def opened(name, **options):
    model, more = models.arguments(name)
    x = models.numbers(9, 4, 8)
    return gdebug.debug(model, torch.from_numpy(x) if callable(model) else x, **more, **options)


def examined(session):
    session.selection = session.optimized.nodes[1]
    run = session.run().break_on(nonfinite=True).break_on(op=session.optimized.nodes[-1].op)
    run.break_on(node=session.optimized.nodes[1].name)
    session.compare()
    session.blame()
    for side in SIDES:
        session.profile(side, repeats=2)
        memory = session.memory(side)
        for reuse in (False, True):
            memory.measured(reuse)
    return session


def onnx():
    session = opened("onnx")
    session.configure(level="extended", order="priority", dims={"batch": 4})
    session.passes.enable("onnxscript")
    session.passes.disable("MatMulAddFusion")
    return examined(session)


def resaved():
    session = gdebug.load("onnx.gdebug")
    session.selection = session.exported.nodes[3]
    return session


def resized():
    session = opened("resized")
    session.configure(dims={"batch": 6})
    return examined(session)


def module():
    session = opened("module", dims={"batch": 4})
    session.passes.disable("GemmActivationFusion")
    return examined(session)


def pair():
    return examined(opened("pair"))


def aten():
    session = opened("aten", target="torch", precision="bf16")
    session.configure(allow=["tanh"], block=["gelu"])
    session.passes.disable("FuseLinearActivation")
    return examined(session)


def aten_training():
    session = opened("aten_training", train=True)
    session.recompute.enable("Gelu+", 1)
    return examined(session)


def aten_dropout():
    session = opened("aten_dropout", train=True)
    session.recompute.level = 1
    session.selection = session.exported.node("native_dropout")
    return session


def onnx_training():
    session = opened("onnx_training", train=True, target="onnx")
    trainable = [name for name, _ in models.Network().named_parameters()][2:]
    session.configure(cast_strategy="INSERT_AND_REDUCE", cast_level=0, allow=["Gelu"])
    session.configure(layer_norm_fp32=False, shapes="dynamic", trainable=trainable)
    session.recompute.enable(session.recompute[0].id)
    return examined(session)


WRITERS = (onnx, resaved, resized, module, pair, aten, aten_training, aten_dropout, onnx_training)

for writer in (w for w in WRITERS if w.__name__ in sys.argv or len(sys.argv) == 1):
    with writer() as written:
        written.save(f"{writer.__name__}.gdebug")
    with gdebug.load(f"{writer.__name__}.gdebug") as loaded:
        said = answers(loaded, [switch.name for switch in loaded.passes if switch.fired])
    packed = gzip.compress(json.dumps(said, separators=(",", ":")).encode(), mtime=0)
    Path(f"{writer.__name__}.json.gz").write_bytes(packed)
