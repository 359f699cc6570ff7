"""Watching and switching decompositions, FX passes and patterns."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx
from torch._inductor import compile_fx, config, pattern_matcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from gdebug.backends.compile.private import lineage
from gdebug.backends.compile.private.hooks import hook
from gdebug.backends.compile.private.watch import SwitchRecord, Watch, current
from gdebug.backends.compile.switches import DECOMPOSE, PATTERNS, REQUIRED
from gdebug.backends.pytorch import ops


class PassesDone(BaseException):
    """Ends a compilation of which only the post-grad graph is wanted."""


def decompositions(watch: Watch) -> dict[Any, Callable[..., Any]]:
    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            if current() is not watch or watch.graph is not None:
                return function(*args, **kwargs)
            changes = watch.changes(name, "decomposition")  # before those that it calls
            result = function(*args, **kwargs)
            if result is not NotImplemented:
                changes.places.append(lineage.current_origins())
            return result

        return decompose

    named = ((op, f"{DECOMPOSE}{op}", function) for op, function in select_decomp_table().items())
    return {op: watched(name, f) for op, name, f in named if name not in watch.disabled}


@contextlib.contextmanager
def _working_on(module: fx.GraphModule, is_early: bool = False) -> Iterator[Watch]:
    watch = current()
    before = watch.graph, watch.is_early
    watch.graph, watch.is_early = module.graph, is_early
    try:
        yield watch
    finally:
        watch.graph, watch.is_early = before


@hook(compile_fx, "pre_grad_passes")
def _pre_grad(original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    with _working_on(module, is_early=True):
        return original(module, *args, **kwargs)


@hook(compile_fx, "_recursive_joint_graph_passes")
def _joint(original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    with _working_on(module) as watch:
        if watch.forms is not None:
            lineage.label_aten(module, watch.forms)
            _place_backward_decompositions(watch, module)
            watch.forms = None
        return original(module, *args, **kwargs)


def _place_backward_decompositions(watch: Watch, module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        changes = watch.seen.get(f"{DECOMPOSE}{node.meta.get('original_aten')}")
        place = lineage.origins_of([node])
        if changes and place and () in changes.places and place not in changes.places:
            changes.places[changes.places.index(())] = place


@hook(compile_fx, "post_grad_passes")
def _post_grad(original: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
    with _working_on(module) as watch:
        original(module, *args, **kwargs)
    if module is watch.root:
        watch.post_grad = lineage.copy_of(module)
        if watch.stops_after_passes:
            raise PassesDone


def _wiring(nodes: Iterable[fx.Node]) -> dict[fx.Node, Any]:
    return {node: (node.target, node.args, node.kwargs) for node in nodes}


def _is_same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except RuntimeError:  # a tensor among the arguments
        return False


@contextlib.contextmanager
def _recording(
    changes: SwitchRecord, graph: fx.Graph, matched: list[fx.Node] | None
) -> Iterator[None]:
    """Of a pattern's match or, without one, of a pass over the whole graph."""
    module: Any = graph.owning_module
    near = graph.nodes if matched is None else (n for m in matched for n in (m, *m.users))
    before, made, erased = _wiring(near), list[fx.Node](), list[fx.Node]()
    own = {node: node.meta.get(lineage.ORIGINS, ()) for node in before}
    module._register_create_node_hook(on_made := made.append)
    module._register_erase_node_hook(on_erased := erased.append)
    try:
        yield
    finally:
        module._unregister_create_node_hook(on_made)
        module._unregister_erase_node_hook(on_erased)
    passing = set(made) & set(erased)
    made, erased = ([n for n in nodes if n not in passing] for nodes in (made, erased))
    now = _wiring(node for node in before if not node._erased)
    edited = [node for node, wires in now.items() if not _is_same(wires, before[node])]
    for node in now:  # what stands in for a no-op gets its metadata, but still does its own work
        if (origins := node.meta.get(lineage.ORIGINS, ())) != own[node]:
            node.meta[lineage.ORIGINS] = tuple(dict.fromkeys((*own[node], *origins)))
    for node in made:
        if matched is not None and (found := lineage.origins_of(matched)):
            node.meta[lineage.ORIGINS] = found
        elif not lineage.origins_of([node]):
            node.meta[lineage.ORIGINS] = lineage.origins_of([*node.users, *node.all_input_nodes])[
                :1
            ]
    for counts, nodes in ((changes.removed, erased), (changes.added, made)):
        counts.update(ops.name_of(node.target) for node in nodes if node.op.startswith("call"))
    if matched is not None:
        ordered = sorted(matched, key=lambda node: node._sort_key)
        changes.places += [lineage.origins_of(ordered)] if made or erased or edited else []
    elif touched := [*erased, *made] or edited:
        changes.places += [lineage.origins_of([node]) for node in touched]
    elif list(graph.nodes) != list(before):
        changes.places.append(())


