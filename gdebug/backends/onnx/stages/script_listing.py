"""The passes of the onnxscript stage, as the user sees them."""

from gdebug.backend.optimized import PassInfo
from gdebug.backends.onnx.stages.script_passes import (
    FIRST,
    FOLD,
    LAST,
    REPEATED,
    RULES,
    named_rules,
)

STAGE = "onnxscript"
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
