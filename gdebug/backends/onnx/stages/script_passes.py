"""onnxscript's optimizer and fusions, taken apart. The one file that touches its private names."""

import copy
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as common
from onnxscript import rewriter
from onnxscript.optimizer import _constant_folding
from onnxscript.rewriter import _fusion_utils, _pattern_ir

from gdebug.backends.onnx.stages.patching import Patch, patched
from gdebug.backends.onnx.stages.script_patterns import (
    Alternatives,
    Fault,
    Wanted,
    WantedConstant,
    WantedOp,
)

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
_FUSION_STEPS = ("_pre_optimize", "fuse_xformers", "optimize_for_ort")
_TIDIED = (
    (r"OpType mismatch: expected (.*), got (.*)\.", r"wanted \1, found \2"),
    (r"Binding failure: (\S+) bound to two.*", r"wanted one value as its `\1`, found two"),
    (r"Number of inputs \((\d+)\) is greater .* \((\d+)\)", r"wanted \2 inputs, found \1"),
    (r'%"([^"]*)"<[^>]*>(\{.*?\})?', r'"\1"'),
)
_NO_REASON = ("", "Condition function check failed")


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


def code_to_optimize(off: Sequence[str], given: str = "model") -> list[str]:
    """Statements that set `model` to the ModelProto `given`, optimized without these passes."""
    rules, imports = dict(named_rules()), ["import onnxscript.optimizer"]
    lines, patches = [], list[Patch]()
    by_name = [name for name in off if name in rules and rules[name].name]
    tests = [f"rule.name not in {by_name}"] if by_name else []
    for name in off:
        if name not in rules:
            module = "onnxscript.optimizer" if name == FOLD else "onnx_ir.passes.common"
            imports += ["import onnx_ir", f"import {module}"]
            owner = f"{module}._constant_folding" if name == FOLD else module
            lines = ["skip = lambda _, graph: onnx_ir.passes.PassResult(graph, False)"]
            patches.append((f"{owner}.{name}", "call", "skip"))
        elif found := not rules[name].name and _variable_of(rules[name]):
            imports.append(f"from {found[0]} import {name}")
            tests.append(f"rule._replacement_pattern is not {name}._replacement_pattern")
    if tests:
        imports.append("from onnxscript import rewriter")
        lines += [
            "rules = tuple(",
            "    rule for rule in rewriter._DEFAULT_REWRITE_RULES",
            "    if " + "\n    and ".join(tests),
            ")",
        ]
        patches.append(("rewriter", "_DEFAULT_REWRITE_RULES", "rules"))
    optimizing = patched(f"model = onnxscript.optimizer.optimize({given})", patches)
    return [*dict.fromkeys(imports), *lines, *optimizing]


def pattern_of(rule: Any) -> WantedOp:
    """Of a pattern with several results, the part that ends in the first."""
    return _wanted_op(rule._target_pattern.output_nodes[0])


@cache
def _wanted_op(pattern: Any) -> WantedOp:
    def attribute_fault(node: ir.Node) -> str | None:
        for name, wanted in pattern.attributes.items():
            given = node.attributes.get(name)
            if not (wanted.can_match_none if given is None else wanted.matches(given)):
                is_fixed = isinstance(wanted, _pattern_ir.AttrConstantPattern)
                value = f"={_shown(name, wanted._value)}" if is_fixed else ""
                found = "none" if given is None else _shown(name, given.value)
                return f"wanted {node.op_type} with {name}{value}, found {found}"
        return None

    return WantedOp(
        pattern.op_type,
        lambda node: pattern.op.matches(node.op_type) and pattern.domain.matches(node.domain),
        attribute_fault,
        tuple(map(_wanted, pattern.inputs)),
    )


def _shown(attribute: str, value: Any) -> str:
    if attribute == "to":
        return ir.DataType(value).name.lower()
    return str(list(value) if isinstance(value, tuple) else value)


def _wanted(pattern: Any) -> Wanted:
    def fits(tensor: ir.TensorProtocol) -> bool:
        if tensor.shape.numpy() != np.shape(pattern.value) or tensor.dtype == ir.DataType.STRING:
            return False
        given = tensor.numpy().astype(float)
        return np.allclose(given, pattern.value, pattern._rel_tol, pattern._abs_tol)

    if isinstance(pattern, _pattern_ir.NodeOutputPattern):
        return _wanted_op(pattern.producer())
    if isinstance(pattern, _pattern_ir.Constant):
        return WantedConstant(f"the constant {pattern.value}", fits)
    if isinstance(pattern, _pattern_ir.BacktrackingOr):
        return Alternatives(tuple(map(_wanted, pattern._values)))
    if isinstance(pattern, _pattern_ir.OpIdDispatchOr):
        return Alternatives(tuple(_wanted(each) for _, each in pattern._op_to_pattern.values()))
    return None


