"""The kernel's end of the page, with no browser: documents, requests and the job thread."""

import json
import threading

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import gdebug
from gdebug.examples import small_cnn
from gdebug.progress import check_cancelled
from gdebug.session import engine_of
from gdebug.ui import cells, presenter
from gdebug.ui.commands import Commands
from gdebug.ui.jobs import Job, JobThread
from gdebug.ui.presenter import Presenter
from gdebug.ui.protocol.messages import DOCUMENT_TYPES


class Page:
    """Holds what was sent, as the browser would."""

    def __init__(self, session):
        self.presenter = Presenter(engine_of(session))
        self.texts, self.messages = dict(self.presenter.texts), []
        self.presenter.send = lambda texts, _: (
            self.texts.update(texts),
            self.messages.append(texts),
        )
        self.commands = Commands(self.presenter)
        self.presenter.start()

    def __getitem__(self, name):
        self.presenter.jobs.wait()
        return msgspec.json.decode(self.texts[name], type=DOCUMENT_TYPES[name])

    def ask(self, method, **arguments):
        replies = []
        self.commands.handle({"id": "1", "method": method, "arguments": arguments}, replies.append)
        self.presenter.jobs.wait()
        return replies[0]


def training(debug):
    layers = (layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.0)))
    return debug(nn.Sequential(*layers), torch.ones(64, 32), train=True, loss=torch.sum)


def test_a_switch_sends_the_right_graph_and_not_the_left_again(fake):
    page = Page(fake)
    assert (page["left"]["count"], page["right"]["count"]) == (4, 2)
    assert page["diff"]["left"] == {"negative1": "removed", "negative2": "removed"}
    page.messages.clear()
    assert "error" not in page.ask("switch", names=["CancelNegations"], on=False)
    sent = [name for message in page.messages for name in message]
    assert (page["right"]["count"], page["status"]["busy"]) == (4, False)
    assert (sent.count("left"), sent.count("right"), sent.count("state")) == (0, 1, 1)


def test_a_switchs_reply_comes_after_the_list_that_shows_it(fake):
    page, heard = Page(fake), []
    request = {"method": "switch", "arguments": {"names": ["CancelNegations"], "on": False}}
    assert next(p for p in page["state"]["passes"] if p["name"] == "CancelNegations")["enabled"]
    page.commands.handle(request, lambda _reply: heard.append(json.loads(page.texts["state"])))
    page.presenter.jobs.wait()
    assert not next(p for p in heard[0]["passes"] if p["name"] == "CancelNegations")["enabled"]


def test_controls_and_reasons_come_from_the_backends_declarations(fake):
    page = Page(fake)
    control = next(c for c in page["state"]["controls"] if c["name"] == "copies")
    assert (control["label"], control["choices"]) == ("Copies", ["1", "2", "3"])
    assert page["state"]["unavailable"]["profile"] == page.ask("analyze", name="profile")["error"]
    page.ask("configure", settings={"copies": "3"})
    assert page["left"]["count"] == 12


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("close", {}), ("switch", {"names": 3}), ("move", {"graph": "exported", "how": "__init__"})],
)
def test_a_request_of_another_type_is_refused(fake, method, arguments):
    assert "knows no such request" in Page(fake).ask(method, **arguments)["error"]


def test_either_pane_shows_any_graph_and_follows_a_run(fake):
    fake.passes.enable("SinToCos")
    page = Page(fake)
    assert page["state"]["graphs"] == ["exported", "tidy", "optimized"]
    page.ask("show", side="left", graph="tidy")
    assert page["left"]["name"] == "tidy"
    assert page["diff"] == {"left": {"sin0": "removed"}, "right": {"sin0": "added"}}
    fake.run("exported").step()
    assert page["run"]["graph"] in (page["left"]["name"], page["right"]["name"])
    page.ask("show", side="right", graph="tidy")
    fake.passes.disable("SinToCos")
    assert (page["left"]["name"], page["right"]["name"]) == ("exported", "optimized")


def test_the_selection_is_the_same_on_both_sides(fake):
    page = Page(fake)
    assert page["right"]["name"] == "optimized"
    page.ask("select", graph="optimized", name="exp3")
    assert fake.selection is fake.optimized.node("exp3")
    page.ask("move", graph="exported", how="step")
    assert (page["selection"]["name"], fake.selection.name) == ("sin0", "sin0")


def test_a_run_on_earlier_inputs_is_not_shown_as_current(fake):
    page = Page(fake)
    page.ask("move", graph="exported", how="step")
    fake.configure(inputs=[3.0, 4.0, 5.0])
    assert page["run"]["graph"] is None
    page.ask("move", graph="exported", how="step")
    shown = page.ask("inspect", graph="exported", value="sin0_out", window={})["result"]
    assert shown["summary"]["max"] == pytest.approx(np.sin(3.0))


