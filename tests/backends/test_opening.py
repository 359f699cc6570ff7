import shutil

import numpy as np
import onnx
import pytest

import gdebug
from gdebug.examples import small_cnn
from tests.models import conv_bn_relu, inputs_of, normal, ops, parse, plain_run, plain_saved

PAIR = "g (float[n,2] x, int64[n] k) => (float[n,2] y) { y = Gather(x, k) }"
X, K = normal(3, 2), np.array([2, 0, 1])


@pytest.mark.parametrize("form", ["tuple", "dict", "lists", "npz", "int32"])
def test_inputs_are_taken_in_every_form(debug, tmp_path, form):
    np.savez(tmp_path / "in.npz", k=K, x=X)
    given = {
        "tuple": (X, K),
        "dict": {"k": K, "x": X},
        "lists": (X.tolist(), K.tolist()),
        "npz": tmp_path / "in.npz",
        "int32": (X, K.astype(np.int32)),
    }[form]
    np.testing.assert_array_equal(debug(parse(PAIR), given).run().resume().outputs["y"], X[K])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": X, "kk": K}, r'"k" is missing.*x \(float32\[n, 2\]\).*Did you mean k'),
        (X, "you gave 1"),
        ((X[:, :1], K), r'"x" has the shape \[3, 1\]'),
        ((X, K + 0.5), '"k" is float64, but the model takes int64'),
        ("missing.npz", "Cannot read the inputs"),
    ],
)
def test_wrong_inputs_are_refused_by_name(given, message):
    with pytest.raises(gdebug.InputError, match=message):
        gdebug.debug(parse(PAIR), given)


def test_made_up_inputs_are_seeded_and_valid(debug):
    model = parse(
        """g (int64[batch,seq] ids, float[batch,seq,1] mask) => (float[batch,seq,4] y) {
            e = Gather(table, ids) y = Mul(e, mask)
        }""",
        table=normal(7, 4),
    )
    first, second = (inputs_of(debug(model, dims={"batch": 5})) for _ in range(2))
    np.testing.assert_array_equal(first["ids"], second["ids"])
    assert first["ids"].shape == (5, 16)
    assert set(first["ids"].flat) == set(range(7))
    assert first["mask"].all()


def test_shapes_stay_symbolic_and_sizes_follow_dims(debug):
    model = parse(
        """g (float[batch,seq,8] x) => (float[?,?,?,?] y) {
            s = Shape<end = 2>(x) t = Concat<axis = 0>(s, heads)
            r = Reshape(x, t) y = Concat<axis = 1>(r, r)
        }""",
        heads=np.array([2, 4]),
    )
    s = debug(model, dims={"batch": 3, "seq": 5})
    assert (s.exported.values["r"].shape, s.exported.values["r"].shape_from) == (
        ("batch", "seq", 2, 4),
        "inference",
    )
    assert s.optimized.values["y"].shape[1] == "2*seq"
    s.configure(dims={"seq": 7})
    assert s.optimized.values["y"].nbytes == s.run().resume().outputs["y"].nbytes == 3 * 14 * 8 * 4


def test_unnamed_repeated_and_unsorted_nodes_open(debug):
    model = parse("g (float[2] x) => (float[2] y) { [n] y = Neg(b) [n] b = Cos(a) a = Sin(x) }")
    before = model.SerializeToString()
    s = debug(model)
    assert ops(s.exported) == ["Sin", "Cos", "Neg"]
    assert len({node.name for node in s.exported.nodes}) == 3
    assert s.compare().ok
    assert model.SerializeToString() == before


def save_with_external_data(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(
        small_cnn(),
        folder / "m.onnx",
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    return folder / "m.onnx"


def test_external_weights_are_read_and_left_untouched(debug, tmp_path):
    path = save_with_external_data(tmp_path / "mes modèles")
    before = {file: (file.read_bytes(), file.stat().st_nlink) for file in path.parent.iterdir()}
    s = debug(path)
    expected = plain_run(path, inputs_of(s))["head.add"]
    np.testing.assert_allclose(s.run().resume().outputs["head.add"], expected, 1e-4)
    assert {
        file: (file.read_bytes(), file.stat().st_nlink) for file in path.parent.iterdir()
    } == before


def test_large_weights_are_optimized_where_they_are_until_they_change(debug, tmp_path, monkeypatch):
    monkeypatch.setattr("gdebug.backends.onnx.ort.running._HEAVY_BYTES", 0)
    monkeypatch.setattr("gdebug.backends.onnx.model.weights._MOST_COPIED_EARLY", 0)
    path, copies, copy = save_with_external_data(tmp_path / "mes modèles"), [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copy(*paths)))
    s, changed = debug(path), debug(path)
    expected = sorted(node.op_type for node in plain_saved(path, tmp_path).graph.node)
    assert sorted(ops(s.optimized)) == sorted(ops(changed.optimized)) == expected
    assert not copies
    assert s.compare().ok and len(copies) == 1
    with path.with_name("w.bin").open("ab") as file:
        file.write(b"more")
    for session in (s, changed):
        session.configure(level="disable")
    assert "BatchNormalization" in ops(s.optimized)
    with pytest.raises(gdebug.ModelError, match="has changed since it was opened"):
        changed.diff()


def test_a_model_without_its_weights_still_shows(debug, tmp_path):
    path = save_with_external_data(tmp_path)
    (tmp_path / "w.bin").unlink()
    s = debug(path)
    assert ops(s.exported).count("Conv") == 9
    with pytest.raises(gdebug.ModelError, match=r"missing.*w\.bin"):
        s.diff()


def test_external_data_outside_the_folder_is_refused(tmp_path):
    model = onnx.load(save_with_external_data(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(gdebug.ModelError, match="outside the model's folder"):
        gdebug.debug(tmp_path / "in" / "m.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (conv_bn_relu().SerializeToString()[:200], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04", "PyTorch checkpoint"),
        (
            parse(
                "g (float x) => (float y) { [p] y = Add(x, z) [q] z = Neg(y) }"
            ).SerializeToString(),
            "cycle: q → p → q",
        ),
        (parse("g (float x) => (float y) { [p] y = Neg(z) }").SerializeToString(), '"p" reads "z"'),
    ],
    ids=["empty", "cut", "lfs", "html", "zip", "cycle", "dangling"],
)
def test_a_broken_file_gets_an_error_that_names_the_cause(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(gdebug.ModelError, match=message):
        gdebug.debug(tmp_path / "m.onnx")


@pytest.mark.parametrize("size", [4, 4096])
def test_two_weights_of_one_name_open_only_if_they_are_equal(debug, size):
    def twice(second):
        text = f"g (float[{size}] x) => (float[{size}] y) {{ y = Add(x, w) }}"
        model = parse(text, w=np.ones(size, "f4"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(second, "w"))
        return model

    x = normal(size)
    run = debug(twice(np.ones(size, "f4")), x).run().resume()
    np.testing.assert_array_equal(run.outputs["y"], x + 1)
    with pytest.raises(gdebug.ModelError, match='2 weights named "w", and they differ'):
        debug(twice(np.zeros(size, "f4")), x)


def test_a_model_that_the_runtime_refuses_still_shows(debug):
    s = debug(parse("g (float[2] x) => (float[2] y) { y = local.Mystery(x) }"))
    assert ops(s.exported) == ["Mystery"]
    with pytest.raises(gdebug.OptimizerError, match="Mystery"):
        s.diff()
    assert "Mystery" in s.to_dot("exported")
    assert "Mystery" in str(s.passes)
