"""A tiny process that cleans up after a kernel that was killed: `janitor.py FOLDER`.

It reads the ids of live workers, `+123` and `-123`. Its input ends when the kernel does.
"""

import contextlib
import os
import shutil
import signal
import sys


def main() -> None:
    workers: set[int] = set()
    for line in sys.stdin:
        (workers.add if line[0] == "+" else workers.discard)(int(line[1:]))
    for pid in workers:
        with contextlib.suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
