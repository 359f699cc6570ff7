"""A memory analysis as the page reads it."""

from typing import Any

from gdebug.memory.report import Memory


def memory_document(memory: Memory) -> dict[str, Any]:
    document = memory.to_dict()
    cluster_of = {name: at for at, names in enumerate(document.pop("clusters")) for name in names}
    offsets = document.pop("offsets")
    for buffer in document["buffers"]:
        name = buffer["name"]
        buffer |= {
            "cluster": cluster_of[name],
            "offset": offsets[name],
            "formula": memory.formula(name),
        }
    return document
