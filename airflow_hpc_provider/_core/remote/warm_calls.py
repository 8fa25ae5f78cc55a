"""Starts packed function calls as forks of one process, under any Python from 3.6 on.

    warm_calls.py NAME SOURCE_FILE SOURCE_DIR

payload.sh starts it as it would start call_function.py. It runs none of the user's code itself, so no call sees what
another has changed. On the socket that HPC_WARM names, it says ``ready``, takes requests from runner/warm.py, and
answers each in turn with ``started PID``, and later with ``exited PID STATUS CPU_SECONDS``. If it exits before it is
ready, its calls are started as any other job is.

A call costs mostly the pages that it touches, so its path is kept short: ``_signal`` spares the enums of ``signal``.
"""

import _signal  # type: ignore[import-not-found]
import ast
import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import re
import select
import signal
import socket
import sys
from typing import Any, Dict, Iterable, Iterator, List, Set, Tuple

import call_function  # type: ignore[import-not-found]

# They are safe to fork once imported, and ``reseed`` knows their random state.
PRELOADED = frozenset(
    """numpy scipy pandas sklearn torch bisect cmath csv dataclasses decimal fractions glob gzip hashlib heapq math
    pathlib statistics string textwrap""".split()  # noqa: SIM905
)
LAZY = ("random", "fft", "linalg", "polynomial")
# Code that may set the stage for an import. Reading a variable does not.
PREPARES = re.compile(
    r"environb?\b(?!\.get\(|\[)|putenv|dotenv|(?<! in )sys\.(path|modules|meta_path)|dlopen|CDLL|RTLD|affinity"
)
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
FILES = io.IOBase.__base__ or io.IOBase
MOST_SOURCE = 2 * 1024**2

Request = Tuple[Dict[str, Any], Iterable[int]]


def sources(source_file: str, source_dir: str) -> List[str]:
    """None at all if there is too much to read."""
    paths = [os.path.join(at, name) for at, _, names in os.walk(source_dir) for name in names if name.endswith(".py")]
    texts = []
    for path in [source_file, *paths] if sum(map(os.path.getsize, paths)) < MOST_SOURCE else ():
        with open(path, encoding="utf-8", errors="replace") as file:
            texts.append(file.read())
    return texts


def nodes_of(text: str) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse(text))


def imported_by(node: ast.AST) -> List[str]:
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module, *(node.module + "." + each.name for each in node.names)]
    return [each.name for each in node.names] if isinstance(node, ast.Import) else []


def sets_a_variable(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) and "environ" in ast.dump(node.value)


def preload(texts: List[str]) -> None:
    nodes = [node for text in texts for node in nodes_of(text)]
    if any(map(PREPARES.search, texts)) or any(map(sets_a_variable, nodes)):
        return
    names = [name for node in nodes for name in imported_by(node) if name.partition(".")[0] in PRELOADED]
    if "numpy" in names:
        names += ("numpy." + name for name in LAZY if any("." + name in text for text in texts))
    for name in names:
        parent = name.rpartition(".")[0]
        # It may be optional, or a name in a module.
        with contextlib.suppress(ModuleNotFoundError):
            if not parent or hasattr(importlib.import_module(parent), "__path__"):
                importlib.import_module(name)


