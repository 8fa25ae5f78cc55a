"""What the stand-ins for PBS, LSF and UniScheduler share: commands that ask the test process."""

import os
import pwd
import shlex
from collections import Counter

from tests.rigs.faults import Faults
from tests.standins import LIGHT_PYTHON, StandIn

USER = pwd.getpwuid(os.getuid()).pw_name

# Only built-in modules: json and socket are slow to import.
_CLIENT = """#!{python} -IS
import _json, _socket, os, sys

def text(value):
    return _json.encode_basestring_ascii(value)

def ask(stdin):
    env = ",".join(text(name) + ":" + text(value) for name, value in os.environ.items())
    args = ",".join(map(text, sys.argv[1:]))
    values = text(os.path.basename(sys.argv[0])), args, text(os.getcwd()), env, stdin
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect({socket!r})
    connection.sendall(('{{"name":%s,"args":[%s],"cwd":%s,"env":{{%s}},"stdin":%s}}\\n' % values).encode())
    return b"".join(iter(lambda: connection.recv(65536), b"")).decode()

try:
    reply = ask("null")
    if reply == "null":
        reply = ask(text(os.fsdecode(sys.stdin.buffer.read())))
    code, err, out = _json.scanstring(reply, 1)[0].split("\\0", 2)
except (OSError, ValueError):
    code, err, out = {down[1]}, {down[0]!r} + "\\n", ''
sys.stderr.buffer.write(os.fsencode(err))
sys.stdout.buffer.write(os.fsencode(out))
sys.exit(int(code))
"""


class Failure(Exception):
    """`Failure(text, code)` ends a command."""


class CommandStandIn(StandIn):
    """Each of `COMMANDS` is a method that takes the call, and returns its output, or that with errors and a code.

    ``bin`` holds the commands, ``login_setup`` puts them on the PATH, and ``faults`` is the `Faults` rig around them.
    """

    #: The first submits, and the second lists.
    COMMANDS = ()
    #: What those print and exit with when a reply is lost, a job is refused, and the server is down.
    LOST = REFUSED = DOWN = None

    def __init__(self, quirks=None, **options):
        super().__init__(quirks, **options)
        self.next_id = 101

    @property
    def calls(self):
        return Counter(call.command for call in self.faults.calls())

    def arm(self, fault, times=1):
        method, commands, words = self._ways()[fault]
        self._faults.setdefault(fault, []).extend(method(name, *words, times=times) for name in commands)

    def lift(self, *faults):
        for name in faults or list(self._faults):
            for fault in self._faults.pop(name, []):
                fault.lift()

    def evict(self, job_id, cause):
        """End a job for a cause such as ``preempted``, ``timeout`` or ``memory``."""
        self._stop(self.jobs[job_id], cause)

    def _ways(self):
        """By fault: the rig's method, the commands that it spoils, and what they then print and exit with."""
        rig, (submit, status, *_) = self.faults, self.COMMANDS
        return {
            "lost_reply": (rig.lose_reply, [submit], self.LOST),
            "lost_request": (rig.fail, [submit], self.LOST),
            "refused": (rig.fail, [submit], self.REFUSED),
            "status_fails": (rig.fail, [status], self.DOWN),
            "status_garbage": (rig.garbage, [status], ()),
            "noise": (rig.noise, self.COMMANDS, ()),
        }

    def _open(self):
        client = _CLIENT.format(python=LIGHT_PYTHON, socket=str(self._serve_json(self._answer)), down=self.DOWN)
        self.spool, self.home, real = (self.folder / name for name in ("spool", "home", "real"))
        for folder in (self.spool, self.home, real):
            folder.mkdir()
        for name in self.COMMANDS:
            (real / name).write_text(client)
            (real / name).chmod(0o755)
        self.faults = Faults(self.folder / "wrapped", {name: real / name for name in self.COMMANDS})
        self._cleanup.callback(self.faults.lift)
        self.bin = self.faults.bin
        self.login_setup = f'export PATH={shlex.quote(str(self.bin))}:"$PATH"'

    def _answer(self, call, _):
        try:
            reply = getattr(self, call["name"])(call)
        except Failure as failure:
            reply = "", f"{failure.args[0]}\n", failure.args[1]
        out, err, code = (reply, "", 0) if isinstance(reply, str) else reply
        self._dispatch()
        return f"{code % 256}\0{err}\0{out}"

    def _family(self, number):
        return [job for job in self.jobs.values() if job.notes["number"] == int(number)]

    def _below_limit(self, job):
        limit, family = job.request.get("limit"), self._family(job.notes["number"])
        return not limit or sum(each.state == "running" for each in family) < limit


def indexes(text):
    """``1-9:2,12``."""
    found = []
    for part in text.split(","):
        span, _, step = part.partition(":")
        found += range(int(span.split("-")[0]), int(span.split("-")[-1]) + 1, int(step or 1))
    return found
