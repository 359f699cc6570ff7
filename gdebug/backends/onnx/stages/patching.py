"""Code that leaves passes out of one call of a tool, and leaves the tool as it was."""

from collections.abc import Sequence

Patch = tuple[str, str, str]
"""An object, its attribute, and what stands in for that. The first and the last are expressions."""


def patched(statement: str, patches: Sequence[Patch]) -> list[str]:
    if not patches:
        return [statement]
    each = (f'    patch.object({owner}, "{name}", {new}),' for owner, name, new in patches)
    return ["from unittest.mock import patch", "with (", *each, "):", f"    {statement}"]
