"""A tiny process that cleans up after a kernel that was killed. One serves all its sessions.

Each line of its input is a JSON list of all live worker ids and folders. It ends with the kernel.
"""

import contextlib
import json
import os
import shutil
import signal
import sys


def main() -> None:
    held: list[int | str] = []
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # the kernel died while it wrote
            held = json.loads(line)
    for pid in (item for item in held if isinstance(item, int)):
        with contextlib.suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    for folder in (item for item in held if isinstance(item, str)):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
