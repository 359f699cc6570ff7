"""What the page can ask of the kernel. A method's signature is the type of its request."""

import base64
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec

from gdebug.backend.capabilities import require
from gdebug.backend.planner import Loop
from gdebug.backends.stand_in import stand_in_loss
from gdebug.engine.analyses import ANALYSES
from gdebug.engine.switches import PassList, choose_faster
from gdebug.engine.tuning import set_blocked, tune_and_apply
from gdebug.errors import Cancelled, CrashError, OptimizerError, RunError, UsageError
from gdebug.execution.stepper import Run
from gdebug.files import output_path, replacing
from gdebug.flags import parse_sweep, unquoted
from gdebug.progress import check_cancelled, report
from gdebug.recompute.cards.iteration import Iteration
from gdebug.recompute.cards.largest import Largest
from gdebug.saved.saving import archive_of
from gdebug.tables import plain
from gdebug.ui.cells import between_cells, watch_cells
from gdebug.ui.documents.values import inspected_document, parse_number
from gdebug.ui.export.page import page_html
from gdebug.ui.presenter import Presenter, message_of
from gdebug.ui.protocol.messages import Download, Reply, Written
from gdebug.ui.protocol.names import Side
from gdebug.ui.protocol.values import InspectedDoc, WindowRequest
from gdebug.ui.variables import function_named, metric_named, samples_named
from gdebug.verdicts.repro.folder import holds_repro

Method = TypeVar("Method", bound=Callable[..., Any])
Move = Literal[
    "step", "back", "step_into", "step_over", "step_out", "resume", "restart", "goto"
]  # fmt: skip


@dataclass(frozen=True)
class Command:
    arguments: type[msgspec.Struct]
    result: Any
    label: str | None = None
    """What the page shows while it runs."""
    is_queued: bool = True
    cancel_on_change: bool = False
    changes_config: bool = False
    """It cancels the jobs that a change would, without waiting for its turn."""
    touches_model: bool = True


COMMANDS: dict[str, Command] = {}


def command(label: str | None = None, **traits: bool) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        hints, (_, *parameters) = (
            get_type_hints(method),
            inspect.signature(method).parameters.values(),
        )
        fields: list[Any] = [
            (p.name, hints[p.name], *([] if p.default is p.empty else [p.default]))
            for p in parameters
        ]
        name = f"{method.__name__.capitalize()}Arguments"
        arguments = msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)
        COMMANDS[method.__name__] = Command(arguments, hints["return"], label, **traits)
        return method

    return register