def reseed() -> None:
    """Or every call would draw the same numbers."""
    if sys.version_info < (3, 7) and "random" in sys.modules:
        sys.modules["random"].seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def can_be_shared() -> bool:
    """A relative folder in a search path would be another for each job."""
    paths = (os.environ.get(key, "") for key in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"))
    is_absolute = all(each.startswith("/") for path in paths for each in path.split(":") if each)
    return is_absolute and ("threading" not in sys.modules or sys.modules["threading"].active_count() == 1)


def serve(link: socket.socket) -> Request:
    """Returns only in a call's process."""
    children: Set[int] = set()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    waiting = select.poll()
    waiting.register(link, select.POLLIN)
    waiting.register(reader, select.POLLIN)
    with contextlib.suppress(ConnectionError):
        link.send(b"ready")
        while True:
            ready = dict(waiting.poll())
            if reader in ready:
                os.read(reader, 4096)
                reap(link, children)
            if link.fileno() not in ready:
                continue
            text, extras, _, _ = link.recvmsg(65536, socket.CMSG_SPACE(8))
            if not text:
                break
            streams, pid = memoryview(extras[0][2]).cast("i"), os.fork()
            if not pid:
                os.setsid()
                signal.set_wakeup_fd(-1)
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                os.close(reader)
                os.close(writer)
                os.close(link.detach())
                return json.loads(text.decode()), streams
            children.add(pid)
            for each in streams:
                os.close(each)
            link.send(b"started %d" % pid)
    # The runner has gone, perhaps before it knew of the last ones.
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


def reap(link: socket.socket, children: Set[int]) -> None:
    while children:
        pid, status, usage = os.wait4(-1, os.WNOHANG)
        if not pid:
            return
        if pid in children:
            children.remove(pid)
            link.send(b"exited %d %d %f" % (pid, status, usage.ru_utime + usage.ru_stime))


def enter(request: Dict[str, Any], streams: Iterable[int], loaded: Set[str]) -> None:
    """Become as a process that was started for this job."""
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, SIGNALS)
    os.chdir(request["work"])
    for key, value in request["variables"].items():
        # Whatever the locale, these are the bytes that bash would have been given.
        os.environb[key.encode()] = value.encode("utf-8", "surrogateescape")
    sys.argv[0], sys.argv[3] = call_function.__file__, request["source"]
    vars(sys)["orig_argv"] = [sys.executable, "-u", *sys.argv]
    if request["prepare"]:
        code = os.spawnv(os.P_WAIT, "/bin/sh", ["sh", "-c", 'exec "$@" <"$0"', request["spec"], *request["prepare"]])
        if code:
            os._exit(code if code > 0 else 128 - code)
    folders = filter(os.path.isdir, (".", request["source"])) if request["has_files"] else ()
    if any(name.partition(".")[0] in loaded for folder in folders for name in os.listdir(folder)):
        # A module of its own has the name of one that is loaded here.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-u", *sys.argv])
    reseed()


def older_collections() -> int:
    """Only these move objects to the oldest generation."""
    return sum(each["collections"] for each in gc.get_stats()[1:])


def leave(code: int, modules: Set[str], collections: int, c_exit: Any) -> None:
    """As the interpreter would, without taking apart what was loaded beforehand, which takes far longer than a fork."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    for each in (*gc.get_objects(), sys.stdout, sys.stderr):
        # By its type, since a proxy would run code for isinstance.
        if issubclass(type(each), FILES):
            with contextlib.suppress(Exception):
                each.flush()
    for name in sys.modules.keys() - modules if len(sys.modules) > len(modules) + 1 else ["hpc_job"]:
        sys.modules.pop(name, None)
    # A full collection also empties the free lists, on pages that would have to be copied for that.
    gc.collect(1 if older_collections() == collections else 2)
    # Which flushes what C and Fortran have written.
    c_exit(code)


def main() -> None:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, int(os.environ.pop("HPC_WARM")))
    # Before a library starts threads. A signal to the whole allocation is for the calls.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    texts = sources(*sys.argv[2:])
    if os.path.isdir(sys.argv[3]):
        importlib.import_module("shutil").rmtree(os.path.dirname(sys.argv[3]), ignore_errors=True)
    call_function.compiled(sys.argv[2])
    preload(texts)
    if not can_be_shared():
        return
    if "tempfile" in sys.modules:
        # Each call may have a TMPDIR of its own.
        vars(sys.modules["tempfile"])["tempdir"] = None
    # A process that multiprocessing spawns runs the main module again, by its path.
    call_function.__spec__, sys.modules["__main__"] = None, call_function
    modules, c_exit = set(sys.modules), ctypes.PyDLL(None).exit
    loaded = {name.partition(".")[0] for name in modules}
    if hasattr(gc, "freeze"):
        gc.freeze()
    enter(*serve(link), loaded)
    collections = older_collections()
    leave(call_function.main(call_function.this_call(sys.argv[1:])), modules, collections, c_exit)


if __name__ == "__main__":
    main()
