"""Runs one server, and kills it with all its descendants when told to or when its owner dies.

It is a program, started by ``_daemon``. Slurm jobs and SSH sessions detach from their parents, so only
a process that adopts orphans can find them all, and only a separate one outlives a killed owner.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import threading
import time

import psutil  # type: ignore[import-untyped,unused-ignore]

PR_SET_CHILD_SUBREAPER = 36


def reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    order = json.loads(sys.stdin.readline())
    server = subprocess.Popen(
        order["argv"], env=order["env"], stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
    )
    threading.Thread(target=reap, daemon=True).start()
    try:
        print(server.pid, flush=True)
        sys.stdin.readline()
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)


if __name__ == "__main__":
    main()