class Refusals:
    """As a rule's `tracer`, it keeps why onnxscript last turned a match down."""

    def log(self, _rule: Any, _graph: Any, root: ir.Node, match: Any, _status: Any) -> None:
        self._root, self._match = root, match

    def last(self) -> Fault:
        root, nodes, reason = self._root, self._match.nodes, self._match.reason
        if reason.startswith("Matched nodes have other uses"):
            for node, value in ((n, v) for n in nodes if n is not root for v in n.outputs):
                users = [user.op_type for user in value.consumers() if user not in nodes]
                if users or value.is_graph_output():
                    found = users[0] if users else "an output of the graph"
                    return Fault(node, f"wanted no other use of this {node.op_type}, found {found}")
        if reason in _NO_REASON:
            return Fault(root, "the ops fit, but the rule's own check refuses, with no reason")
        for theirs, ours in _TIDIED:
            reason = re.sub(theirs, ours, reason, flags=re.DOTALL)
        named = (
            each.producer() if isinstance(each, ir.Value) else each
            for each in self._match.failure_nodes_and_values
        )
        node = next((n for n in named if isinstance(n, ir.Node) and n.op_type != "Constant"), root)
        reason = reason.partition("\n")[0][:200]
        return Fault(node, reason if reason.startswith("wanted") else f"the rule says: {reason}")


def _fusions() -> Any:
    return importlib.import_module("onnxscript.rewriter.ort_fusions._core")


def fuse_for_ort(
    model: ir.Model,
    watched: Callable[[str, Any], Any],
    step: Callable[[str, Callable[[], Any]], Any],
    optimize: Callable[[ir.Model], Any],
) -> None:
    """The real `optimize_for_ort`, with its parts replaced in a copy of its module's names.

    `watched` gives a rule to use in place of a fusion's own. `step` runs one part, or skips it.
    """
    _core = _fusions()

    def watched_set(name: str, rules: Any) -> Any:
        same = copy.copy(rules)
        same.rules = [watched(name, rule) for rule in rules.rules]
        return same

    def fuse(name: str, rules: Any, model: ir.Model, **options: Any) -> int:
        apply = _fusion_utils.apply_fusion_rules(watched_set(name, rules))
        return step(name, lambda: apply(model, **options)) or 0

    def rewrite(model: ir.Model, rules: Iterable[Any]) -> None:
        owners = {rule: name for name, own in _loose_rules().items() for rule in own}
        rules = [watched(owners.get(rule, ""), rule) for rule in rules]
        step("", lambda: rewriter.rewrite(model, rules))

    shapes = partial(fuse, "shape_optimization", _core.shape_optimization.rules)
    names: dict[str, Any] = vars(_core) | {
        name: partial(fuse, name, rules) for name, rules in fusion_rules().items()
    }
    names |= {"optimize": optimize, "rewrite": rewrite}
    names["shape_optimization"] = SimpleNamespace(rules=SimpleNamespace(apply_to_model=shapes))
    for name in _FUSION_STEPS:
        own = names[name]
        names[name] = FunctionType(own.__code__, names, name, own.__defaults__)
        names[name].__kwdefaults__ = own.__kwdefaults__
    names["optimize_for_ort"](model)


def fusion_rules() -> dict[str, Any]:
    """The rule set behind each of the functions that `optimize_for_ort` calls."""
    return {
        name: inspect.getclosurevars(function).nonlocals["rules"]
        for name, function in vars(_fusions()).items()
        if isinstance(function, FunctionType) and function.__name__ == "apply_to"
    }


def _loose_rules() -> dict[str, Sequence[Any]]:
    _core = _fusions()
    softmax, groups = _core.softmax.rules.rules, _core.instance_to_group_normalization.rules.rules
    return {
        "gemm_to_matmul_add": [_core._gemm_to_matmul_add.gemm_to_matmul_add_rule],
        "softmax_without_upcast": softmax,
        "instance_to_group_normalization": groups,
        "fused_matmul": _core.ORT_PATTERN_REWRITE_RULES[len(softmax) + len(groups) :],
    }


def code_to_fuse(off: Collection[str]) -> list[str]:
    """Statements that take `model` through `optimize_for_ort` without these passes."""
    patches = [("_core", name, "lambda model, **_: 0") for name in off if name.startswith("fuse_")]
    if "onnxscript_optimize" in off:
        patches.append(("_core", "optimize", "lambda model: model"))
    if "shape_optimization" in off:
        patches.append(("_core.shape_optimization.rules", "rules", "[]"))
    if "gemm_to_matmul_add" in off:
        rule = "_core._gemm_to_matmul_add.gemm_to_matmul_add_rule"
        patches.append((rule, "try_rewrite", "lambda *_, **__: None"))
    lines, start = [], 0
    for name, rules in list(_loose_rules().items())[1:]:
        if name in off:
            lines.append(f"del rules[{start}:{start + len(rules)}]  # {name}")
        else:
            start += len(rules)
    if lines:
        lines.insert(0, "rules = list(_core.ORT_PATTERN_REWRITE_RULES)")
        patches.append(("_core", "ORT_PATTERN_REWRITE_RULES", "rules"))
    return [
        "import onnx_ir",
        f"from onnxscript.rewriter.ort_fusions import {'_core, ' * bool(patches)}optimize_for_ort",
        *lines,
        *patched(
            "model = onnx_ir.to_proto(optimize_for_ort(onnx_ir.from_proto(model))[0])", patches
        ),
    ]
