"""All that the public API says of a session that was loaded without its model."""

import json

import gdebug

SIDES = ("exported", "optimized")


def _typed_ops(graph):
    """Settings that the first release did not show, such as `block`, show in these."""
    return sorted(
        " ".join([node.op, *(str(graph.values[name].dtype) for name in node.outputs if name)])
        for node in graph.nodes
    )


def choices(session):
    """What the user chose. It is the same with and without the model."""
    found = {
        "settings": session.settings,
        "enabled": {switch.name: switch.enabled for switch in session.passes},
        "selection": session.selection and session.selection.name,
        "breakpoints": list(map(str, session.breakpoints)),
        "ops": {side: _typed_ops(getattr(session, side)) for side in SIDES},
    }
    if session.settings["train"]:
        found["plan"] = sorted(session.recompute.plan)
    return found


def _held(ask):
    try:
        return ask()
    except gdebug.SetupError:  # the file does not hold it
        return None


def _switched(session, name):
    """The graph that the file holds for one switch flipped."""
    switch, undo = session.passes.disable, session.passes.enable
    if not session.passes[name].enabled:
        switch, undo = undo, switch
    switch(name)
    try:
        return _held(lambda: [node.name for node in session.optimized.nodes])
    finally:
        undo(name)


def answers(session, switches):
    """As plain JSON. `switches` names the passes to flip, one at a time."""
    found = {
        "choices": choices(session),
        "diff": session.diff().to_dict(),
        "passes": {entry["name"]: entry for entry in session.passes.to_dict()["passes"]},
        "created_by": [node.created_by for node in session.optimized.nodes],
        "compare": _held(lambda: session.compare().to_dict()),
        "blame": _held(lambda: session.blame().to_dict()),
    }
    for side in SIDES:
        found[side] = {
            "graph": getattr(session, side).to_dict(),
            "memory": session.memory(side).to_dict(),
            "profile": _held(lambda side=side: session.profile(side).to_dict()),
            "trace": _held(lambda side=side: session.profile(side).trace()),
        }
    if session.settings["train"]:
        found["recompute"] = session.recompute.to_dict()
    found["switched"] = {name: _switched(session, name) for name in switches}
    return json.loads(json.dumps(found))