class Commands:
    def __init__(self, presenter: Presenter) -> None:
        self._page, self._engine = presenter, presenter.engine
        if self._engine.request.is_pytorch:
            watch_cells()

    def handle(self, message: Mapping[str, Any], send: Callable[[Reply], None]) -> None:
        """Queue a request, and return at once."""
        method = str(message.get("method"))
        known = COMMANDS.get(method)

        def answer() -> None:
            reply: Reply = {"id": str(message.get("id")), "revision": 0}
            try:
                check_cancelled()
                reply["result"] = plain(self._call(method, message.get("arguments") or {}))
            except Cancelled:
                reply["cancelled"] = True
            except Exception as error:
                reply["error"] = message_of(error)
            reply["revision"] = self._page.revision
            send(reply)

        if known is None or not known.is_queued:
            answer()
            return
        if known.changes_config:
            self._page.jobs.cancel()
        self._page.submit(answer, known.label, cancel_on_change=known.cancel_on_change)

    def _call(self, method: str, given: Any) -> Any:
        try:
            known = COMMANDS[method]
            arguments = msgspec.structs.asdict(msgspec.convert(given, known.arguments))
        except (KeyError, msgspec.ValidationError) as error:
            raise UsageError(
                f'The kernel knows no such request "{method}" ({error}). Reload the page.'
            ) from None
        # An export and a run of an ATen graph share PyTorch's global state with the user's cells.
        exports = (
            method in ("configure", "check", "faster", "follow", "train", "tune")
            and self._engine.request.is_pytorch
        )
        shares_state = exports or self._engine.snapshot().backend.info.runs_in_kernel
        waits = known.is_queued and known.touches_model and shares_state
        with between_cells() if waits else nullcontext():
            return getattr(self, method)(**arguments)

    def _stored(self, name: str, graph: str) -> Any:
        found = self._engine.results.latest(self._engine.snapshot().config).get((name, graph))
        if found is None:
            raise UsageError(f"There is no {name} result for this setting yet.")
        return found.value

    @command(is_queued=False)
    def select(self, graph: str = "exported", name: str | None = None) -> None:
        self._engine.cursor.select(graph, self._page.panes.node(graph, name) if name else None)

    @command(is_queued=False)
    def show(self, side: Side, graph: str) -> None:
        self._page.show_in(side, graph)

    @command(is_queued=False)
    def cancel(self) -> None:
        self._page.jobs.cancel(everything=True)

    @command(is_queued=False)
    def resend(self) -> None:
        """For a page that may have missed documents while it opened."""
        self._page.resend()

    @command(is_queued=False)
    def retry(self) -> None:
        self._page.refresh()

    @command(changes_config=True, touches_model=False)
    def switch(self, names: list[str], on: bool | None) -> None:
        """`on` is None to go back to the defaults."""
        passes = PassList(self._engine)
        if on is None:
            self._change(passes.reset)
        else:
            self._change(lambda: (passes.enable if on else passes.disable)(*names))
        # Before the reply, or the checkbox would show its old state until the redraw.
        self._page.show_state(self._engine.snapshot())

    @command("Changing the setting", changes_config=True)
    def configure(self, settings: dict[str, str | bool | dict[str, int]]) -> None:
        def change() -> None:
            options = self._engine.snapshot().base.options.declared()
            samples = {
                name: samples_named(str(text))
                for name, text in settings.items()
                if name in options and options[name].takes_samples
            }
            self._engine.configure(settings | samples)

        self._change(change)

    @command("Recording a training step", changes_config=True)
    def train(self, loss: str = "", stand_in: bool = False) -> None:
        """In PyTorch's own ops, where the model has them. `loss` names a notebook's function."""

        def change() -> None:
            settings: dict[str, Any] = {"train": True}
            if ("torch", True) in self._engine.modes:
                settings["target"] = "torch"
            if loss or stand_in:
                settings["loss"] = stand_in_loss if stand_in else function_named(loss)
            self._engine.configure(settings)

        self._change(change)

    def _change(self, change: Callable[[], object]) -> None:
        """Asking for it has cancelled a redraw, which a refusal must not leave undone."""
        try:
            change()
        except Exception:
            if (status := self._page.documents.get("status")) and status.get("stopped"):
                self._page.refresh()
            raise

    def _run_on(self, graph: str, follow: bool = True) -> Run:
        return self._engine.cursor.run_on(self._engine.snapshot(), graph, follow)

    @command("Running")
    def move(self, graph: str, how: Move, node: str | None = None) -> None:
        """`goto` with no node goes back to the start."""
        run = self._run_on(graph)
        try:
            if how != "goto":
                getattr(run, how)()
            elif node is None:
                run.back(run.position)
            else:
                run.goto(node)
        except RunError:
            if run.error is None:
                raise
        finally:
            self._page.show_run()

    @command()
    def breakpoint(
        self,
        graph: str,
        remove: str | None = None,
        node: str | None = None,
        op: str | None = None,
        scope: str | None = None,
        nonfinite: bool = False,
    ) -> None:
        run = self._run_on(graph, follow=False)
        if remove is None:
            run.break_on(node, op, scope, nonfinite)
        else:
            self._engine.cursor.runs[graph].remove_breakpoint(remove)
        self._page.show_run()

    @command()
    def replace(self, graph: str, value: str, text: str) -> None:
        number = parse_number(text)
        self._run_on(graph).replace(value, number)

    @command()
    def inspect(
        self, graph: str, value: str, window: WindowRequest, node: str | None = None
    ) -> InspectedDoc | None:
        """A summary and a window of a value, or None if no run has reached it."""
        now = self._engine.snapshot()
        if (run := self._engine.cursor.run_of(now, graph)) is None:
            chosen = now.graph(graph)
            known = chosen.values.get(value)
            if known is None or not (known.is_constant or known.kind == "input"):
                return None
            run = Run(chosen, now.subject.executor(chosen), 0, lambda _run: None)
        return inspected_document(run, value, node, window)

    @command("Working", cancel_on_change=True)
    def analyze(self, name: str) -> None:
        """Of the graphs that the panes show. Its result arrives as a document."""
        if name not in ANALYSES:
            raise UsageError(f'There is no analysis "{name}". Reload the page.')
        analysis, now = ANALYSES[name], self._engine.snapshot()
        report(analysis.label)
        if analysis.needs == "profile":
            self._page.background.wait()  # its work would show in the timings
        graphs = self._page.panes.shown[::-1] if analysis.is_per_graph else ["optimized"]
        rounds = [self._engine.refine(name, now, graph) for graph in graphs]
        for results in rounds * 2:  # a first answer for each graph, and then a better one
            is_drawn = self._page.documents.get("right") is not None
            with nullcontext() if is_drawn or len(rounds) == 1 else suppress(*_SHOWN_IN_THE_PANE):
                next(results, None)
        if analysis.needs == "recompute":
            self._page.show_plan(now)

    @command("Checking", cancel_on_change=True)
    def check(self, samples: str, sweep: str, steps: str, metric: str, limit: str) -> None:
        """Each is as it was typed, and '' leaves the default."""
        try:
            count = int(steps.strip() or 1)
        except ValueError:
            raise UsageError("Steps are a whole number.") from None
        asked, now = _judged_by(samples, metric, limit), self._engine.snapshot()
        self._engine.analyze("check", now, dims=parse_sweep([sweep]), steps=count, **asked)

    @command("Timing the switches", cancel_on_change=True)
    def faster(self, samples: str, metric: str, limit: str) -> None:
        """The check of each winner is as the Check tab has it typed."""
        asked = _judged_by(samples, metric, limit)
        self._page.background.wait()  # its work would show in the timings
        choose_faster(self._engine, **asked)

    @command("Tuning")
    def tune(self, samples: str, metric: str, limit: str) -> None:
        """Each is as it was typed. Cancel ends it with the best plan so far."""
        asked = _judged_by(samples, metric, limit)
        self._page.background.wait()
        tune_and_apply(self._engine, **asked)

    @command("Changing the setting", changes_config=True)
    def adopt(self, plan: int) -> None:
        """Apply a plan of the tuning's frontier."""

        def change() -> None:
            plans = self._stored("tune", "optimized").frontier
            if not 0 <= plan < len(plans):
                raise UsageError(f"The frontier has no plan {plan}.")
            self._engine.configure(plans[plan].settings)

        self._change(change)

    @command("Changing the setting", changes_config=True)
    def block(self, entries: list[str], on: bool) -> None:
        """Keep exported nodes, scopes or op types in float32, or no longer."""
        self._change(lambda: set_blocked(self._engine, entries, on))

    @command("Writing the code")
    def code(self) -> str:
        """A script that makes the model of the present precision and settings."""
        now = self._engine.snapshot()
        return require(now.can.tune).code(now.config, None)

    @command("Saving the model")
    def save_model(self, path: str, graph: str, overwrite: bool = False) -> Written:
        now, path = self._engine.snapshot(), unquoted(path)
        self._engine.request.sources.check_spares(output_path(path))
        if output_path(path).is_file() and not overwrite:
            return {"is_saved": False, "text": f"{path} exists."}
        with replacing(path, self._engine.request.sources) as file:
            require(now.can.save_model)(now.graph(graph), now.exported.inputs, file)
        return {"is_saved": True, "text": f"Saved {output_path(path)}"}

    @command("Changing the inputs", changes_config=True)
    def follow(self, row: int) -> None:
        """Make a row of the report the session's input."""

        def change() -> None:
            rows = self._stored("check", "optimized").rows
            if not 0 <= row < len(rows):
                raise UsageError(f"The report has no row {row}.")
            self._engine.configure({"inputs": rows[row].inputs})

        self._change(change)

    @command("Reducing the model", cancel_on_change=True)
    def repro(
        self, folder: str, passes: list[str] | None = None, overwrite: bool = False
    ) -> Written:
        """`passes` picks the latest blame of those, which may have been switched off since."""
        results = self._engine.results
        stored = [*results.all(), *results.under(self._engine.snapshot().config)]
        found = [s.value for s in stored if s.name == "blame" and s.value.passes == passes]
        blame = found[-1] if passes and found else self._stored("blame", "optimized")
        if holds_repro(folder) and not overwrite:
            return {"is_saved": False, "text": f"{folder} holds a reproduction already."}
        saved = blame.save_repro(folder)
        where = f"Saved {len(saved.nodes)} nodes to {saved.folder.absolute()}."
        return {"is_saved": True, "text": f"{where} {saved.privacy}"}

    @command("Planning", changes_config=True, touches_model=False)
    def plan(
        self,
        how: Literal["enable", "disable", "reset", "configure", "fit", "take"],
        id: str = "",
        level: int = 0,
        budget: str | None = None,
        total: str | None = None,
        peak: int = 0,
    ) -> None:
        recompute, loop = self._engine.recompute(), vars(self._engine.snapshot().base.loop)

        def take() -> None:  # by its peak, since a fit may have added points since the drawing
            recompute.plan = next(p for p in recompute.frontier() if p.peak_bytes <= peak)

        changes: dict[str, Callable[[], object]] = {
            "enable": lambda: recompute.enable(id),
            "disable": lambda: recompute.disable(id),
            "reset": recompute.reset,
            "configure": lambda: recompute.configure(level=level),
            "fit": lambda: recompute.fit(budget, total=total, **loop),
            "take": take,
        }
        self._change(changes[how])
        # Before the reply, or the checkbox would show its old state until the redraw.
        self._page.show_plan(self._engine.snapshot())

    @command("Running the optimizer", changes_config=True, touches_model=False)
    def loop(self, optimizer: str | None = None, accumulate: int | None = None) -> None:
        """What is left out stays as it is."""

        def change() -> None:
            step = self._engine.snapshot().step
            old = step.config.loop
            count = old.accumulate if accumulate is None else accumulate
            asked = Loop(optimizer or old.optimizer, count, old.margin)
            level, loop = step.config.recompute_level, Iteration(step, asked).loop
            self._engine.set_plan(step.config.mode, step.plan, level, loop=loop)

        self._change(change)
        self._page.show_plan(self._engine.snapshot())

    @command("Looking for the largest size", changes_config=True)
    def largest(self, axis: str, total: str) -> str:
        loop, found = vars(self._engine.snapshot().base.loop), list[Largest]()
        search = self._engine.recompute().largest
        self._change(lambda: found.append(search(axis, total=total, **loop)))
        self._page.show_plan(self._engine.snapshot())
        return found[0].headline

    @command()
    def trace(self, graph: str) -> dict[str, Any]:
        return dict(self._stored("profile", graph).trace())

    @command("Making the page")
    def page(self, source: bool) -> Download:
        html, omissions = page_html(self._engine, self._engine.snapshot(), source)
        return {"data": html, "omissions": omissions}

    @command("Saving the session")
    def archive(self, inputs: bool) -> Download:
        data, omissions = archive_of(self._engine, self._engine.snapshot(), inputs)
        return {"data": base64.b64encode(data).decode(), "omissions": omissions}


def _judged_by(samples: str, metric: str, limit: str) -> dict[str, Any]:
    """The arguments that these fields of the page stand for."""
    try:
        bound = float(limit) if limit.strip() else None
    except ValueError:
        raise UsageError("A limit is a number such as 0.05.") from None
    return {"samples": samples_named(samples), "metric": metric_named(metric), "limit": bound}


_SHOWN_IN_THE_PANE = (OptimizerError, CrashError)
