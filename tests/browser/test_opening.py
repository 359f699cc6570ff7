import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, panes, switch

pytestmark = pytest.mark.browser
# The next module that is loaded, or the next large one, holds the page up for three seconds.
STALL = """(least) => {
    const create = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        if (blob.size < least) return create(blob);
        URL.createObjectURL = create;
        for (const end = performance.now() + 3000; performance.now() < end; );
        return create(blob);
    };
}"""
BREAK = """(name) => {
    const real = window[name];
    window[name] = function () {
        window[name] = real;
        throw new Error(`no ${name} today`);
    };
}"""
FAKE = """from gdebug.backends import registry
registry.BACKENDS["fake", False] = "tests.fake"
gdebug.debug(("sin", "negative", "negative"), [1.0, 2.0], target="fake")"""
LOSSY = """from gdebug.ui.widget import Debugger
send, until = Debugger._send, time.monotonic() + 2
Debugger._send = lambda *all, **named: time.monotonic() > until and send(*all, **named)
"""


def answers_a_switch(debugger):
    expect(panes(debugger)[1]).to_have_attribute("data-node-count", "1")
    switch(debugger, "CancelNegations").uncheck()
    expect(panes(debugger)[1]).to_have_attribute("data-node-count", "3")


def test_it_opens_after_any_delay_or_loss_and_a_failure_can_be_tried_again(notebook):
    book = notebook(FAKE, FAKE, LOSSY + FAKE)
    for number, least in enumerate((100_000, 0)):
        book.page.evaluate(STALL, least)
        book.run(number + 1)
        answers_a_switch(book.debugger(number))
    book.problems[:] = [p for p in book.problems if "Failed to initialize model" not in p]
    book.page.evaluate(BREAK, "Worker")
    output = book.run(3)
    expect(output.get_by_role("alert")).to_contain_text("no Worker today")
    button(output, "Try again").click()
    answers_a_switch(book.debugger(2))


def test_a_new_backend_gets_the_whole_page(notebook):
    book = notebook(
        FAKE.replace("gdebug.debug", "s = gdebug.debug") + "\ns", "s.passes.enable('break')"
    )
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    answers_a_switch(debugger)
    debugger.get_by_role("combobox", name="Copies").select_option("2")
    expect(left).to_have_attribute("data-node-count", "6")
    button(debugger, "Step").click()
    expect(debugger).to_contain_text("step 1 of 6")
    expect(right.locator(".cursor")).to_have_attribute("data-node", "sin0")

    debugger.get_by_role("tab", name="Profile").click()
    faded = debugger.get_by_title("The fake backend has no clock.").get_by_role("button")
    expect(faded).to_have_css("opacity", "0.45")
    faded.click()
    expect(debugger.get_by_role("alert")).to_contain_text("has no clock")

    switch(debugger, "CancelNegations").check()
    book.debugger()
    book.run(2)
    debugger.get_by_role("combobox", name="Graph in the left pane").select_option("tidy")
    tidy = debugger.get_by_role("region", name="tidy graph")
    expect(tidy).to_have_attribute("data-node-count", "2")
    tidy.locator('[data-node="sin3"]').click()
    expect(right.locator(".related")).to_contain_text("cos")
