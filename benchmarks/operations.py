"""Every public operation, in the order of one long session, for `benchmarks.growth` to measure."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gdebug
from benchmarks.plain_tools import Operations, quantizers_alone, runtime_alone, torch_alone


def _quiet(_line: str) -> None:
    pass


def _shown(result: Any) -> object:
    return str(result), result.to_dict()


def _graphs(s: gdebug.Session, folder: Path) -> Operations:
    def select() -> object:
        s.selection = s.exported.nodes[-1]
        return s.selection, s.settings

    yield "print a graph", lambda: _shown(s.exported)
    yield "graphs, diff", lambda: (s.graphs, s.diff())
    yield "fired passes", lambda: [p.fired for p in s.passes]
    yield "print the passes", lambda: _shown(s.passes)
    yield "print the diff", lambda: _shown(s.diff())
    yield "lineage", lambda: [(n.origins, n.created_by, n.scope) for n in s.optimized.walk()]
    yield "selection, settings", select
    yield "to_dot, draw", lambda: s.draw(folder / "graph.dot")


def _stepping(s: gdebug.Session) -> Operations:
    def each(move: Callable[[gdebug.Run], object]) -> gdebug.Run:
        run = s.run("exported")
        while not run.done:
            move(run)
        return run

    def over(run: gdebug.Run) -> object:
        return (
            run.step_into().step_out() if run.next_node and run.next_node.subgraphs else run.step()
        )

    def read(run: gdebug.Run) -> object:
        name = run.graph.nodes[0].outputs[0]
        return run.value(name), run.summary(name), run.window(name), run.standing(name), _shown(run)

    def replace(run: gdebug.Run) -> object:
        name = run.graph.nodes[0].outputs[0]
        return run.goto(run.graph.nodes[0]).replace(name, run.value(name)).resume().outputs

    yield "resume", lambda: s.run().resume().outputs
    yield "break_on", lambda: s.run().break_on(nonfinite=True).resume().finding
    yield "step, step_out", lambda: each(over)
    runs: list[gdebug.Run] = []
    yield "step_into", lambda: runs.append(each(gdebug.Run.step_into))
    yield "value, summary, window", lambda: read(runs[0])
    yield "back", lambda: [runs[0].back() for _ in range(runs[0].position)]
    yield "goto", lambda: runs[0].goto(s.exported.nodes[-1]).goto(s.exported.nodes[0])
    yield "replace", lambda: replace(runs[0])
    yield "restart, step_over", lambda: runs[0].restart().step().step_over(())


def _analyses(s: gdebug.Session, folder: Path) -> Operations:
    def plan() -> object:
        memory = s.memory()
        first, last = memory.buffers[0].name, memory.buffers[-1].name
        return memory.clusters, memory.arena_bytes, memory.live_at(), memory.can_share(first, last)

    def profile() -> None:
        found = s.profile(repeats=3)
        _shown(found)
        found.save_trace(folder / "trace.json")

    yield "compare", lambda: _shown(s.compare())
    yield "blame", lambda: _shown(s.blame(progress=_quiet))
    yield "check", lambda: _shown(s.check(progress=_quiet))
    yield "memory", plan
    yield "measured memory", lambda: _shown(s.memory())
    yield "profile, save_trace", profile


def _sharing(s: gdebug.Session, folder: Path, model: Any, **options: Any) -> Operations:
    path = folder / "session.gdebug"
    yield "to_html", lambda: s.to_html(folder / "page.html")
    yield "save", lambda: s.save(path)
    yield "load", lambda: gdebug.load(path).diff()
    yield "load with the model", lambda: gdebug.load(path, model, **options).close()


def _ending(s: gdebug.Session) -> Operations:
    def show() -> None:
        presenter = s.widget._presenter
        presenter.jobs.wait()
        presenter.background.wait()  # or the operations that follow would be charged with it

    yield "widget", show
    yield "clear_cache", s.clear_cache
    yield "close", s.close


def _switched(s: gdebug.Session, switch: Callable[[str], None], name: str) -> object:
    switch(name)
    return s.diff()


def _configured(s: gdebug.Session, **settings: Any) -> object:
    s.configure(**settings)
    return s.diff()


def on_onnx(path: Path) -> Operations:
    """The model has a fault that onnxscript brings out."""
    sessions: list[gdebug.Session] = []
    yield "debug", lambda: sessions.append(gdebug.debug(path))
    (s,), folder = sessions, path.parent
    ones = np.ones(s.exported.values[s.exported.inputs[0]].sizes or (), np.float32)

    def against() -> object:
        with gdebug.debug(path, against=folder / "optimized.onnx") as pair:
            return pair.diff(), pair.compare().layers

    yield from _graphs(s, folder)
    yield from _stepping(s)
    yield from _analyses(s, folder)
    yield "save_model", lambda: s.save_model(folder / "optimized.onnx")
    yield from _sharing(s, folder, path)
    yield "against", against
    yield "configure", partial(_configured, s, inputs=ones, level="basic")
    yield "a pass switch", partial(_switched, s, s.passes.disable, "ConstantFolding")
    yield "why_not", lambda: str(s.passes["GeluFusionL1"].why_not)
    yield "choose_faster", lambda: s.choose_faster("ConstantFolding", repeats=2)
    yield "onnxscript", partial(_switched, s, s.passes.enable, "onnxscript")
    found: list[gdebug.Blame] = []
    yield "blame a fault", lambda: found.append(s.blame(progress=_quiet))
    yield "save_repro", lambda: found[0].save_repro(folder / "repro")
    yield from _ending(s)
    yield from runtime_alone(path)


def on_stages(path: Path) -> Operations:
    """Those that call a tool of onnxscript or ONNX Runtime on the whole model."""
    with gdebug.debug(path) as s:
        for stage in ("ort_fusions", "transformers"):
            yield stage, partial(_switched, s, s.passes.enable, stage)
            s.passes.reset()
        for precision in ("fp16", "int4", "int8-static", "int8"):
            yield precision, partial(_configured, s, precision=precision)
        yield "tune", lambda: s.tune(progress=_quiet)
    yield from quantizers_alone(path)


def on_torch(module: Any, x: Any, folder: Path) -> Operations:
    sessions: list[gdebug.Session] = []
    yield "debug", lambda: sessions.append(gdebug.debug(module, x, target="torch"))
    (s,) = sessions

    def train_with_the_plan() -> None:
        installed = s.recompute.install()
        module(x).backward()
        installed.remove()

    yield from _graphs(s, folder)
    yield from _stepping(s)
    yield from _analyses(s, folder)
    yield "a checked run", lambda: s.memory().check()
    yield "save_model", lambda: s.save_model(folder / "optimized.pt2")
    yield "a pass switch", partial(_switched, s, s.passes.disable, "Reinplace")
    yield "train=True", partial(_configured, s, train=True)
    yield "print the options", lambda: _shown(s.recompute)
    yield "frontier", s.recompute.frontier
    yield "fit", lambda: s.recompute.fit(s.recompute.peak_bytes * 9 // 10)
    yield "compare a step", lambda: _shown(s.compare())
    yield "install", train_with_the_plan
    yield "code", lambda: (s.recompute.code(), s.recompute.checkpoint_code())
    yield from _sharing(s, folder, module)
    yield from _ending(s)
    yield from torch_alone(module, x, folder)
