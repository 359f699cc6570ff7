"""Finding the processor's vector instructions, which takes Inductor a test compile for each set."""

import contextlib
import os
import threading
from functools import cache
from typing import Any

from torch._inductor import config, cpu_vec_isa

from gdebug.backends.compile.private.hooks import Hurried, hook

_PROBING = threading.Lock()
"""A test compile changes its set's flags while it runs."""


def probe_processor() -> None:
    """The test compiles can run beside the tracing."""

    def probe() -> None:
        with contextlib.suppress(Exception, Hurried):  # the first compile meets it again
            cpu_vec_isa.valid_vec_isa_list()

    threading.Thread(target=probe, daemon=True).start()


@hook(cpu_vec_isa, "valid_vec_isa_list")
def _sets(original: Any) -> Any:
    """Unless a set is asked for, Inductor takes the first that works, or with `simdlen=1` none."""
    is_asked_for = config.cpp.simdlen not in (None, 1) or os.getenv("ATEN_CPU_CAPABILITY")
    with _PROBING:
        return original() if is_asked_for else _first_working(original.__wrapped__)


@cache
def _first_working(listing: Any) -> Any:
    candidates = cpu_vec_isa.supported_vec_isa_list
    try:
        for candidate in candidates:
            cpu_vec_isa.supported_vec_isa_list = [candidate]
            if found := listing():
                return found
        return []
    finally:
        cpu_vec_isa.supported_vec_isa_list = candidates
