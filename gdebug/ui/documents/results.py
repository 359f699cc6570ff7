"""The results of analyses, as their panels read them."""

from collections.abc import Collection, Iterable
from typing import Any, cast

import msgspec

from gdebug.check.report import CheckReport
from gdebug.engine.results import Stored
from gdebug.memory.report import Memory
from gdebug.tables import plain
from gdebug.tuning.result import Tuning
from gdebug.ui.documents.check import check_document
from gdebug.ui.documents.tuning import tune_document
from gdebug.ui.protocol.messages import DOCUMENT_TYPES, Documents


def result_documents(names: Collection[str], results: Iterable[Stored]) -> Documents:
    """For each of these analyses, its results by graph. Only declared fields go out."""
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for stored in results:
        if stored.name in found:
            found[stored.name][stored.graph] = _data(stored.value)
    typed = {name: msgspec.convert(by or None, DOCUMENT_TYPES[name]) for name, by in found.items()}
    return cast(Documents, typed)


def _data(result: Any) -> Any:
    if isinstance(result, CheckReport):
        return plain(check_document(result))
    if isinstance(result, Tuning):
        return plain(tune_document(result))
    data = result.to_dict()
    if isinstance(result, Memory):
        cluster_of = {name: at for at, names in enumerate(data["clusters"]) for name in names}
        for buffer in data["buffers"]:
            name = buffer["name"]
            buffer["cluster"], buffer["offset"] = cluster_of[name], data["offsets"][name]
            buffer["formula"] = result.formula(name)
    return plain(data)
