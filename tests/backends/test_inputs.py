"""The user's inputs in each form, and the inputs that are made up."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import gdebug
from tests.models import bound_inputs, normal, parse, plain_run

PAIR = "g (float[n,2] x, int64[n] k) => (float[n,2] y) { y = Gather(x, k) }"
X, K = normal(3, 2), np.array([2, 0, 1])


@pytest.fixture
def taken(debug):
    """The inputs that a session would run on. Asking a run for them would start a worker."""
    return lambda *arguments, **options: bound_inputs(debug(*arguments, **options))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, data in expected.items():
        np.testing.assert_array_equal(found[name], data, strict=True)


@pytest.mark.parametrize("form", ["unnamed", "named", "parent", "npy tuple", "npy dict", "arr_0"])
def test_inputs_are_read_from_files(taken, tmp_path, form):
    folder = tmp_path / "test_data_set_0"
    folder.mkdir()
    for at, (name, data) in enumerate([("k", K), ("x", X)][:: 1 if form == "named" else -1]):
        tensor = numpy_helper.from_array(data, name if form == "named" else "")
        onnx.save_tensor(tensor, folder / f"input_{at}.pb")
        np.save(tmp_path / name, data)
    onnx.save_tensor(numpy_helper.from_array(X), folder / "output_0.pb")
    np.savez(tmp_path / "both", X, K)
    given = {
        "parent": tmp_path,
        "npy tuple": (tmp_path / "x.npy", str(tmp_path / "k.npy")),
        "npy dict": {"k": tmp_path / "k.npy", "x": folder / "input_0.pb"},
        "arr_0": tmp_path / "both.npz",
    }.get(form, folder)
    assert_same(taken(parse(PAIR), given), {"x": X, "k": K})


def test_test_data_is_ordered_by_number_and_may_hold_sequences(taken, tmp_path):
    ends = ", ".join(f"float v{at}" for at in range(11))
    model = parse(f"g ({ends}, seq(float[?]) s) => (float y) {{ y = Neg(v0) }}")
    for at in range(11):
        onnx.save_tensor(numpy_helper.from_array(np.float32(at)), tmp_path / f"input_{at}.pb")
    (tmp_path / "input_11.pb").write_bytes(numpy_helper.from_list([X[0]]).SerializeToString())
    found = taken(model, tmp_path)
    assert [found[f"v{at}"] for at in range(11)] == list(range(11))
    np.testing.assert_array_equal(found["s"], [X[0]])


def test_bad_input_files_are_named_and_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "objects.npz", x=np.array([Trap()]))
    (tmp_path / "cut.pb").write_bytes(numpy_helper.from_array(X).SerializeToString()[:-3])
    elsewhere = numpy_helper.from_array(X)
    onnx.external_data_helper.set_external_data(elsewhere, "cut.pb")
    (tmp_path / "far.pb").write_bytes(elsewhere.SerializeToString())
    for name, message in {
        "objects.npz": "plain arrays",
        "cut.pb": "cut short",
        "far.pb": "another file",
        "": "no test data",
    }.items():
        with pytest.raises(gdebug.InputError, match=message):
            gdebug.debug(parse(PAIR), tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("float[1]", 0.1, np.array([0.1], np.float32)),
        ("int64", 3.0, np.array(3)),
        ("float[2]", [np.ones(2, np.float32)], np.ones(2, np.float32)),
        ("float[1,2]", [np.ones(2, np.float32)], np.ones((1, 2), np.float32)),
        ("float[2]", np.array([0.5, np.nan]), np.array([0.5, np.nan], np.float32)),
        ("float[1]", np.array([2], ">f4"), np.array([2], np.float32)),
        ("bool[2]", [0, 1], np.array([False, True])),
        ("float[1]", np.array([0.1]), "is float64, but the model takes float32"),
        ("float[1]", [np.array([0.1])], "is float64"),
        ("float16[1]", [1e9], "takes float16"),
        ("float[1]", [2**24 + 1], "is int64"),
        ("uint8[1]", [-1], "takes uint8"),
        ("float[1]", np.array([1j]), "is complex128"),
        ("float[2]", [1, None], "not an array of float32"),
        ("float[2,2]", [[1], [1, 2]], "not an array"),
    ],
)
def test_a_value_is_converted_only_if_nothing_is_lost(taken, kind, given, expected):
    model = parse(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    if isinstance(expected, str):
        with pytest.raises(gdebug.InputError, match=f'"x".*{expected}'):
            taken(model, given)
    else:
        assert_same(taken(model, given), {"x": expected})


def decoder(total="total", past="past"):
    """The mask is added to the scores of all keys, so it must cover the old and the new."""
    return parse(
        f"""g (int64[batch,seq] input_ids, int64[batch,"{total}"] attention_mask,
               int64[batch,seq] position_ids, float[batch,2,"{past}",4] past_key,
               bool[1] use_cache_branch) => (float[?,2,?,?] y, float[?,2,?,4] present_key) {{
            e = Gather(words, input_ids) p = Gather(places, position_ids) h = Add(e, p)
            q = Transpose<perm = [0, 2, 1, 3]>(h)
            present_key = Concat<axis = 2>(past_key, q)
            k = Transpose<perm = [0, 1, 3, 2]>(present_key) s = MatMul(q, k)
            f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, axes) y = Add(s, m)
        }}""",
        words=normal(9, 2, 4),
        places=normal(64, 2, 4),
        axes=np.array([1, 2]),
    )


@pytest.mark.parametrize(
    ("total", "dims", "past", "new"),
    [
        ("total", {}, 16, 16),
        ("total", {"past": 5, "seq": 3, "batch": 2}, 5, 3),
        ("total", {"total": 7, "seq": 3}, 4, 3),
        ("total", {"past": 0}, 0, 16),
        ("past + 1", {}, 16, 1),
        ("past + 1", {"seq": 4}, 16, 4),
        ("past + seq", {"past": 2}, 2, 16),
        ("seq", {"seq": 3}, 16, 3),
    ],
)
def test_made_up_inputs_of_a_decoder_agree(taken, total, dims, past, new):
    inputs = taken(decoder(total), dims=dims)
    assert plain_run(decoder(total), inputs)["y"].shape[2:] == (new, past + new)
    assert inputs["position_ids"][-1].tolist() == list(range(past, past + new))
    assert inputs["attention_mask"].all()
    assert inputs["use_cache_branch"] == [past > 0]


def test_a_decoder_is_stepped_and_resized(debug):
    s = debug(decoder(), bound_inputs(debug(decoder())))
    s.configure(dims={"past": 3, "seq": 2})
    assert s.run().resume().outputs["y"].shape == (1, 2, 2, 5)
    assert s.optimized.values["y"].nbytes == 2 * 2 * 5 * 4
    assert s.compare().ok


def test_a_cache_is_known_by_its_use_whatever_its_name(taken):
    model = decoder()
    model.graph.input[3].name = model.graph.node[4].input[0] = "arg3"
    model.graph.input[3].type.tensor_type.shape.dim[0].dim_param = "s7"
    assert plain_run(model, taken(model, dims={"s7": 3}))["y"].shape == (3, 2, 16, 32)


def test_grouped_query_attention_gets_lengths_that_agree(debug):
    model = parse(
        """g (float[1,seq,16] query, float[1,seq,16] k, float[1,seq,16] v,
              float[1,1,past,16] past_key, float[1,1,past,16] past_value,
              int32[1] seqlens_k, int32[1] total_sequence_length) => (float[1,seq,16] y) {
            y, pk, pv = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                query, k, v, past_key, past_value, seqlens_k, total_sequence_length)
        }"""
    )
    s = debug(model, dims={"seq": 2, "past": 5})
    run = s.run().resume()
    assert (run.value("seqlens_k"), run.value("total_sequence_length")) == ([6], [7])
    np.testing.assert_allclose(run.outputs["y"], plain_run(model, bound_inputs(s))["y"])


@pytest.mark.parametrize(
    ("text", "weights", "shape"),
    [
        (
            "(float[b,t] x) => (float[?,?,?] y) { u = Unsqueeze(x, one)"
            " c = Conv<strides = [20]>(u, w) y = MaxPool<kernel_shape = [3], strides = [2]>(c) }",
            {"one": np.array([1]), "w": normal(2, 1, 40)},
            (1, 2, 16),
        ),
        (
            "(float[b,c,h,w] x) => (float[?,?,?] y) { p = Conv<strides = [16, 16]>(x, k)"
            " r = Reshape(p, to) t = Transpose<perm = [0, 2, 1]>(r) y = Add(t, places) }",
            {"k": normal(2, 1, 16, 16), "to": np.array([0, 2, -1]), "places": normal(1, 36, 2)},
            (1, 36, 2),
        ),
        ("(float[b,f] x) => (float[?,?] y) { y = MatMul(x, w) }", {"w": normal(7, 3)}, (1, 3)),
    ],
    ids=["audio", "patches", "features"],
)
def test_open_sizes_follow_from_the_weights(taken, text, weights, shape):
    model = parse(f"g {text}", **weights)
    assert ReferenceEvaluator(model).run(None, taken(model))[0].shape == shape


def test_a_failure_on_made_up_inputs_says_that_they_are(debug):
    model = parse("g (float[n] x) => (float[5] y) { y = Reshape(x, to) }", to=np.array([5]))
    with pytest.raises(gdebug.RunError, match=r"made up.*dims="):
        debug(model).run().resume()


def test_lengths_and_factors_are_meaningful(taken):
    ends = "int64[b,n] text, int64[b] text_lengths, float[3] scales"
    inputs = taken(parse(f"g ({ends}) => (float[3] y) {{ y = Neg(scales) }}"), dims={"n": 9})
    assert (inputs["text_lengths"].tolist(), inputs["scales"].tolist()) == ([9], [1, 1, 1])


def test_a_size_that_is_an_expression_follows_a_resize(debug):
    model = parse('g (float[n] a, float["2*n"] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }')
    s = debug(model, ([1, 2], [3, 4, 5, 6]))
    s.configure(dims={"n": 3})
    assert s.run().resume().outputs["y"].tolist() == [1, 2, 1, 3, 4, 5, 6, 3, 4]


def test_a_tokenizers_output_is_fitted_to_the_model(taken):
    core = Tokenizer(models.WordLevel({"pad": 0, "a": 1, "b": 2}, "pad"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="pad")
    for given in (
        core.encode("a b a"),
        core.encode_batch(["a b a"]),
        tokenizer("a b a", return_token_type_ids=True, return_offsets_mapping=True),
        tokenizer(["a b a"], return_tensors="pt"),
    ):
        inputs = taken(decoder(), given)
        assert inputs["input_ids"].tolist() == [[1, 2, 1]]
        assert inputs["position_ids"].tolist() == [[0, 1, 2]]
        assert plain_run(decoder(), inputs)["y"].shape == (1, 2, 3, 3)
    with pytest.raises(gdebug.InputError, match="padding=True"):
        taken(decoder(), tokenizer(["a", "a b"]))


def test_inputs_that_are_small_only_until_they_are_read_are_refused(debug, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<U0", "fortran_order": False, "shape": (10**10,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(gdebug.InputError, match="input_bytes"):
        debug(parse("g (string[n] x) => (string[n] y) { y = Identity(x) }"), tmp_path / "x.npy")
    with pytest.raises(gdebug.InputError, match=r"broadcast input.*input_bytes"):
        debug(parse(PAIR), (np.broadcast_to(np.float32(1), (10**11, 2)), K))
