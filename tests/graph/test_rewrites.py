from gdebug.examples import small_cnn
from tests.models import normal, parse, plain_saved


def three_layers():
    layers = [f"[m{n}] a{n} = MatMul(x{n}, w) [b{n}] x{n + 1} = Add(a{n}, b)" for n in range(3)]
    return parse(
        f"""g (float[2,8] x0) => (float[2,8] y) {{
            {" ".join(layers)} [same] i = Identity(x3) [last] y = Sin(i)
        }}""",
        w=normal(8, 8),
        b=normal(8),
    )


def test_a_diff_leads_with_a_row_for_each_kind_of_rewrite(debug):
    s = debug(three_layers())
    fusion, removal = s.diff().rewrites
    assert [each.before for each in fusion.occurrences] == [(f"m{n}", f"b{n}") for n in range(3)]
    assert (fusion.nodes, removal.nodes) == (-3, -1)
    _, _, _, *rows, total = str(s.diff()).partition("\n\n")[0].splitlines()
    assert total == "8 → 4 nodes"
    assert [" ".join(row.split()) for row in rows] == [
        "−3 3× MatMul + Add → Gemm, by MatMulAddFusion",
        "−1 1× Identity removed, by EliminateIdentity",
    ]
    assert "3× MatMul + Add → Gemm" in s.diff()._repr_html_()
    s.configure(level="disable")
    assert list(s.diff().rewrites) == []


def test_the_rows_hold_each_change_once_and_add_up_to_the_runtimes_own_count(debug, tmp_path):
    model = small_cnn()
    diff = debug(model).diff()
    saved = plain_saved(model, tmp_path)
    assert sum(row.nodes for row in diff.rewrites) == len(saved.graph.node) - len(model.graph.node)
    found = [each for row in diff.rewrites for each in row.occurrences]
    assert sorted(n for each in found for n in each.before) == sorted(diff.removed + diff.changed)
    assert sorted(n for each in found for n in each.after) == sorted(diff.added + diff.changed)


def test_a_rewrite_in_a_body_is_counted_and_the_total_says_so(debug):
    s = debug(
        parse("""g (bool c, float[2] x) => (float[2] y) {
            [choose] y = If(c) <
                then_branch = a () => (float[2] p) { [same] i = Identity(x) p = Sin(i) },
                else_branch = b () => (float[2] q) { q = Cos(x) }>
        }""")
    )
    assert [row.pattern for row in s.diff().rewrites] == ["If changed", "Identity removed"]
    assert "4 → 3 nodes, with those in bodies" in str(s.diff())


def test_a_diff_still_prints_when_its_passes_can_no_longer_be_found(debug):
    s = debug(three_layers())
    diff = s.diff()
    s.close()
    assert [str(row) for row in diff.rewrites] == ["3× MatMul + Add → Gemm", "1× Identity removed"]
    assert "Not all passes are known: " in str(diff)
