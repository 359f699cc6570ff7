"""The passes of the training build: those of its gradient builder, and those of its sessions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from onnx import ModelProto, TensorProto, helper

from gdebug.backend.optimized import PassInfo
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import Building

STAGE = "training"
CASTS = "PropagateCastOps"
REPEATS = "MemoryOptimizer"
"""It runs whenever there is a plan, whichever passes are off."""
_FLAGS = {
    "enable_compute_optimizer": (
        "ComputeOptimizer",
        "Moves slices and reshapes upstream, so that rows which the loss ignores are not computed.",
    ),
    "enable_gelu_approximation": ("GeluApproximation", "Replaces Gelu by the faster FastGelu."),
    "gelu_recompute": ("GeluRecompute", "Recomputes each Gelu. It predates the memory optimizer."),
    "attn_dropout_recompute": (
        "AttentionDropoutRecompute",
        "Recomputes the dropout after a Softmax. It predates the memory optimizer.",
    ),
}
_FIXED = "The gradient builder runs it before it differentiates, and has no switch for it."


@dataclass(frozen=True)
class Passes:
    listed: tuple[PassInfo, ...]
    of_builder: Mapping[str, str]
    """a name in the builder's log → its pass"""
    flags: Mapping[str, str]
    """pass → the builder's flag for it"""

    def fired_in_builder(self, log: Iterable[tuple[str, bool]]) -> list[str]:
        return [self.of_builder[name] for name, fired in log if fired and name in self.of_builder]

    def flags_for(self, disabled: Collection[str]) -> tuple[str, ...]:
        return tuple(flag for name, flag in self.flags.items() if name not in disabled)


def find_passes(runtime: OnnxRuntime) -> Passes:
    """By the builder's log on a trivial model. A flag that adds nothing to it is not offered."""
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xwy")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "trivial", [x, w], [y])
    model = ModelProto(graph=graph, ir_version=8, opset_import=[helper.make_opsetid("", 14)])

    def logged(*flags: str) -> list[str]:
        building = Building(["w"], ["w"], None, flags=flags)
        call = runtime.worker("cpu").call
        log = call("listing passes", "differentiate", model.SerializeToString(), building)[1]
        return list(dict.fromkeys(name for name, _ in log))

    session = [
        replace(info, stage=STAGE, required=info.required or info.name == REPEATS)
        for info in runtime.passes
    ]
    taken = {info.name for info in session}
    names = {name: f"{name} (builder)" if name in taken else name for name in logged()}
    listed = [
        PassInfo(name, STAGE, _FIXED, required=True) for name in names.values() if name != CASTS
    ]
    listed.append(PassInfo(CASTS, STAGE, "Moves casts outwards and merges them, by cast_strategy."))
    flags = {}
    for flag, (name, description) in _FLAGS.items():
        if added := [new for new in logged(flag) if new not in names]:
            names |= dict.fromkeys(added, name)
            flags[name] = flag
            listed.append(PassInfo(name, STAGE, description, default=False))
    return Passes((*listed, *(info for info in session if info.name not in flags)), names, flags)
