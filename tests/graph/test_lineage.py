import numpy as np
import pytest

from gdebug.examples import small_cnn
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Node, Value
from tests.models import LOOP_INPUTS, conv_bn_relu, normal, parse


def bias_gelu():
    return parse(
        """g (float[2,3,8] x) => (float[2,3,8] y) {
            ["/mlp/up/MatMul"] m = MatMul(x, w)
            ["/mlp/up/Add"] a = Add(m, b)
            ["/mlp/act/Gelu"] g = Gelu(a)
            [same] i = Identity(g)
            [last] y = Sin(i)
        }""",
        opset=20,
        w=normal(8, 8),
        b=normal(8),
    )


def test_a_fused_node_knows_its_origins_scope_and_pass(debug):
    s = debug(bias_gelu())
    s.passes.disable("MatMulAddFusion")
    product, fused, last = s.optimized.nodes
    assert (fused.op, fused.domain) == ("BiasGelu", "com.microsoft")
    assert fused.origins == ("/mlp/up/Add", "/mlp/act/Gelu")
    assert (fused.scope, fused.created_by) == (("mlp", "act"), "BiasGeluFusion")
    assert (product.origins, product.created_by) == (("/mlp/up/MatMul",), None)
    assert last.origins == ("last",)
    assert s.diff().to_dict() == {
        "kept": ["/mlp/up/MatMul", "last"],
        "changed": [],
        "added": [fused.name],
        "removed": ["/mlp/up/Add", "/mlp/act/Gelu", "same"],
    }


def test_a_node_whose_inputs_changed_places_is_not_kept(debug):
    body = "c = Less(x, z) [not] n = Not(c) [where] y = Where(n, x, z)"
    s = debug(parse(f"g (float[4] x, float[4] z) => (float[4] y) {{ {body} }}"))
    where = s.optimized.by_name["where"]
    assert s.diff().changed == ("where",)
    assert (where.origins, where.created_by) == (("not", "where"), "NotWhereFusion")


def test_each_rule_of_a_chain_gets_its_credit(debug):
    body = """a = Conv(x, w) b = BatchNormalization(a, s, s, s, s) m = Mul(b, k) n = Add(m, k)
        y = Sin(n)"""
    weights = {"w": normal(3, 3, 1, 1), "s": abs(normal(3)), "k": normal(3, 1, 1)}
    model = parse(f"g (float[1,3,8,8] x) => (float[1,3,8,8] y) {{ {body} }}", **weights)
    [rewrite] = debug(model, level="extended").diff().rewrites
    assert set(rewrite.passes) == {"ConvBNFusion", "ConvMulFusion", "ConvAddFusion"}


def test_the_helpers_of_a_rewrite_share_its_origins(debug):
    made = debug(bias_gelu()).optimized.nodes[:3]
    assert [node.op for node in made] == ["Reshape", "Gemm", "Reshape"]
    assert {(n.origins, n.created_by) for n in made} == {
        (("/mlp/up/MatMul", "/mlp/up/Add"), "MatMulAddFusion")
    }


def test_each_node_of_an_op_that_the_runtime_spells_out_comes_from_it(debug):
    model = parse(
        """g (float[4,8] x, int64[4] labels) => (float y) {
            [loss] y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, labels)
        }"""
    )
    nodes = debug(model).optimized.nodes
    assert len(nodes) > 10
    assert {node.origins for node in nodes} == {("loss",)}


@pytest.mark.parametrize(
    ("stage", "maker"), [("onnxruntime", "ConvBNFusion"), ("onnxscript", "FuseBatchNormIntoConv")]
)
def test_the_rule_gets_the_credit_not_its_container(debug, stage, maker):
    s = debug(conv_bn_relu())
    s.passes.enable(stage)
    s.configure(level="basic")
    assert (s.optimized.nodes[0].origins, s.optimized.nodes[0].created_by) == (
        ("conv", "norm"),
        maker,
    )
    assert s.diff().changed == (("conv",) if stage == "onnxruntime" else ())


def test_a_pass_gets_the_credit_though_another_would_stand_in_for_it(debug):
    model = parse(
        """g (float[2,8] x) => (float[2,8] y) {
            m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) p = Pow(d, two)
            v = ReduceMean<axes = [-1]>(p)
            e = Add(v, eps) r = Sqrt(e) n = Div(d, r) k = Mul(n, w) y = Add(k, b)
        }""",
        opset=17,
        two=np.float32(2),
        eps=np.float32(1e-5),
        w=normal(8),
        b=normal(8, seed=1),
    )
    (node,) = debug(model).optimized.nodes
    assert (len(node.origins), node.created_by) == (9, "LayerNormFusionL1")


@pytest.mark.slow
def test_each_convolution_leads_to_its_own_original_through_layout_changes(debug, device):
    s = debug(small_cnn(), device=device)
    convs = [node for node in s.optimized.nodes if "Conv" in node.op]
    found = [[o for o in node.origins if o.endswith("/Conv")] for node in convs]
    assert found == [[node.name] for node in s.exported.nodes if node.op == "Conv"]
    assert all(node.origins for node in s.optimized.nodes)
    assert all(value.nbytes for value in s.optimized.values.values())


def test_nodes_inside_bodies_have_lineage(debug):
    from tests.models import loop

    s = debug(loop(), LOOP_INPUTS)
    body = s.optimized.node("loop").subgraphs["body"]
    assert body.node("minus").origins == ("minus",)
    assert s.exported.node("loop").captures == ("one", "step")


@pytest.mark.parametrize("stage", ["onnxruntime", "onnxscript"])
def test_an_inlined_function_leads_to_its_call(debug, stage):
    s = debug(
        parse(
            """g (float[2] x) => (float[2] y) { [call] a = local.Wave(x) [last] y = Abs(a) }
            <domain: "local", opset_import: ["" : 18]> Wave (p) => (q) { t = Sin(p) q = Cos(t) }"""
        )
    )
    s.passes.enable(stage)
    assert [node.op for node in s.exported.node("call").subgraphs["function"].nodes] == [
        "Sin",
        "Cos",
    ]
    assert [node.origins for node in s.optimized.nodes] == [("call",), ("call",), ("last",)]
    np.testing.assert_array_equal(
        s.run("exported").resume().value("y"), s.run().resume().value("y")
    )


def test_lineage_that_cannot_be_told_is_left_empty():
    def line(stem):
        names = ["x", *(f"{stem}{at}" for at in range(39)), "y"]
        nodes = [
            Node(f"{stem}-{at}", "Sin", (names[at],), (names[at + 1],), origins=(f"{stem}-{at}",))
            for at in range(40)
        ]
        return Graph(
            tuple(nodes),
            {n: Value(n, "float32", (1,), "activation") for n in names},
            ("x",),
            ("y",),
        )

    assert {node.origins for node in link(line("old"), line("new"), Evidence()).nodes} == {()}
