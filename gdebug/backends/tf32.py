"""TF32: since Ampere, NVIDIA's cards round the float32 factors of a product to 10 bits."""

import os
import subprocess
import sys
from functools import cache

from gdebug.backends import cuda_driver
from gdebug.graph.model import Trait


def in_tf32(device: str, ops: Trait = Trait.MULTIPLIES | Trait.CONVOLVES) -> Trait:
    """Those of `ops` that get it, if their framework asks for it. NVIDIA's variable overrules."""
    is_used = device.startswith("cuda") and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return ops if is_used else Trait.NONE


@cache
def has_tf32(device: str) -> bool:
    """True too for a card that does not tell. Another process asks, so that this one can fork."""
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return False
    command = [sys.executable, "-I", cuda_driver.__file__, index or "0"]
    try:
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60)) >= 8
    except (OSError, ValueError, subprocess.SubprocessError):
        return True
