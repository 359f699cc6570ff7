"""ONNX Runtime's passes. The build names its transformers; nothing names the rules inside them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gdebug.backend.optimized import PassInfo
from gdebug.backends.onnx.ort.worker.settings import WIDENED

STAGE = "onnxruntime"
_RULES = {
    "Level1_RuleBasedTransformer": {
        "EliminateIdentity": "Removes Identity nodes.",
        "EliminateSlice": "Removes a Slice that takes everything.",
        "UnsqueezeElimination": "Folds an Unsqueeze into the constant that it reshapes.",
        "EliminateDropout": "Removes a Dropout whose mask is unused.",
        "ExpandElimination": "Removes an Expand that changes no dimension.",
        "CastElimination": "Removes a Cast to the type that its input has.",
        "PreShapeNodeElimination": "Removes a Cast whose result is only asked for its shape.",
        "NoopElimination": "Removes adding or subtracting 0 and multiplying or dividing by 1.",
        "DivMulFusion": "Rewrites (1 / a) · b as b / a.",
        "FuseReluClip": "Folds a Relu into the Clip after it.",
        "GemmSumFusion": "Folds a Sum into the bias of a Gemm.",
        "GemmTransposeFusion": "Folds Transposes into a Gemm's transA and transB.",
        "NotWhereFusion": "Removes a Not before Where by swapping the branches.",
        "ConvAddFusion": "Folds a constant Add into a Conv's bias.",
        "ConvMulFusion": "Folds a constant Mul into a Conv's weights.",
        "ConvBNFusion": "Folds BatchNormalization into a Conv's weights.",
        "Pad_Fusion": "Folds zero padding into the Conv or pool after it.",
        "MatMul_BatchNormalization_Fusion": "Turns MatMul and BatchNormalization into one Gemm.",
        "LabelEncoderFusion": "Merges two LabelEncoders.",
    },
    "Level2_RuleBasedTransformer": {
        "ClipQuantRewrite": "Removes a Clip that the QuantizeLinear after it makes needless.",
        "ReluQuantRewrite": "Removes a Relu that the QuantizeLinear after it makes needless.",
    },
}
_AGAIN = {"GemmTransposeFusion": ("Level2_RuleBasedTransformer",)}
_SIMILAR = {
    "AttentionFusion": "FusionAttention",
    "EmbedLayerNormFusion": "FusionEmbedLayerNormalization",
    "GeluFusion": "FusionGelu",
    "FastGeluFusion": "FusionFastGelu",
    "QuickGeluFusion": "FusionQuickGelu",
    "BiasGeluFusion": "FusionBiasGelu",
    "LayerNormFusion": "FusionLayerNormalization",
    "SimplifiedLayerNormFusion": "FusionSimplifiedLayerNormalization",
    "SkipLayerNormFusion": "FusionSkipLayerNormalization",
    "BiasSkipLayerNormFusion": "FusionBiasSkipLayerNormalization",
    "GroupQueryAttentionFusion": "fuse_gqa",
}
_TRANSFORMERS = {
    "MemoryOptimizer": "Adds the repeats of the recompute plan.",
    "EnsureUniqueDQForNodeUnit": "Gives each consumer a DequantizeLinear of its own.",
    "Level1_RuleBasedTransformer": "Applies the basic rewrite rules.",
    "Level2_RuleBasedTransformer": "Applies the extended rewrite rules.",
    "DoubleQDQPairsRemover": "Merges two quantize and dequantize pairs in a row.",
    "ConstantSharing": "Merges small constants that are equal.",
    "CommonSubexpressionElimination": "Merges nodes that compute the same thing.",
    "ConstantFolding": "Computes ahead of time what depends only on constants.",
    "MatMulAddFusion": "Turns MatMul and Add into Gemm, between Reshapes if the input has a batch.",
    "ReshapeFusion": "Gives a Reshape a constant shape, and merges Reshapes in a row.",
    "FreeDimensionOverrideTransformer": "Fixes the symbolic sizes that the session overrides.",
    "SliceConcatToSpaceToDepthFusion": "Turns strided Slices and a Concat into SpaceToDepth.",
    "GeluFusion": "Turns the Erf form of GELU into one node.",
    "LayerNormFusion": "Turns a spelled-out layer norm into LayerNormalization.",
    "QDQPropagationTransformer": "Carries quantization across ops that only move data.",
    "WeightBiasQuantization": "Quantizes the float weights and biases of quantized ops.",
    "WhereDummyDq": "Adds a DequantizeLinear to a Where's constant so that it can be quantized.",
    "TransposeOptimizer": "Pushes Transposes through the graph until they merge or cancel.",
    "QDQS8ToU8Transformer": "Turns int8 quantization into uint8, which is faster on x86.",
    "QDQSelectorActionTransformer": "Turns dequantize, op, quantize into one integer op.",
    "GemmActivationFusion": "Fuses an activation into Gemm.",
    "MatMulIntegerToFloatFusion": "Fuses MatMulInteger with the Cast and scaling after it.",
    "DynamicQuantizeMatMulFusion": "Fuses DynamicQuantizeLinear into the MatMul after it.",
    "ConvActivationFusion": "Fuses an activation into Conv.",
    "SimplifiedLayerNormFusion": "Turns a spelled-out RMS norm into one node.",
    "AttentionFusion": "Turns a BERT- or GPT-style attention block into one node.",
    "EmbedLayerNormFusion": "Fuses embedding look-ups, their sum and the layer norm.",
    "GatherSliceToSplitFusion": "Turns Gathers or Slices that cover an axis into one Split.",
    "GatherToSliceFusion": "Turns a Gather over a Range into a Slice.",
    "MatmulTransposeFusion": "Folds Transposes into the MatMul after them.",
    "BiasGeluFusion": "Fuses a bias Add into GELU.",
    "GroupQueryAttentionFusion": "Packs projections and rotary embedding into grouped attention.",
    "GroupQueryAttentionPreNormFusion": "Fuses query and key norms into grouped attention.",
    "SkipLayerNormFusion": "Fuses a residual Add into the layer norm after it.",
    "BiasSkipLayerNormFusion": "Fuses a bias Add into SkipLayerNormalization.",
    "FastGeluFusion": "Turns the Tanh form of GELU into one node.",
    "QuickGeluFusion": "Turns x · sigmoid(a·x) into one node.",
    "SwiGluFusion": "Turns a gated SiLU into one node.",
    "BiasSoftmaxFusion": "Fuses an Add into the Softmax after it, on a GPU.",
    "BiasDropoutFusion": "Fuses a bias and a residual into Dropout, on a GPU.",
    "MatMulScaleFusion": "Folds a constant factor into MatMul.",
    "MatMulActivationFusion": "Fuses an activation into MatMul, on DirectML.",
    "MatMulNBitsFusion": "Fuses a bias Add into a low-bit MatMul.",
    "QDQFinalCleanupTransformer": "Removes quantize and dequantize pairs that undo each other.",
    "NchwcTransformer": "Runs convolutions and pools in the CPU's blocked channel layout.",
    "NhwcTransformer": "Runs quantized and half-precision convolutions channels-last.",
    "ConvAddActivationFusion": "Fuses a residual Add and an activation into Conv.",
    "RemoveDuplicateCastTransformer": "Removes Casts that undo each other.",
    "CastFloat16Transformer": "Casts around float16 ops that the CPU only has in float32.",
    "FuseFp16InitializerToFp32NodeTransformer": "Widens float16 weights ahead of time.",
    "MemcpyTransformer": "Adds the copies between host and device.",
}


def _describe(name: str) -> str:
    stem = name.partition("_")[0].removesuffix("L1").removesuffix("L2")
    if name in _TRANSFORMERS or stem not in _TRANSFORMERS:
        return _TRANSFORMERS.get(name, "A graph transformer of this ONNX Runtime build.")
    when = "before" if name.endswith("L1") else "after"
    return f"{_TRANSFORMERS[stem][:-1]}, {when} nodes are placed on devices."


def listed(transformers: Sequence[str], required: Collection[str]) -> list[PassInfo]:
    found = []
    for name in transformers:
        similar = _SIMILAR.get(name.removesuffix("L1").removesuffix("L2"))
        found.append(
            PassInfo(name, STAGE, _describe(name), required=name in required, similar=similar)
        )
        found += [
            PassInfo(rule, STAGE, text, inside=name, also_inside=_AGAIN.get(rule, ()))
            for rule, text in _RULES.get(name, {}).items()
        ]
    return [replace(info, is_native=True) for info in found]


def required_maker(op: str, values: Sequence[str]) -> str | None:
    """A pass that cannot be switched off shows only by the names that it gives."""
    if op.startswith("Memcpy"):
        return "MemcpyTransformer"
    inserted = any(name.startswith(WIDENED) for name in values)
    return "CastFloat16Transformer" if inserted and op == "Cast" else None
