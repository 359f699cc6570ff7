from dataclasses import FrozenInstanceError, astuple, replace

import pytest

from gdebug.graph.drafts import changed, made
from gdebug.graph.model import Node, Value


@pytest.mark.parametrize(
    ("kind", "items"),
    [(Node, ("a", "Relu", ("x",), ("y",))), (Value, ("y", "bool", (2,), "input"))],
)
def test_a_draft_ends_as_the_frozen_dataclass_itself(kind, items):
    first = made(kind, *items)
    second = changed(first, name="b")
    assert type(first) is type(second) is kind
    assert astuple(first) == astuple(kind(*items))
    assert astuple(second) == astuple(replace(first, name="b"))
    with pytest.raises(FrozenInstanceError):
        second.name = "c"
