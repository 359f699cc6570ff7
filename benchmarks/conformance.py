"""Step ONNX's own node test cases, and check them against their published outputs.

    python -m benchmarks.conformance [EVERY]

Each is stepped over bodies, and into them.
Only cases that plain ONNX Runtime passes count. EVERY=10 takes each tenth case.
"""

import contextlib
import functools
import sys
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases

import gdebug

WAYS = ("step", "step_into")


@functools.cache
def _all_cases() -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def node_cases(every: int = 1) -> list[Any]:
    return _all_cases()[::every]


def _plain(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    if isinstance(data, list):
        return [_plain(item) for item in data]
    return None if data is None else np.asarray(data)


def _agree(case: Any, actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        same_length = isinstance(actual, list) and len(actual) == len(expected)
        return same_length and all(
            _agree(case, *pair) for pair in zip(actual, expected, strict=True)
        )
    if expected is None or actual is None:
        return actual is expected
    if expected.dtype.kind in "OUS":
        return bool(np.array_equal(actual.astype(str), expected.astype(str)))
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    return np.allclose(actual.astype(float), expected.astype(float), case.rtol, case.atol, True)


def data_of(case: Any) -> tuple[dict[str, Any], list[Any]]:
    inputs, outputs = (_plain(list(side)) for side in case.data_sets[0])
    return dict(
        zip((value.name for value in case.model.graph.input), inputs, strict=False)
    ), outputs


def passes_plainly(case: Any) -> bool:
    inputs, outputs = data_of(case)
    ort.set_default_logger_severity(4)
    try:
        session = ort.InferenceSession(case.model.SerializeToString())
        return _agree(case, session.run(None, inputs), outputs)
    except Exception:
        return False


def stepping_faults(case: Any) -> dict[str, str]:
    """way → why stepping either graph that way does not give the published outputs"""
    inputs, outputs = data_of(case)

    def fault(session: gdebug.Session, way: str) -> str | None:
        for graph in ("exported", "optimized"):
            run = session.run(graph)
            while not run.done:
                getattr(run, way)()
            if not _agree(case, [run.value(name) for name in run.graph.outputs], outputs):
                return f"{graph}: other values"
        return None

    faults = {}
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda: stack.enter_context(gdebug.debug(case.model, inputs)))
        for way in WAYS:
            try:
                faults[way] = fault(opened(), way)
            except gdebug.GdebugError as error:
                faults[way] = f"{type(error).__name__}: {str(error)[-200:]}"
    return {way: why for way, why in faults.items() if why}


def main() -> None:
    cases = node_cases(int(sys.argv[1]) if sys.argv[1:] else 1)
    eligible = [case for case in cases if passes_plainly(case)]
    passed = dict.fromkeys(WAYS, len(eligible))
    for case in eligible:
        for way, fault in stepping_faults(case).items():
            passed[way] -= 1
            print(f"{case.name}, {way}: {fault}", flush=True)
    print(f"{len(cases):,} cases; plain ONNX Runtime passes {len(eligible):,}")
    for way, count in passed.items():
        print(f"{way}: {count:,} of those ({count / len(eligible):.2%}; goal 99.5%)")


if __name__ == "__main__":
    main()
