"""Running onnxscript's optimizer with some passes off, and watching what each one does."""

import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnxscript import rewriter

from gdebug.backend.optimized import Effect
from gdebug.backends.onnx.model.ir_bridge import from_ir, to_ir
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.stages import script_passes as passes
from gdebug.backends.quiet import quiet
from gdebug.errors import GdebugError, OptimizerError
from gdebug.progress import check_cancelled, holding, report

_LOCK = threading.Lock()  # a rule keeps state while it matches, and all sessions share the rules


@dataclass(frozen=True, eq=False)
class Rewritten:
    """A model after onnxscript's passes. The maps are by node name."""

    file: ModelFile
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    makers: Mapping[str, str] = field(default_factory=dict)
    removers: Mapping[str, str] = field(default_factory=dict)
    effects: Mapping[str, Effect] = field(default_factory=dict)
    """Of the passes that fired, in the order in which they first did."""


def run_passes(file: ModelFile, disabled: Collection[str]) -> Rewritten:
    report("Running onnxscript's passes")
    with holding(_LOCK), quiet():
        watch = None
        try:
            model, views = to_ir(file.weights, file.model)
            watch = _Watch(model, disabled)
            for name in passes.FIRST:
                watch.run(name)
            for _ in range(passes.REPEATS):
                if not any([watch.run(name) for name in passes.REPEATED]):  # noqa: C419 (run all)
                    break
            for name in passes.LAST:
                watch.run(name)
            proto = from_ir(file.weights, model, views)
        except GdebugError:
            raise
        except Exception as error:
            while error.__cause__ is not None:
                error = error.__cause__  # type: ignore[assignment]
            culprit = watch.running if watch else "reader"
            raise OptimizerError(
                f"onnxscript's {culprit} failed: {type(error).__name__}: {str(error)[:500]}"
            ) from None
    name_nodes(proto)
    return watch.result(ModelFile(proto, file.workspace, file.weights))


def _form(node: ir.Node) -> tuple[int, ...]:
    return len(node.inputs), len(node.outputs), len(node.attributes)


class _Watch:
    def __init__(self, model: ir.Model, disabled: Collection[str]) -> None:
        self.model, self.disabled = model, disabled
        self.running = ""
        self.live = {node: _form(node) for node in model.graph.all_nodes()}
        self.names = {node: node.name or "" for node in self.live}
        self.origins: dict[ir.Node, tuple[str, ...]] = {n: (self.names[n],) for n in self.live}
        self.makers: dict[ir.Node, str] = {}
        self.removers: dict[str, str] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.rules = [
            self._watched(*pair) for pair in passes.named_rules() if pair[0] not in disabled
        ]

    def run(self, name: str) -> bool:
        check_cancelled()
        if name in self.disabled or (name == passes.RULES and not self.rules):
            return False
        self.running = name
        step: ir.passes.PassBase
        if name == passes.RULES:
            step = rewriter.RewritePass(self.rules)
        elif name == passes.FOLD:
            step = passes.make_folder(lambda old, new: self._rewrote(name, [old], [old], new))
        else:
            step = passes.make_pass(name)
        made_by = {value.name: node for node in self.live for value in node.outputs}
        modified = step(self.model).modified
        if modified and name != passes.RULES:
            self.counts.setdefault(name, Counter())
        # After its rules, RewritePass sweeps up unused nodes, and does not report that.
        self._settle("RemoveUnusedNodesPass" if name == passes.RULES else name, made_by)
        return modified

    def _watched(self, name: str, rule: Any) -> Any:
        def try_rewrite(model: Any, graph: Any, node: ir.Node, **options: Any) -> Any:
            self.running = name
            change = rule.try_rewrite(model, graph, node, **options)
            if change is not None:
                matched = list(change.match.nodes)
                self._rewrote(
                    name, matched, matched if rule.remove_nodes else [node], change.new_nodes
                )
            return change

        watched = copy.copy(rule)
        watched.try_rewrite = try_rewrite
        return watched

    def _rewrote(
        self, name: str, matched: Sequence[ir.Node], gone: Iterable[ir.Node], new: Iterable[ir.Node]
    ) -> None:
        check_cancelled()
        sources = [node for node in matched if node.op_type != "Constant"] or matched
        origins = tuple(dict.fromkeys(o for node in sources for o in self.origins.get(node, ())))
        for node in gone:
            self._removed(name, node)
        for node in new:
            if node not in self.live:  # a folded If hands its own nodes back
                self._added(name, node, origins)

    def _removed(self, name: str, node: ir.Node) -> None:
        if self.live.pop(node, None) is not None:
            self.counts[name][node.op_type] -= 1
            if node in self.names:
                self.removers[self.names[node]] = name

    def _added(self, name: str, node: ir.Node, origins: tuple[str, ...]) -> None:
        self.live[node], self.origins[node], self.makers[node] = _form(node), origins, name
        self.counts[name][node.op_type] += 1

    def _settle(self, name: str, made_by: Mapping[str | None, ir.Node]) -> None:
        """Record what a pass changed without telling."""
        now = {node: _form(node) for node in self.model.graph.all_nodes()}
        for node in [node for node in self.live if node not in now]:
            self._removed(name, node)
        for node in reversed(now):
            if node not in self.origins:  # inlined: it belongs to the call whose result it feeds
                calls = [made_by[value.name] for value in node.outputs if value.name in made_by]
                users = [user for value in node.outputs for user in value.consumers()]
                feeders = [maker for v in node.inputs if v and (maker := v.producer())]
                near = (self.origins.get(other) for other in (*calls, *users, *feeders))
                self._added(name, node, next(filter(None, near), ()))
            elif self.live.get(node, now[node]) != now[node]:
                self.makers.setdefault(node, name)
        self.live = now

    def result(self, file: ModelFile) -> Rewritten:
        position = {name: at for at, name in enumerate(self.names.values())}
        nodes = [node for node in self.model.graph.all_nodes() if node.name]
        return Rewritten(
            file,
            {
                str(node.name): tuple(sorted(self.origins[node], key=position.__getitem__))
                for node in nodes
                if self.origins.get(node)
            },
            {str(node.name): self.makers[node] for node in nodes if node in self.makers},
            self.removers,
            {
                name: Effect(dict(-count), dict(+count), "rewrites without adding or removing ops")
                for name, count in self.counts.items()
            },
        )
