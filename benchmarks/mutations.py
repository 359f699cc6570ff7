"""Damaged models, inputs and saved sessions, each put through every tool.

    python -m benchmarks.mutations [COUNT] [FIRST_SEED]

Each call must give an answer or a GdebugError. Most damage is to one field, so that the file still
parses and gets as far as possible.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gdebug

_MODEL = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
g (float[n,4] x, int64 turns) => (float[n,4] y, float[?,4] rows)
        <int64 three = {3}, float half = {0.5}, int64[2] flat = {-1, 4}> {
    a = MatMul(x, w)
    b = local.Scaled<by = 2.0>(a)
    c = Reshape(b, flat)
    y = Loop<body = turn (int64 i, bool go, float[n,4] s) => (bool on, float[n,4] t) {
        on = Less(i, three)
        t = If<then_branch = p () => (float[n,4] more) { more = Add(s, half) },
               else_branch = q () => (float[n,4] less) { less = Sub(s, thin) }>(on)
    }>(turns, , c)
    zero = Constant<value = float[4] {0, 0, 0, 0}>()
    last, rows = Scan<num_scan_inputs = 1, scan_input_axes = [0], scan_output_axes = [0],
        body = row (float[4] sum, float[4] r) => (float[4] next, float[4] out) {
            next = Add(sum, r)
            out = Softmax<axis = 0>(next)
        }>(zero, c)
}
<domain: "local", opset_import: ["" : 18]>
Scaled <by> (v) => (u) { k = Constant<value_float: float = @by>() u = Mul(v, k) }"""
_INPUTS = {"x": np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4), "turns": np.array(5)}
_NUMBERS = (0, 1, 2, 3, 7, 8, 9, 16, -1, -3, 99, 2**31 - 1)
_JSON: tuple[Any, ...] = (None, True, -1, 0, 2**70, 0.5, "", "x", [], [None], {}, {"x": 1})
Attempt = Callable[[Callable[[], Any]], Any]


def healthy_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_MODEL)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype=np.float32), "w"))
    parts = numpy_helper.from_array(np.ones(2, np.float32), "thin"), np.array([0, 3])
    sparse = helper.make_sparse_tensor(parts[0], numpy_helper.from_array(parts[1]), [4])
    model.graph.sparse_initializer.append(sparse)
    return model


def _fields(message: Any) -> Iterator[tuple[Any, Any, Any]]:
    for field, held in message.ListFields():
        yield message, field, held
        for inner in [held] if hasattr(held, "ListFields") else held if field.message_type else ():
            yield from _fields(inner)


def _damage_a_field(message: Any, chance: random.Random) -> None:
    fields = list(_fields(message))
    owner, field, held = chance.choice(fields)
    texts = [text for _, _, h in fields for text in (h if hasattr(h, "append") else [h])]
    texts = ["", *(text for text in texts if isinstance(text, str))]

    def other(old: Any) -> Any:
        if isinstance(old, bytes):
            return old[: chance.randrange(len(old) + 1)] + chance.randbytes(chance.randrange(9))
        return chance.choice(texts if isinstance(old, str) else _NUMBERS)

    is_list, way = hasattr(held, "append"), chance.randrange(4)
    with contextlib.suppress(ValueError):  # a number that the field cannot hold
        if is_list and way == 0:
            del held[chance.randrange(len(held))]
        elif is_list and (way == 1 or field.message_type):
            held.append(chance.choice(held))
        elif is_list:
            held[chance.randrange(len(held))] = other(held[0])
        elif way == 0 or field.message_type:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, other(held))


def _damaged_bytes(data: bytes, chance: random.Random, within: int | None = None) -> bytes:
    at = chance.randrange(min(within or len(data), len(data)))
    rest = data[at + 1 :] if chance.random() < 0.9 else b""
    return data[:at] + chance.choice((chance.randbytes(1), b"9", b"\xff", b"\0")) + rest


def _use(session: gdebug.Session, folder: Path, attempt: Attempt) -> None:
    def step_through() -> None:
        run = session.run("exported")
        for _ in range(200):
            run.step_into()

    with session:
        for call in (
            lambda: str(session.exported),
            step_through,
            lambda: session.run().resume().outputs,
            lambda: str(session.diff()),
            lambda: str(session.compare()),
            lambda: str(session.blame(progress=lambda _: None)),
            lambda: str(session.memory()),
            lambda: session.to_html(folder / "page.html"),
            lambda: session.save(folder / "again.gdebug"),
        ):
            attempt(call)


