"""`make gpu`: the CUDA tests and benchmarks in parts, and then the rows of the support table.

It uses the environment as it is, and installs nothing. Each part's result is kept in a file, so
parts can be run one at a time.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

_ROOT = Path(__file__).parents[1]
_NEEDED = ("torch", "transformers", "pytest", "hypothesis", "psutil", "onnxscript", "onnxruntime")


@dataclass(frozen=True)
class Part:
    row: str
    tests: tuple[str, ...] = ()
    """Of these, those run that have "cuda" in their path or in a parameter."""
    benchmark: str = ""


PARTS = {
    "stepping": Part(
        "Stepping on ONNX Runtime: values, summaries, and at most 1 GiB over a plain session",
        ("cuda/test_stepping.py", "execution/test_stepper.py", "execution/test_profile.py"),
    ),
    "sessions": Part(
        "Compare, blame, TF32, bad indices and saved sessions, on both targets",
        ("cuda/test_sessions.py", "cuda/test_asserts.py", "backends/test_transformer.py"),
    ),
    "compile": Part(
        'Triton\'s kernels under target="compile", with PyTorch 2.13', ("cuda/test_compile.py",)
    ),
    "peaks": Part("The peak of inference within 5%, on both targets", ("cuda/test_peaks.py",)),
    "plans": Part(
        "An installed plan with default kernels, TF32 and cuDNN", ("cuda/test_plans.py",)
    ),
    "training": Part(
        "Training steps and plans against autograd",
        ("training/test_step.py", "training/test_apply.py", "training/test_card.py"),
    ),
    "time-onnx": Part("Stepping BERT-base on ONNX Runtime, timed", benchmark="onnx"),
    "time-aten": Part("Stepping BERT-base in ATen, timed", benchmark="aten"),
    "time-bert": Part("Recompute on BERT-base, timed", benchmark="bert"),
    "time-gpt2": Part("Recompute on GPT-2, timed", benchmark="gpt2"),
    "time-resnet": Part("Recompute on a ResNet, timed", benchmark="resnet"),
}


def _machine(device: str) -> str:
    from gdebug.backends.onnx.ort import installs

    name = "a rehearsal on the CPU"
    if device != "cpu":
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            name = (
                subprocess.check_output(query, text=True).splitlines()[0].replace(",", ", driver")
            )
        except (OSError, IndexError, subprocess.SubprocessError):
            sys.exit("nvidia-smi finds no card. `make gpu DEVICE=cpu` rehearses without one.")
    build = installs.choose(None, device)
    runtime = f"{build.package} {build.version}" if build else "no ONNX Runtime"
    return f"{name}; torch {version('torch')}, {runtime}"


def _environment(device: str) -> dict[str, str]:
    """The tests have a GDEBUG_HOME of their own, so they are pointed at an added CUDA build."""
    from gdebug.backends.onnx.ort import installs

    build = installs.choose(None, device)
    added = {"GDEBUG_TEST_CUDA_BUILD": str(build.folder)} if build and build.folder else {}
    return os.environ | {"GDEBUG_TEST_GPU": device} | added


def verdict(report: Path) -> str:
    """A test that was skipped has shown nothing, so the row says how many were."""
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    kinds = Counter(
        next((it.tag for it in case if it.tag in ("failure", "error", "skipped")), "passed")
        for case in cases
    )
    failed, passed, skipped = kinds["failure"] + kinds["error"], kinds["passed"], kinds["skipped"]
    if failed or not cases:
        return f"**Failed**: {failed} of {len(cases)} tests"
    if not passed:
        return f"No: all {skipped} tests were skipped"
    return f"In part: {passed} of {len(cases)} tests ran" if skipped else f"Yes: {passed} tests"


def _test(part: Part, device: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        report, paths = Path(folder, "report.xml"), (f"tests/{path}" for path in part.tests)
        command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", f"--junitxml={report}"]
        done = subprocess.run([*command, *paths], cwd=_ROOT, env=_environment(device), check=False)
        if done.returncode not in (0, 1):
            return f"**Failed**: pytest ended with {done.returncode}"
        return verdict(report)


def _time(part: Part, device: str) -> str:
    command = [sys.executable, "-m", "benchmarks.cuda", "--device", device, part.benchmark]
    done = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="")
    if done.returncode:
        return f"**Failed**: the benchmark ended with {done.returncode}"
    return "<br>".join(line for line in done.stdout.splitlines() if ": " in line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; `table` runs none")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--results", type=Path, help="the default is build/gpu-DEVICE.json")
    asked = parser.parse_args()
    if unknown := [name for name in asked.parts if name not in (*PARTS, "table")]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{', '.join(missing)} must be installed; see CUDA in docs/devices.md.")
    file: Path = asked.results or _ROOT / "build" / f"gpu-{asked.device}.json"
    results = json.loads(file.read_text("utf-8")) if file.exists() else {}
    names = [name for name in asked.parts or PARTS if name != "table"]
    for name in names:
        machine, started = _machine(asked.device), time.monotonic()
        print(f"== {name}, on {machine}", flush=True)
        part = PARTS[name]
        results[name] = (_time if part.benchmark else _test)(part, asked.device), machine
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(results, indent=1), "utf-8")
        print(f"== {name} took {time.monotonic() - started:.0f} s", flush=True)
    print("\n| `PART` | What | Tested | On |\n|---|---|---|---|")
    for name, part in PARTS.items():
        print(f"| `{name}` | {part.row} | {' | '.join(results.get(name, ('No', '')))} |")
    sys.exit(any(results[name][0].startswith(("**Failed", "No:")) for name in names))


if __name__ == "__main__":
    main()
