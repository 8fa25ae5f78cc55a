"""Runs jobs. iDDS's runner is used as released, with two savings that leave its steps as they are.

Its libraries are imported once, here, and each script runs in a fork. And its listener's fixed pauses,
which add up to six seconds a job, are cut short; its time limits still go by the real clock.
"""

import atexit
import ctypes
import gc
import importlib
import json
import logging
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import types
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from .node import SCRIPTS

PRELOADED = ("argparse", "httpcore", "idds.iworkflow.work", "pandaclient.Client", "pandaclient.idds_api")
PAUSE_FACTOR = 0.04
TERM_GRACE = 2
PR_SET_CHILD_SUBREAPER = 36
PATHS = {name: Path(sys.prefix, "bin", name) for name in SCRIPTS}
CODE = {name: compile(path.read_text(), path, "exec") for name, path in PATHS.items()}


def main():
    for module in PRELOADED:
        importlib.import_module(module)
    sys.modules["idds.iworkflow.asyncresult"].time = types.SimpleNamespace(
        time=time.time, sleep=lambda seconds: time.sleep(seconds * PAUSE_FACTOR)
    )
    # It reads its servers when it is imported, which a job does only after it has named the sandbox's.
    for module in [name for name in sys.modules if name.startswith("pandaclient")]:
        del sys.modules[module]
    # Each script sets up its own logging, and a job must not be able to import the stand-in.
    logging.getLogger().handlers.clear()
    del sys.path[0], sys.modules["server"]
    gc.freeze()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(server, 1, 1)[1]:
        fork(supervise, socket.socket(fileno=descriptors[0]))
    # With SIGCHLD ignored, this returns when the last pilot has gone.
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)


def fork(function, connection, *arguments):
    if pid := os.fork():
        connection.close()
        return pid
    try:
        os._exit(function(connection, *arguments) or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def supervise(agents):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Orphans come to this process, so that a job cannot escape by detaching.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    home = Path(agents.makefile().readline().rstrip("\n"))
    job = json.loads((home / "job.json").read_text())
    launches, theirs = socket.socketpair()
    with (home / "log").open("a") as log:
        shell = subprocess.Popen(
            ["bash", home / "job.sh"],
            cwd=home / "work",
            env=job["env"] | {"STANDIN_PILOT_FD": str(theirs.fileno())},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
    launchers = {}
    try:
        while shell.poll() is None:
            ready, _, _ = select.select([agents, launches], [], [], 0.03)
            if agents in ready:
                break
            if launches in ready:
                line, *streams = socket.recv_fds(launches, 1, 4)[1]
                launcher = socket.socket(fileno=line)
                launchers[fork(run_script, launcher.dup(), streams, shell.pid)] = launcher
                for stream in streams:
                    os.close(stream)
            for pid in list(launchers):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with launchers.pop(pid) as launcher, suppress(OSError):
                        launcher.send(bytes([shell_code(os.waitstatus_to_exitcode(status))]))
    finally:
        code = shell.poll()
        kill_descendants()
    with suppress(OSError):
        agents.sendall(json.dumps(shell_code(-signal.SIGTERM if code is None else code)).encode())


def shell_code(code):
    return 128 - code if code < 0 else code


def kill_descendants():
    patience = time.monotonic() + TERM_GRACE
    warned = set()
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            overdue = time.monotonic() > patience
            for pid in descendants():
                if overdue or pid not in warned:
                    warned.add(pid)
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            time.sleep(0.03)


def descendants():
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = (stat / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.name))
    found = children[os.getpid()]
    for pid in found:
        found.extend(children[pid])
    return found


def run_script(launcher, streams, group):
    """Become what a new interpreter would be, had the job's shell started it on the script."""
    (name, *arguments), folder, env = marshal.loads(launcher.makefile("rb").read())
    os.setpgid(0, group)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 1024)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(":")]  # noqa: PTH100
    sys.argv = [name, *arguments]
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    script.__file__ = str(PATHS[name])
    code = 0
    try:
        exec(CODE[name], vars(script))
    except SystemExit as request:
        code = request.code
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


if __name__ == "__main__":
    main()
