"""What an operator's schema and tags tell about it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from gdebug.backends.pytorch.private import schema_of
from gdebug.graph.model import Trait

_MOVES = (
    "view _unsafe_view reshape transpose t permute expand slice select squeeze unsqueeze flatten "
    "unflatten contiguous clone alias detach cat split split_with_sizes index repeat"
)
_TRAITS = {
    Trait.MOVES: _MOVES,
    Trait.CASTS: "to _to_copy type_as",
    Trait.SUMS: "add sub rsub sum mean batch_norm",
    Trait.MASKS: f"add mul div where masked_fill to _to_copy triu tril {_MOVES}",
    Trait.SOFTMAX: "softmax _softmax log_softmax _log_softmax scaled_dot_product_attention",
    Trait.TESTS_NAN: "isnan isinf isfinite isposinf isneginf eq ne gt ge lt le sym_size zeros_like "
    "ones_like full_like new_zeros new_ones new_full _assert_tensor_metadata",
    Trait.SELECTS: "where masked_fill nan_to_num triu tril index_put",
    Trait.FILLS: "full full_like new_full scalar_tensor empty empty_like new_empty",
    Trait.MULTIPLIES: "linear bilinear matmul mm addmm bmm baddbmm addbmm einsum tensordot "
    "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd",
    Trait.CONVOLVES: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "convolution _convolution cudnn_convolution lstm gru rnn_tanh rnn_relu _cudnn_rnn",
}
_OF_MODES = "torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad", "torch.amp"
NORMS = ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm")
"""In training they update their statistics, and their schemas do not say so."""


def name_of(target: Any) -> str:
    """`linear` for `aten.linear.default`."""
    schema = schema_of(target)
    return str(schema.name.partition("::")[2] if schema else getattr(target, "__name__", target))


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments under their names in the schema."""
    schema = schema_of(target)
    names = [a.name for a in schema.arguments] if schema else map(str, range(len(args)))
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@cache
def _written_names(target: Any) -> tuple[str, ...]:
    if name_of(target) in NORMS:
        return "running_mean", "running_var"
    schema = schema_of(target)
    arguments = schema.arguments if schema else ()
    return tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)


def written(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call writes to."""
    if not _written_names(target):
        return []
    given = by_name(target, args, kwargs)
    if name_of(target) in NORMS and not given.get("training", given.get("use_input_stats")):
        return []
    found = (given.get(name) for name in _written_names(target))
    return [
        x
        for item in found
        for x in (item if isinstance(item, list | tuple) else [item])
        if x is not None
    ]


def is_random(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    given = by_name(target, args, kwargs)
    if "attention" in name_of(target):
        return bool(given.get("dropout_p"))
    rate = given.get("p" if "dropout" in name_of(target) else "dropout", 1)
    return given.get("train", given.get("training", True)) is not False and rate != 0


def sets_mode(target: Any) -> bool:
    """Whether it enters or leaves `vmap`, `jvp` or autocast, which lasts beyond the call."""
    return str(getattr(target, "__module__", "")).startswith(_OF_MODES)


def is_pointwise(target: Any) -> bool:
    activations = ("gelu", "silu", "relu", "relu6", "hardswish", "hardtanh", "leaky_relu", "mish")
    is_tagged = torch.Tag.pointwise in getattr(target, "tags", ())
    return schema_of(target) is not None and (is_tagged or name_of(target) in activations)


@cache
def traits_of(name: str) -> Trait:
    traits = Trait.NONE
    for trait, names in _TRAITS.items():
        if name.removesuffix("_") in names.split():
            traits |= trait
    if any(f"_{op}_" in f"_{name}_" for op in _TRAITS[Trait.SELECTS].split()):  # in a fused chain
        traits |= Trait.SELECTS
    return traits


def _sibling(target: Any, name: str, extra: int) -> Any:
    """The overload of `name` with the same arguments, and `extra` more for its results."""
    schema = schema_of(target)
    packet = schema and getattr(getattr(torch.ops, target.namespace), name, None)
    wanted = [(a.name, str(a.type)) for a in schema.arguments] if schema else []
    for overload in (getattr(packet, key) for key in packet.overloads()) if packet else ():
        arguments = schema_of(overload).arguments
        outs = [a.name for a in arguments if a.is_out]
        if (
            outs == ["out"] * extra
            and [(a.name, str(a.type)) for a in arguments if not a.is_out] == wanted
        ):
            return overload
    return None


@cache
def in_place_variant(target: Any) -> Any:
    return _sibling(target, f"{name_of(target)}_", 0)


@cache
def functional_variant(target: Any) -> Any:
    name = name_of(target)
    if name.startswith("__i") and name.endswith("__"):
        return _sibling(target, f"__{name[3:]}", 0)
    return (
        _sibling(target, name[:-1], 0) if name.endswith("_") and not _is_on_view(target) else None
    )


def _is_on_view(target: Any) -> bool:
    return torch.Tag.inplace_view in getattr(target, "tags", ())


def changes_view(target: Any) -> bool:
    """Whether it gives the tensor itself another shape or other strides."""
    return _is_on_view(target) and name_of(target) != "detach_"


@cache
def out_variant(target: Any) -> Any:
    return _sibling(target, name_of(target), 1)


def may_alias(target: Any) -> bool:
    schema = schema_of(target)
    return schema is None or any(result.alias_info for result in schema.returns)
