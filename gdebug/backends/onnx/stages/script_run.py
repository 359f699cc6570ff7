"""Running onnxscript's passes with some off, and watching what each one does."""

import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir
from onnxscript import rewriter

from gdebug.backend.optimized import Effect, NearMiss
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.ir_bridge import from_ir, to_ir
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.stages import script_passes as passes
from gdebug.backends.onnx.stages.rewriting import Rewritten, nearest
from gdebug.backends.onnx.stages.script_patterns import Fit, WantedOp, fit
from gdebug.backends.quiet import quiet
from gdebug.errors import GdebugError, OptimizerError
from gdebug.progress import check_cancelled, holding, report

_LOCK = threading.Lock()  # a rule keeps state while it matches, and all sessions share the rules


def run_passes(file: ModelFile, disabled: Collection[str]) -> Rewritten:
    report("Running onnxscript's passes")
    return run_watched(file, disabled, RewriteWatch.optimize)


def run_watched(
    file: ModelFile, disabled: Collection[str], work: Callable[["RewriteWatch"], None]
) -> Rewritten:
    with holding(_LOCK), quiet():
        watch = None
        try:
            # Renaming a small weight writes to the proto that it was read from.
            model, views = to_ir(file.weights, protos.copy_of(file.model))
            watch = RewriteWatch(model, disabled)
            work(watch)
            proto = from_ir(file.weights, model, views)
        except GdebugError:
            raise
        except Exception as error:
            while error.__cause__ is not None:
                error = error.__cause__  # type: ignore[assignment]
            if isinstance(error, GdebugError):  # a cancel, which a pass has wrapped
                raise error from None
            culprit = watch.running if watch else "reader"
            raise OptimizerError(
                f"onnxscript's {culprit} failed: {type(error).__name__}: {str(error)[:500]}"
            ) from None
    name_nodes(proto)
    return watch.result(ModelFile(proto, file.workspace, file.weights))


def _form(node: ir.Node) -> tuple[int, ...]:
    return len(node.inputs), len(node.outputs), len(node.attributes)


class RewriteWatch:
    def __init__(self, model: ir.Model, disabled: Collection[str]) -> None:
        self.model, self.disabled = model, disabled
        self.running = ""
        self.live = {node: _form(node) for node in model.graph.all_nodes()}
        self.names = {node: node.name or "" for node in self.live}
        self.origins: dict[ir.Node, tuple[str, ...]] = {n: (self.names[n],) for n in self.live}
        self.makers: dict[ir.Node, str] = {}
        self.removers: dict[str, str] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.misses: dict[str, dict[ir.Node, tuple[Fit, NearMiss]]] = {}
        """By pass, the best attempt at each node that has the last op of its pattern."""
        self._ops = {name: node.op_type for node, name in self.names.items()}
        self._owner: str | None = None

    @cached_property
    def _rules(self) -> list[Any]:
        return [
            self.watched(self._owner or name, rule, explains=self._owner is None)
            for name, rule in passes.named_rules()
            if name not in self.disabled
        ]

    def optimize(self, owner: str | None = None) -> None:
        """The ordinary optimizer. With `owner`, all that it does is that one pass's work."""
        self._owner = owner
        for name in passes.FIRST:
            self._run(name)
        for _ in range(passes.REPEATS):
            if not any([self._run(name) for name in passes.REPEATED]):  # noqa: C419 (run all)
                break
        for name in passes.LAST:
            self._run(name)

    def _run(self, name: str) -> bool:
        if name in self.disabled or (name == passes.RULES and not self._rules):
            return False
        step: ir.passes.PassBase
        owner = self._owner or name
        if name == passes.RULES:
            # After its rules, it sweeps up unused nodes, and does not report that.
            step, owner = rewriter.RewritePass(self._rules), self._owner or "RemoveUnusedNodesPass"
        elif name == passes.FOLD:
            step = passes.make_folder(lambda old, new: self._rewrote(owner, [old], [old], new))
        else:
            step = passes.make_pass(name)
        modified: bool = self.step(owner, lambda: step(self.model).modified)
        if modified and name != passes.RULES:
            self.counts.setdefault(owner, Counter())
        return modified

    def step(self, name: str, work: Callable[[], Any], idle: str | None = None) -> Any:
        """All that `work` changes and no watched rule tells of is put down to `name`, or to
        `idle` if `work` says that it did nothing."""
        check_cancelled()
        self.running = name
        made_by = {value.name: node for node in self.live for value in node.outputs}
        result = work()
        self._settle(name if result else idle or name, made_by)
        return result

    def watched(self, name: str, rule: Any, explains: bool = True) -> Any:
        """A copy of the rule that records its rewrites and near misses, and obeys the switch."""
        pattern, refusals, is_off = (
            passes.pattern_of(rule),
            passes.Refusals(),
            name in self.disabled,
        )
        misses = self.misses.setdefault(name, {}) if explains and not is_off else None

        def try_rewrite(model: Any, graph: Any, node: ir.Node, **options: Any) -> Any:
            if is_off or not pattern.is_op(node):
                return None
            self.running = name
            change = rule.try_rewrite(model, graph, node, **options | {"tracer": refusals})
            if change is not None:
                matched = list(change.match.nodes)
                gone = matched if rule.remove_nodes else [node]
                self._rewrote(name, matched, gone, change.new_nodes)
                for each in matched if misses else ():
                    self.misses[name].pop(each, None)
            elif misses is not None and node in self.origins:
                found = self._miss(pattern, node, refusals)
                if found and (node not in misses or found[0].score >= misses[node][0].score):
                    misses[node] = found
            return change

        watched = copy.copy(rule)
        watched.try_rewrite = try_rewrite
        return watched

    def _miss(
        self, pattern: WantedOp, root: ir.Node, refusals: passes.Refusals
    ) -> tuple[Fit, NearMiss] | None:
        found = fit(pattern, root)
        if not found.resembles(pattern):
            return None
        fault = found.faults[0] if found.faults else refusals.last()
        origins = self.origins.get(fault.node) or self.origins[root]
        alike = [name for name in origins if self._ops[name] == fault.node.op_type]
        if not origins:
            return None
        node, is_close = (alike or origins)[0], found.is_close_to(pattern)
        return found, NearMiss(node, fault.reason, len(found.nodes), is_close)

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
            {name: self._nearest(name) for name in self.misses},
        )

    def _nearest(self, name: str) -> tuple[NearMiss, ...]:
        """What another fusion then took whole was not missed."""
        attempts = self.misses[name].values()
        left = (
            (it.score, miss) for it, miss in attempts if not self.live.keys().isdisjoint(it.nodes)
        )
        return nearest(left, name in self.counts)
