import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, inspector, panes, switch

pytestmark = pytest.mark.browser
CELL = """import torch
def masked(x):
    h = x * 0 + 1
    if h.numel():
        torch._dynamo.graph_break()
    return h @ h
x = torch.tensor([[1, torch.inf], [2, 3]])
%gdebug masked x --target compile"""


def test_a_break_and_a_kernel_are_read_and_a_pass_is_blamed_by_mouse(notebook):
    book = notebook(CELL)
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_role("tab", name="Dynamo").click()
    debugger.get_by_role("list", name="Graph breaks").get_by_role("button").click()
    expect(inspector(debugger)).to_contain_text("torch._dynamo.graph_break()")
    debugger.get_by_role("tab", name="Kernel").click()
    debugger.locator(".gd-kernel").get_by_role("button", name="cpp_fused").click()
    expect(debugger.locator(".gd-kernel pre")).to_contain_text("void  kernel(")
    expect(panes(debugger)[1]).to_contain_text("extern_kernels.mm")

    debugger.get_by_role("tab", name="Compare").click()
    button(debugger, "Blame a pass").click()
    button(debugger, "Switch it off").click()
    expect(switch(book.debugger(), "constant_fold_uniform_value")).not_to_be_checked()
