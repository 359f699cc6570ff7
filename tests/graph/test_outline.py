from collections import Counter

import pytest

from gdebug.examples import small_cnn
from gdebug.graph.outline import inherit_outline, outline
from gdebug.graph.sizes import evaluate
from tests.models import chain, parse


def test_repeated_scopes_stack_behind_the_first_on_both_sides(debug):
    s = debug(small_cnn())
    paths = outline(s.exported)
    assert [box.label for box in paths["/block.0/Add"]] == ["block.0"]
    assert [(box.label, box.repeats) for box in paths["/block.2/Add"]] == [
        ("block.1 … 3", 3),
        ("block.2", 0),
    ]
    right = inherit_outline(s.optimized, s.exported, paths)
    assert all(right[node.name][-1].id == ".".join(node.scope) for node in s.optimized.nodes)


def test_a_graph_without_scopes_is_cut_at_its_residual_joints(debug):
    steps = ["Sin", "Cos", "Tanh", "Abs", "Neg", "Relu", "Erf", "Sigmoid"]
    lines = []
    for block in range(12):
        names = [f"x{block}", *(f"v{block}_{at}" for at in range(8))]
        lines += [
            f"[b{block}_{at}] {names[at + 1]} = {op}({names[at]})" for at, op in enumerate(steps)
        ]
        lines.append(f"[b{block}_8] x{block + 1} = Add(x{block}, {names[-1]})")
    paths = outline(
        debug(parse(f"g (float[2] x0) => (float[2] x12) {{ {' '.join(lines)} }}")).exported
    )
    assert {name.partition("_")[0][1:] for name in paths} == set(map(str, range(12)))
    assert all(
        path[-1].label == f"auto group {name.partition('_')[0][1:]}" for name, path in paths.items()
    )
    assert paths["b5_0"][0].repeats == 11


def test_no_level_of_a_long_graph_is_too_large_to_lay_out(debug):
    children = {}
    for name, path in outline(debug(chain(3000)).exported).items():
        ids = ["", *(box.id for box in path), name]
        children.update(zip(ids[1:], ids, strict=False))
    assert max(Counter(children.values()).values()) <= 48


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2*seq + 1", 11),
        ("Min(3, seq)", 3),
        ("floor(seq/2)", 2),
        ("a b", 7),
        ("seq/2", None),
        ("other", None),
        ("__import__('os')", None),
        ("1/0", None),
        ("?", None),
    ],
)
def test_symbolic_dimensions_are_worked_out_or_left_unknown(text, size):
    assert evaluate(text, {"seq": 5, "a b": 7}) == size
