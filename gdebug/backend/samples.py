"""One of many inputs, made ready to run without becoming the session's own."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from gdebug.backend.capabilities import Inputs, Unavailable
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.reference import EagerRecord
from gdebug.errors import InputError


class DimensionError(InputError):
    """A dimension is named that the model does not have, whatever the sample."""


@dataclass(frozen=True)
class OtherExport:
    """The export for a sample that the session's own does not take."""

    key: Hashable
    """Equal for the samples that one export serves."""
    config: Config
    """`Backend.export` gives it for this config."""
    words: str
    """How it differs, such as "with axis 1 of x open"."""
    unlike: str = ""
    """A sentence, if it differs in more than its shapes."""


@dataclass(frozen=True, eq=False)
class BoundSample:
    inputs: Inputs
    given: Any
    """The same inputs, as `configure` takes them."""
    reference: EagerRecord | Unavailable | None
    then: Callable[[Mapping[str, Any]], "BoundSample"] | Unavailable
    """The next call, from the state that this one left, given arrays for the inputs that change."""
    other: OtherExport | None = None
    outside: str = ""
    """A sentence, if its sizes are outside the export's constraints."""
    recompiled: str | None = None
    """Why the model was compiled again for it."""


Binder = Callable[[GivenInputs, Mapping[str, int]], BoundSample]
"""Binds inputs, repeated or cut to these sizes. It keeps none of them but an export's example."""