def test_memory_from_a_cell_reaches_the_page_and_so_does_its_measurement(debug):
    session = debug(small_cnn())
    page = Page(session)
    memory = session.memory()
    assert page["memory"]["optimized"]["peak_bytes"] == memory.peak_bytes
    peak = memory.measured().peak_bytes
    assert page["memory"]["optimized"]["measured"]["reuse_off"]["peak_bytes"] == peak


def test_results_leave_with_their_setting_and_come_back_with_it(fake):
    page = Page(fake)
    for name in ("memory", "compare"):
        page.ask("analyze", name=name)
    fake.passes.disable("CancelNegations")
    assert (list(page["memory"]), page["compare"]) == (["exported"], None)
    fake.passes.reset()
    assert (len(page["memory"]), page["compare"]["optimized"]["ok"]) == (2, True)


def test_a_frontier_of_the_old_setting_is_not_shown_under_the_new(debug, monkeypatch):
    session = training(debug)
    page, planner = Page(session), engine_of(session).snapshot().step.planner
    found = planner.frontier()
    monkeypatch.setattr(
        planner, "frontier", lambda: (session.passes.disable("RemoveNoOps"), found)[1]
    )
    page.ask("analyze", name="frontier")
    assert page["frontier"] is None
    monkeypatch.undo()
    session.passes.reset()
    assert len(page["frontier"]["optimized"]["points"]) == len(found)
    page.ask("plan", how="take", peak=found[-1].peak_bytes)
    assert page["frontier"] and page["recompute"]["peak_bytes"] == found[-1].peak_bytes


def test_a_slow_graph_of_an_earlier_setting_is_never_sent(fake):
    backend, began, go_on = engine_of(fake).snapshot().backend, threading.Event(), threading.Event()
    backend.before_optimizing = lambda config: (began.set(), go_on.wait())
    page = Page(fake)
    began.wait()
    fake.configure(copies=2)
    go_on.set()
    assert page["right"]["count"] == 4
    assert [json.loads(m["right"])["count"] for m in page.messages if "right" in m] == [4]


def test_an_optimizers_error_is_shown_and_a_retry_clears_it(fake):
    def fail(config):
        raise gdebug.OptimizerError("It broke.")

    backend = engine_of(fake).snapshot().backend
    backend.before_optimizing = fail
    page = Page(fake)
    assert (page["status"]["error"], page["left"]["count"], page["right"]) == ("It broke.", 4, None)
    backend.before_optimizing = lambda config: None
    page.ask("retry")
    assert (page["status"], page["right"]["count"]) == ({"busy": False}, 2)


def test_a_job_that_shares_torchs_state_waits_for_the_running_cell(debug):
    page = Page(debug(nn.ReLU(), torch.ones(2), target="torch"))
    assert not page["status"]["busy"]
    cell, order = cells._Cells(), []
    cell.begin()
    message = {"id": "1", "method": "move", "arguments": {"graph": "exported", "how": "step"}}
    page.commands.handle(message, lambda _: order.append("job"))
    threading.Event().wait(0.2)
    order.append("cell")
    cell.end()
    assert (page["run"]["position"], order) == (1, ["cell", "job"])


def test_jobs_run_in_order_and_a_change_cancels_only_those_that_allow_it():
    jobs, gate, done = JobThread(), threading.Event(), []

    def job(name, **options):
        def work():
            try:
                check_cancelled()
                done.append(name)
            except gdebug.Cancelled:
                done.append(f"{name} cancelled")

        return Job(work, **options)

    jobs.submit(Job(gate.wait))
    for each in (job("a", key="k"), job("b", cancel_on_change=True), job("c"), job("d", key="k")):
        jobs.submit(each)
    jobs.cancel()
    gate.set()
    jobs.wait()
    assert done == ["b cancelled", "c", "d"]


@pytest.mark.slow
def test_the_page_chooses_the_loop_and_finds_the_largest_batch(debug):
    session = training(debug)
    page = Page(session)
    page.ask("loop", optimizer="sgd")
    page.ask("loop", accumulate=2)
    assert "accumulate" in page.ask("loop", accumulate=0)["error"]
    said = page.ask("largest", axis="batch", total="200 KiB")["result"]
    shown, size = page["recompute"], session.settings["dims"]["batch"]
    assert f"is {size};" in said and shown["sizes"] == {"batch": size}
    tops = map(sum, zip(*shown["iteration"]["parts"].values(), strict=True))
    assert max(tops) == session.recompute.footprint("sgd", 2).total_bytes <= 200 << 10


def test_a_page_that_only_waits_gets_nothing_twice_that_is_on_its_way(fake, monkeypatch):
    monkeypatch.setattr(presenter, "_UNDER_WAY_SECONDS", 3600)
    page = Page(fake)
    assert page["right"]["count"] == 2

    def resent(is_lost):
        page.messages.clear()
        page.ask("resend", is_lost=is_lost)
        return any("right" in message for message in page.messages)

    assert (resent(False), resent(True)) == (False, True)
    monkeypatch.setattr(presenter, "_UNDER_WAY_SECONDS", 0)
    assert resent(False)