def _pass(original: Any, observer: Any, function: Any) -> Any:
    watch, name = current(), observer.passname
    if watch.graph is None or name.startswith("pass_pattern_"):  # those go by family
        return original(observer, function)
    if "group_batch_fusion" in str(getattr(getattr(function, "func", None), "__name__", "")):
        name = "group_batch_fusion"  # it runs under the name of the user's own pass
        if not config.post_grad_fusion_options:
            return original(observer, function)
    changes = watch.changes(name, "early pass" if watch.is_early else "pass")
    watch.graph = observer.gm.graph
    if name in watch.disabled and name not in REQUIRED:
        return None
    watch.is_required = name in REQUIRED
    try:
        with _recording(changes, observer.gm.graph, None):
            return original(observer, function)
    finally:
        watch.is_required = False


hook(GraphTransformObserver, "apply_graph_pass")(_pass)
hook(GraphTransformObserver, "apply_gm_pass")(_pass)


def _names_of(entry: Any) -> tuple[str, str]:
    """A pattern's family and its own name. Those of one family stand in for each other."""
    if "gdebug_names" not in vars(entry):
        function = getattr(entry, "handler", None) or entry.extra_check
        own = getattr(entry, "pattern_name", None) or getattr(function, "__name__", "pattern")
        if own in ("fn", "check_fn", "<lambda>"):
            own = function.__qualname__.partition(".")[0].removeprefix("_register_")
        entry.gdebug_names = re.sub(r"(_\d+(_.*)?|_inference|_training)$", "", own), own
    names: tuple[str, str] = entry.gdebug_names
    return names


@hook(pattern_matcher.PatternMatcherPass, "apply")
def _patterns(original: Any, self: Any, given: Any) -> Any:
    watch, whole = current(), self.patterns
    if getattr(given, "graph", given) is not watch.graph or watch.is_early or watch.is_required:
        return original(self, given)  # those are passes
    watch.changes(PATTERNS, "option")
    self.patterns = defaultdict(list)
    for key, entries in whole.items():
        for entry in entries:
            watch.changes(family := _names_of(entry)[0], "pattern")
            if family not in watch.disabled:
                self.patterns[key].append(entry)
    try:
        return original(self, given)
    finally:
        self.patterns = whole


def _match(original: Any, entry: Any, match: Any, graph: fx.Graph, node: fx.Node) -> None:
    watch = current()
    if graph is not watch.graph or watch.is_early:
        original(entry, match, graph, node)
        return
    family, own = _names_of(entry)
    changes = SwitchRecord("pattern") if watch.is_required else watch.changes(family, "pattern")
    count = len(changes.places)
    with _recording(changes, graph, list(match.nodes)):
        original(entry, match, graph, node)
    if len(changes.places) > count and not watch.is_required:
        changes.variants[own] = None
        watch.changes(PATTERNS, "option").places.append(changes.places[-1])


hook(pattern_matcher.GraphPatternEntry, "apply")(_match)
hook(pattern_matcher.LoweringPatternEntry, "apply")(_match)
hook(pattern_matcher.ReplacementPatternEntry, "apply")(_match)
