from collections.abc import Callable

import torch
from torch import fx

from gdebug.backends.aten.options import TorchOptions
from gdebug.backends.aten.passes.context import Context, calls
from gdebug.backends.aten.shapes import (
    FORM,
    Form,
    attribute,
    form_of,
    mutated_groups,
    storage_groups,
)
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import has_autocast_rule, schema_of

O2 = "MixedPrecisionO2"
LOW = {"fp16": torch.float16, "bf16": torch.bfloat16}


def mix_by_lists(module: fx.GraphModule, context: Context) -> bool:
    """With precision=, casts the inputs of the ops on autocast's allow and block lists."""
    if O2 not in context.config.disabled:
        return False
    return _cast(module, context, lambda node, low: _autocast_choice(module, context, node, low))


def lower_all(module: fx.GraphModule, context: Context) -> bool:
    """With precision=, runs all but the block list in low precision. It takes O1's place."""

    def choose(node: fx.Node, low: torch.dtype) -> torch.dtype | None:
        numbers = (abs(item) for item in node.args if isinstance(item, float))
        overflows = any(torch.finfo(low).max < number < float("inf") for number in numbers)
        if ops.may_alias(node.target):
            return None
        has_no_kernel = ops.name_of(node.target).startswith(("fft_", "linalg_"))
        return (
            torch.float32
            if overflows or has_no_kernel
            else _autocast_choice(module, context, node, low) or low
        )

    return _cast(module, context, choose)


def _floats(node: fx.Node) -> list[tuple[fx.Node, Form]]:
    """Autocast leaves float64 alone."""
    forms = ((given, form_of(given)) for given in node.all_input_nodes)
    return [
        (n, f) for n, f in forms if f and f.dtype.is_floating_point and f.dtype != torch.float64
    ]


def _first_dtype(forms: object) -> torch.dtype | None:
    form = forms[0] if isinstance(forms, tuple) and forms else forms
    return form.dtype if isinstance(form, Form) and form.dtype.is_floating_point else None


def _autocast_choice(
    module: fx.GraphModule, context: Context, node: fx.Node, low: torch.dtype
) -> torch.dtype | None:
    """The lists are torch's own: the op is tried under autocast, on fake tensors."""
    chosen = _first_dtype(context.shapes.infer(module, node, autocast=low))
    has_rule = has_autocast_rule(node.target, _floats(node)[0][1].device.type)
    return chosen if has_rule or chosen != _first_dtype(node.meta.get(FORM)) else None


def _takes_any_type(module: fx.GraphModule, node: fx.Node) -> bool:
    """An autocast region does, unless a cast inside it asserts the type that it was traced with."""
    if (name := ops.name_of(node.target)) != "wrap_with_autocast":
        return name == "getitem"
    bodies = attribute(module, node.args[4]).modules()  # type: ignore[arg-type]
    inner = (ops.name_of(call.target) for body in bodies for call in calls(body))
    return "_assert_tensor_metadata" not in inner


def _cast(
    module: fx.GraphModule,
    context: Context,
    choose: Callable[[fx.Node, torch.dtype], torch.dtype | None],
) -> bool:
    options = context.config.options_as(TorchOptions)
    if options.precision is None:
        return False
    owners = storage_groups(module.graph)
    mutated, low = mutated_groups(owners), LOW[options.precision]
    before = {node: form_of(node) for node in owners}
    casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    for node in calls(module):
        context.shapes.update(module, node)
        name = ops.name_of(node.target)
        if name == "_assert_tensor_metadata":  # it states the dtypes of the float32 graph
            module.graph.erase_node(node)
            continue
        if not _floats(node) or ops.written(node.target, node.args, node.kwargs):
            continue
        listed = torch.float32 if name in options.block else low if name in options.allow else None
        is_op = schema_of(node.target) is not None
        wanted = listed or (choose(node, low) if is_op else None)
        # A region or a branch was traced with the old types, and gets them back.
        keeps_types = not (is_op or _takes_any_type(module, node))
        for given, form in _floats(node):
            was = before.get(given) if keeps_types else None
            dtype = wanted or (was.dtype if was else None)
            if dtype is None or form.dtype == dtype:
                continue
            if (given, dtype) not in casts or owners.get(given) in mutated:
                casts[given, dtype] = context.insert(
                    module, node, torch.ops.aten.to.dtype, given, dtype
                )
            node.replace_input_with(given, casts[given, dtype])
        context.shapes.update(module, node)
    return bool(casts)
