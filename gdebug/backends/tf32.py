"""TF32: since Ampere, NVIDIA's cards round the float32 factors of a product to 10 bits."""

import os

from gdebug.graph.model import Trait


def in_tf32(device: str, ops: Trait = Trait.MULTIPLIES | Trait.CONVOLVES) -> Trait:
    """Those of `ops` that get it, if their framework asks for it. NVIDIA's variable overrules."""
    is_used = device.startswith("cuda") and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return ops if is_used else Trait.NONE
