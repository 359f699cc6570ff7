"""What a call returns besides numbers: None, strings, and the containers around them."""

from collections.abc import Mapping

from gdebug.tensors.deviation import Deviation


def other_form(
    expected: Mapping[str, str] | None, actual: Mapping[str, str] | None
) -> dict[str, Deviation]:
    """The first part that differs, by its path. Empty if none does, or if a side is unknown."""
    if expected is not None and actual is not None:
        for path in {**expected, **actual}:
            if (old := expected.get(path, "absent")) != (new := actual.get(path, "absent")):
                return {path: Deviation("dtype", old[:80], new[:80])}
    return {}
