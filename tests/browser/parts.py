def panes(debugger):
    return [
        debugger.get_by_role("region", name=f"{side} graph") for side in ("Exported", "Optimized")
    ]


def button(debugger, name):
    return debugger.get_by_role("button", name=name, exact=True)


def switch(debugger, name):
    return debugger.get_by_role("checkbox", name=name, exact=True)


def suggested(debugger, label, offer):
    """Picks from the list behind the arrow of a box."""
    debugger.get_by_label(label, exact=True).locator("+ select").select_option(offer)


def inspector(debugger):
    return debugger.get_by_role("complementary", name="Inspector")


def find(debugger, text):
    debugger.get_by_role("searchbox").fill(text)
    debugger.get_by_role("searchbox").press("Enter")


def is_within(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    return all(
        b[at] <= a[at] and a[at] + a[size] <= b[at] + b[size]
        for at, size in (("x", "width"), ("y", "height"))
    )