def _model(chance: random.Random, folder: Path) -> Callable[[], gdebug.Session]:
    model, is_field = healthy_model(), chance.random() < 0.8
    if is_field:
        _damage_a_field(model, chance)
    data = model.SerializeToString()
    (folder / "model.onnx").write_bytes(data if is_field else _damaged_bytes(data, chance))
    return partial(gdebug.debug, folder / "model.onnx", chance.choice((_INPUTS, None)))


def _inputs(chance: random.Random, folder: Path) -> Callable[[], gdebug.Session]:
    name, form = chance.choice(list(_INPUTS)), chance.choice(("pb", "npy", "npz"))
    path, buffer = folder / f"inputs.{form}", io.BytesIO()
    if form == "pb":
        _damage_a_field(tensor := numpy_helper.from_array(_INPUTS[name], name), chance)
        path.write_bytes(tensor.SerializeToString())
    elif form == "npy":
        np.save(buffer, _INPUTS[name])
        path.write_bytes(_damaged_bytes(buffer.getvalue(), chance, within=72))
    else:
        np.savez_compressed(buffer, x=_INPUTS["x"], turns=_INPUTS["turns"])
        path.write_bytes(_damaged_bytes(buffer.getvalue(), chance))
    return partial(gdebug.debug, healthy_model(), path if form == "npz" else _INPUTS | {name: path})


@cache
def _saved_members() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder, gdebug.debug(healthy_model(), _INPUTS) as session:
        session.run().step().break_on(op="Scan")
        session.blame(progress=lambda _: None)
        session.compare()
        session.memory().measured()
        session.profile(repeats=1)
        session.save(Path(folder, "whole.gdebug"))
        with zipfile.ZipFile(Path(folder, "whole.gdebug")) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


def _places(tree: Any) -> Iterator[tuple[Any, Any]]:
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _session(chance: random.Random, folder: Path) -> Callable[[], gdebug.Session]:
    members = dict(_saved_members())
    (name,) = chance.choices(list(members), [len(data) ** 0.5 for data in members.values()])
    if name.endswith(".json"):
        places = list(_places(tree := json.loads(members[name])))
        owner, key = chance.choice(places)
        alike = [o[k] for o, k in places if type(o[k]) is type(owner[key])]
        owner[key] = json.loads(json.dumps(chance.choice(chance.choice((alike, alike, _JSON)))))
        if chance.random() < 0.2:
            del owner[key]
        members[name] = json.dumps(tree).encode()
    else:
        members[name] = _damaged_bytes(members[name], chance)
    with zipfile.ZipFile(folder / "session.gdebug", "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    model = healthy_model() if chance.random() < 0.15 else None
    return partial(gdebug.load, folder / "session.gdebug", model)


KINDS = {"model": _model, "inputs": _inputs, "session": _session}


def trial(kind: str, seed: int, folder: Path) -> tuple[bool, list[str]]:
    """Whether the damaged file opened, and the exceptions that were not gdebug's own."""
    escaped = []

    def attempt(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except gdebug.GdebugError:
            return None
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)
            own = [f for f in frame if "gdebug" in Path(f.filename).parts] or frame
            escaped.append(f"{error!r:.120} at {Path(own[-1].filename).name}:{own[-1].lineno}")

    with warnings.catch_warnings(action="ignore"):
        session = attempt(KINDS[kind](random.Random(seed), folder))
        if session is not None:
            _use(session, folder, attempt)
    return session is not None, list(dict.fromkeys(escaped))


def main() -> None:
    count, first = (*map(int, sys.argv[1:]), *(200, 0)[len(sys.argv) - 1 :])
    for kind in KINDS:
        opened = failed = 0
        for seed in range(first, first + count):
            with tempfile.TemporaryDirectory() as folder:
                has_opened, escaped = trial(kind, seed, Path(folder))
            opened, failed = opened + has_opened, failed + bool(escaped)
            for what in escaped:
                print(f"{kind} {seed}: {what}", flush=True)
        print(f"{kind}: of {count}, {opened} opened and {failed} gave a raw exception", flush=True)


if __name__ == "__main__":
    main()
