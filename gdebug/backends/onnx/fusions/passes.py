"""The fusions of both stages, by their tools' own names.

The lists are written out, so that a stage that is off imports nothing. Tests keep them true.
"""

from collections.abc import Collection

from gdebug.backend.optimized import TRANSFORMERS, PassInfo

ORT_FUSIONS = "ort_fusions"
OPTIMIZE = "onnxscript_optimize"
CONTRIB = "com.microsoft"
_ORT_FUSIONS = {
    "gemm_to_matmul_add": "Turns a Gemm between Reshapes back into MatMul and Add.",
    OPTIMIZE: "Runs onnxscript's ordinary optimizer before and after the fusions.",
    "shape_optimization": "Reads a size off the Concat that it was built into.",
    "fuse_erfgelu": "Turns the Erf form of GELU into one node.",
    "fuse_rms_normalization": "Turns a spelled-out RMS norm into one node.",
    "fuse_skip_layer_normalization": "Fuses a residual Add and a bias into the layer norm.",
    "fuse_skip_rms_normalization": "Fuses a residual Add and a bias into the RMS norm.",
    "fuse_rotary_embedding": "Finds rotary position embedding, for fuse_cos_sin_cache.",
    "fuse_cos_sin_cache": "Gives rotary embedding a table of cosines and sines, as one node.",
    "fuse_partial_rotary_embedding": "Fuses rotary embedding of a part of each head.",
    "fuse_sdpa": "Finds scaled dot-product attention. What no later fusion takes becomes "
    "MultiHeadAttention.",
    "fuse_gqa": "Turns attention with shared key and value heads into GroupQueryAttention.",
    "fuse_qkv_gqa": "Gives GroupQueryAttention its query, key and value in one tensor.",
    "fuse_mha1": "Turns attention with a key-value cache into MultiHeadAttention.",
    "fuse_mha2": "Turns attention without a cache into MultiHeadAttention.",
    "fuse_mha_scale": "Folds a factor on the query into MultiHeadAttention.",
    "fuse_mha_bias": "Folds the projections' biases into MultiHeadAttention.",
    "fuse_attention": "Fuses the three projections and MultiHeadAttention into Attention.",
    "fuse_gelu": "Turns the Tanh and Erf forms of GELU into one node.",
    "fuse_bias_gelu": "Fuses a bias Add into GELU.",
    "softmax_without_upcast": "Drops the Casts to float32 and back around a float16 Softmax.",
    "instance_to_group_normalization": "Turns a reshaped InstanceNormalization into GroupNorm.",
    "fused_matmul": "Folds Transposes and constant divisors into MatMul.",
}
BUILDS_ON = {
    "fuse_cos_sin_cache": ("fuse_rotary_embedding",),
    "fuse_partial_rotary_embedding": ("fuse_cos_sin_cache",),
    "fuse_skip_rms_normalization": ("fuse_rms_normalization",),
    **dict.fromkeys(("fuse_gqa", "fuse_mha1", "fuse_mha2"), ("fuse_sdpa",)),
    "fuse_qkv_gqa": ("fuse_gqa",),
    **dict.fromkeys(
        ("fuse_mha_scale", "fuse_mha_bias", "fuse_attention"), ("fuse_mha2", "fuse_mha1")
    ),
}
"""A fusion that matches what another one makes. Any one of those will do."""

_TRANSFORMERS = {
    "FusionConstantFold": "Folds a Transpose into the weight that it transposes.",
    "FusionLayerNormalization": "Turns a spelled-out layer norm into LayerNormalization.",
    "FusionSimplifiedLayerNormalization": "Turns a spelled-out RMS norm into one node.",
    "FusionGelu": "Turns the Erf form of GELU into one node.",
    "FusionFastGelu": "Turns the Tanh form of GELU into one node.",
    "FusionQuickGelu": "Turns x · sigmoid(1.702·x) into one node.",
    "FusionReshape": "Gives a Reshape a constant shape.",
    "FusionGroupNorm": "Turns a reshaped InstanceNormalization into GroupNorm.",
    "FusionBiasSplitGelu": "Fuses a bias, a split and a gated GELU.",
    "FusionSkipLayerNormalization": "Fuses a residual Add into the layer norm after it.",
    "FusionSkipSimplifiedLayerNormalization": "Fuses a residual Add into the RMS norm after it.",
    "FusionRotaryEmbeddings": "Turns rotary position embedding into one node.",
    "FusionAttention": "Turns an attention block of the model type into one node.",
    "FusionRelativePositionBiasBlock": "Turns T5's position bias into one node.",
    "FusionQOrdered": "Fuses quantized blocks into the QOrdered ops, which run on CUDA.",
    "FusionShape": "Replaces a shape that is put together from its own sizes.",
    "FusionEmbedLayerNormalization": "Fuses embedding look-ups, their sum and the layer norm.",
    "FusionBiasGelu": "Fuses a bias Add into GELU.",
    "FusionBiasSkipLayerNormalization": "Fuses a bias Add into SkipLayerNormalization.",
    "FusionSkipGroupNorm": "Fuses a residual Add into GroupNorm.",
    "FusionNhwcConv": "Runs convolutions channels-last, on CUDA.",
    "FusionTranspose": "Merges Transposes, and adds those that GroupNorm needs.",
    "FusionBiasAdd": "Fuses a bias and a residual Add, on CUDA.",
}
_VARIANTS = {
    "FusionLayerNormalization": "FusionLayerNormalizationTF FusionLayerNormalizationNCHW",
    "FusionReshape": "FusionBartReshape",
    "FusionAttention": "FusionAttentionClip FusionAttentionUnet FusionAttentionVae "
    "FusionBartAttention FusionConformerAttention FusionGptAttention FusionGptAttentionMegatron "
    "FusionGptAttentionNoPast FusionMultiHeadAttentionDiT FusionMultiHeadAttentionMMDit "
    "FusionMultiHeadAttentionSam2 FusionRotaryAttention FusionT5Attention FusionTnlrAttention",
    "FusionQOrdered": "FusionQOrderedAttention FusionQOrderedGelu FusionQOrderedLayerNormalization "
    "FusionQOrderedMatMul",
    "FusionTranspose": "FusionInsertTranspose",
}
SWITCH_OF = {
    kind: name for name in _TRANSFORMERS for kind in (name, *_VARIANTS.get(name, "").split())
}
"""A class of the transformer optimizer → its pass. One pass has all model types' variants."""


def _listed(stage: str, descriptions: dict[str, str]) -> tuple[PassInfo, ...]:
    return tuple(PassInfo(name, stage, text, default=False) for name, text in descriptions.items())


ORT_FUSIONS_PASSES = _listed(ORT_FUSIONS, _ORT_FUSIONS)
TRANSFORMERS_PASSES = _listed(TRANSFORMERS, _TRANSFORMERS)


def classes_of(names: Collection[str]) -> list[str]:
    return [kind for kind, name in SWITCH_OF.items() if name in names]
