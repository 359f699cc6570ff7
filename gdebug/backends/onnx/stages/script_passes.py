"""onnxscript's optimizer, taken apart. The one file that touches its private names."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common as common
from onnxscript import rewriter
from onnxscript.optimizer import _constant_folding

from gdebug.backend.optimized import PassInfo

STAGE = "onnxscript"
FOLD, RULES = "FoldConstantsPass", "RewritePass"
FIRST = ("InlinePass",)
REPEATED = (
    FOLD,
    RULES,
    "RemoveUnusedNodesPass",
    "RemoveUnusedFunctionsPass",
    "RemoveUnusedOpsetsPass",
)
REPEATS = 2
LAST = (
    "RemoveUnusedNodesPass",
    "LiftConstantsToInitializersPass",
    "LiftSubgraphInitializersToMainGraphPass",
    "DeduplicateInitializersPass",
    "CommonSubexpressionEliminationPass",
    "OutputFixPass",
    "NameFixPass",
)
_TIDY = ("RemoveUnused", "OutputFix", "NameFix")
_DESCRIPTIONS = {
    "InlinePass": "Replaces calls of local functions by their bodies.",
    FOLD: "Computes what depends only on small constants and known shapes, and drops no-ops.",
    "RemoveUnusedNodesPass": "Removes nodes and weights that no output depends on.",
    "RemoveUnusedFunctionsPass": "Removes local functions that nothing calls.",
    "RemoveUnusedOpsetsPass": "Removes opset imports that no node uses.",
    "LiftConstantsToInitializersPass": "Turns Constant nodes into initializers.",
    "LiftSubgraphInitializersToMainGraphPass": "Moves initializers out of If and Loop bodies.",
    "DeduplicateInitializersPass": "Merges small initializers that are equal.",
    "CommonSubexpressionEliminationPass": "Merges nodes that compute the same thing.",
    "OutputFixPass": "Adds an Identity where an output is an input or another output.",
    "NameFixPass": "Gives every node and value a name of its own.",
    "mul_by_1_rule": "Drops a multiplication by one.",
    "add_0_rule": "Drops an addition of zero.",
    "sub_0_rule": "Drops a subtraction of zero.",
    "div_by_1_rule": "Drops a division by one.",
    "dropout_zero_rule": "Drops a Dropout whose ratio is zero.",
    "dropout_inference_rule": "Drops a Dropout that is not in training mode.",
    "two_reshapes_matmul_reshape_rule": "Drops Reshapes around a MatMul that broadcasts anyway.",
    "one_reshape_matmul_reshape_rule": "Drops a Reshape before and after a broadcasting MatMul.",
    "cast_constant_of_shape_rule": "Folds a Cast into ConstantOfShape.",
    "cast_constant_of_shape_without_value_rule": "Folds a Cast into a ConstantOfShape of zeros.",
    "collapse_slice_rule": "Drops a Slice whose bounds cover its whole axis.",
    "collapse_slice2_rule": "Drops a Slice whose result has the shape of its input.",
    "MaterializeReshapeShape": "Gives a Reshape a constant shape where its result's is known.",
    "FuseSuccessiveMin": "Merges two Min nodes with constant bounds.",
    "FuseSuccessiveMax": "Merges two Max nodes with constant bounds.",
    "FuseMinMaxToClip": "Turns Min followed by Max into Clip.",
    "FuseMaxMinToClip": "Turns Max followed by Min into Clip.",
    "FuseSuccessiveClipRelu": "Merges a Clip of a Relu into one Clip.",
    "FuseSuccessiveReluClip": "Merges a Relu of a Clip into one Clip.",
    "FuseSuccessiveRelu": "Merges two Relu nodes.",
    "FuseSuccessiveClip": "Merges two Clip nodes.",
    "CastCast": "Merges two Casts where the first loses nothing that matters.",
    "CastIdentity": "Drops a Cast to the type that its input has.",
    "ExpandIdentity": "Drops an Expand to the shape that its input has.",
    "Flatten2Reshape": "Turns Flatten into Reshape.",
    "ReshapeReshape": "Merges two Reshapes.",
    "SlicesSplit": "Turns two Slices that halve a tensor into a Split.",
    "TransposeIdentity": "Drops a Transpose that moves no axis.",
    "TransposeTranspose": "Merges two Transposes.",
    "UnsqueezeUnsqueeze": "Merges two Unsqueezes.",
    "SqueezeReshape1d": "Drops a Squeeze and Reshape that give a vector back.",
    "ScatterAllDynamic": "Replaces a ScatterND over a computed range of all rows by its updates.",
    "ScatterAllStatic": "Replaces a ScatterND whose indices list all rows by its updates.",
    "NormalizePadFormatConv": "Turns a Conv's auto_pad into explicit pads.",
    "NormalizePadFormatConvInteger": "Turns a ConvInteger's auto_pad into explicit pads.",
    "FuseConvPad": "Folds zero padding into the Conv after it.",
    "FuseConvIntegerPad": "Folds zero padding into the ConvInteger after it.",
    **{
        f"FuseBatchNormInto{op}": f"Folds BatchNormalization into the weights of a {op}."
        for op in ("Conv", "ConvTranspose", "Gemm")
    },
    **{
        f"RemoveOptionalBiasFrom{op}": f"Drops a bias of zeros from a {op}."
        for op in ("Conv", "ConvTranspose", "QLinearConv", "Gemm")
    },
}


def _variable_of(rule: Any) -> tuple[str, str] | None:
    """The module and variable of a rule with no name. Commuted copies share one replacement."""
    for name, module in list(sys.modules.items()):
        if name.startswith("onnxscript.rewriter.rules.common._"):
            for variable, other in vars(module).items():
                if getattr(other, "_replacement_pattern", None) is rule._replacement_pattern:
                    return name, variable
    return None


def named_rules() -> list[tuple[str, Any]]:
    return [
        (rule.name or (_variable_of(rule) or ("", f"unnamed_rule_{at}"))[1], rule)
        for at, rule in enumerate(rewriter._DEFAULT_REWRITE_RULES)
    ]


def listed(on: bool) -> list[PassInfo]:
    names: list[str] = []
    for name in (*FIRST, *REPEATED, *LAST):
        names += [rule for rule, _ in named_rules()] if name == RULES else [name]
    return [
        PassInfo(
            name,
            STAGE,
            _DESCRIPTIONS.get(name, "A rewrite rule of onnxscript."),
            on,
            is_cleanup=name.startswith(_TIDY),
        )
        for name in dict.fromkeys(names)
    ]


def make_pass(name: str) -> ir.passes.PassBase:
    if name == "LiftConstantsToInitializersPass":
        return common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    return getattr(common, name)()  # type: ignore[no-any-return]


def make_folder(on_replace: Callable[[ir.Node, Sequence[ir.Node]], None]) -> ir.passes.PassBase:
    class Folder(_constant_folding.FoldConstantsPass):
        def replace_node(self, node: ir.Node, replacement: Any, root: Any) -> None:
            on_replace(node, replacement.new_nodes)
            super().replace_node(node, replacement, root)

    return Folder(
        shape_inference=True,
        input_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_INPUT_SIZE_LIMIT,
        output_size_limit=_constant_folding.DEFAULT_CONSTANT_FOLD_OUTPUT_SIZE_LIMIT,
    )


def code_to_skip(names: Sequence[str]) -> list[str]:
    """Statements after which `onnxscript.optimizer.optimize` leaves these passes out."""
    rules = dict(named_rules())
    imports, lines = [], []
    by_name = [name for name in names if name in rules and rules[name].name]
    tests = [f"rule.name not in {by_name}"] if by_name else []
    for name in names:
        if name not in rules:
            module = "onnxscript.optimizer" if name == FOLD else "onnx_ir.passes.common"
            imports += ["import onnx_ir", f"import {module}"]
            owner = f"{module}._constant_folding" if name == FOLD else module
            lines.append(f"{owner}.{name}.call = lambda _, m: onnx_ir.passes.PassResult(m, False)")
        elif found := not rules[name].name and _variable_of(rules[name]):
            imports.append(f"from {found[0]} import {name}")
            tests.append(f"rule._replacement_pattern is not {name}._replacement_pattern")
    if tests:
        imports.append("from onnxscript import rewriter")
        lines += [
            "rewriter._DEFAULT_REWRITE_RULES = tuple(",
            "    rule for rule in rewriter._DEFAULT_REWRITE_RULES",
            "    if " + "\n    and ".join(tests),
            ")",
        ]
    return [*dict.fromkeys(imports), *lines]
