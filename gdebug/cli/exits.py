"""How a command ends."""

from gdebug.errors import GdebugError

AGREES, DIFFERS, COULD_NOT_RUN = 0, 1, 2
EXPECTED = (GdebugError, OSError, MemoryError)


def message_of(error: BaseException) -> str:
    return "Memory ran out." if isinstance(error, MemoryError) else str(error)
