"""The types that documents share."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

Name = Annotated[str, Meta(extra={"is_name": True})]
"""Text that the page looks things up by, and that so must stay as it is."""
Figure = float | str | None
"""NaN and Inf travel as text."""
Side = Literal["left", "right"]


class SourceDoc(TypedDict):
    file: str
    line: int
    code: str
