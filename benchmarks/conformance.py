"""Step ONNX's own node test cases, and check them against their published outputs.

    python -m benchmarks.conformance [EVERY]

Only cases that plain ONNX Runtime passes count. EVERY=10 takes each tenth case.
"""

import sys
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases

import gdebug


def node_cases(every: int = 1) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)[::every]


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


def _data(case: Any) -> tuple[dict[str, Any], list[Any]]:
    inputs, outputs = (_plain(list(side)) for side in case.data_sets[0])
    return dict(
        zip((value.name for value in case.model.graph.input), inputs, strict=False)
    ), outputs


def passes_plainly(case: Any) -> bool:
    inputs, outputs = _data(case)
    ort.set_default_logger_severity(4)
    try:
        session = ort.InferenceSession(case.model.SerializeToString())
        return _agree(case, session.run(None, inputs), outputs)
    except Exception:
        return False


def stepping_fault(case: Any) -> str | None:
    """Why stepping either graph, into every body, does not give the published outputs."""
    inputs, outputs = _data(case)
    try:
        with gdebug.debug(case.model, inputs) as session:
            for graph in ("exported", "optimized"):
                run = session.run(graph)
                while not run.done:
                    run.step_into()
                if not _agree(case, [run.value(name) for name in run.graph.outputs], outputs):
                    return f"{graph}: other values"
    except gdebug.GdebugError as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    return None


def main() -> None:
    cases = node_cases(int(sys.argv[1]) if sys.argv[1:] else 1)
    eligible = [case for case in cases if passes_plainly(case)]
    failed = 0
    for case in eligible:
        if fault := stepping_fault(case):
            failed += 1
            print(f"{case.name}: {fault}", flush=True)
    passed = len(eligible) - failed
    print(f"{len(cases):,} cases; plain ONNX Runtime passes {len(eligible):,}")
    print(f"stepped: {passed:,} of those ({passed / len(eligible):.2%})")


if __name__ == "__main__":
    main()
