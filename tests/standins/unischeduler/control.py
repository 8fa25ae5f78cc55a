"""The test's side of the UniScheduler stand-in."""

import os
import shlex
from collections import Counter

from tests.rigs.faults import Faults
from tests.standins import LIGHT_PYTHON, StandIn
from tests.standins.unischeduler.arguments import Refusal, Reply
from tests.standins.unischeduler.jctrl import jctrl
from tests.standins.unischeduler.jsub import jsub
from tests.standins.unischeduler.listings import ending, jhist, jjobs
from tests.standins.unischeduler.quirks import Quirks

_COMMANDS = {"jsub": jsub, "jjobs": jjobs, "jctrl": jctrl, "jhist": jhist}
_LIMITS = {"memory": "TERM_MEMLIMIT", "timeout": "TERM_RUNLIMIT"}
_TIMED_OUT = "Timed out waiting for the scheduler's reply."
_DOWN = "Cannot connect to the scheduler. Please wait ..."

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
    code, err, out = 255, {down!r} + "\\n", ''
sys.stderr.buffer.write(os.fsencode(err))
sys.stdout.buffer.write(os.fsencode(out))
sys.exit(int(code))
"""


class UniSchedulerStandIn(StandIn):
    """A UniScheduler cluster. See `StandIn` for the shared controls.

    ::

        with UniSchedulerStandIn(PROFILES["terse"], minute=0.5) as cluster:
            run(login_setup=cluster.login_setup)   # or put cluster.bin on PATH
            assert cluster.calls["jsub"] == 1 and not cluster.live_jobs()

    ``bin`` holds ``jsub``, ``jjobs``, ``jctrl`` and ``jhist``, which need no environment and so work behind
    sshd. ``login_setup`` is a shell line that sources the site profile, which puts them on PATH.

    Ids in ``jobs`` are ``"101"`` and, for elements, ``"101[3]"``. A submission is a dict of ``args``,
    ``options`` (with the directives merged in), ``script`` and ``cwd``. ``calls`` counts by command.
    `force_state` takes a word such as ``quirks.unknown_state``. After `forget`, only ``jhist -n 0`` knows
    a job.

    Attributes that a test may set: ``minute`` (seconds in a minute of ``-W``), ``queues`` (the first is the
    default), ``max_array_index``, ``next_id`` and ``keeps_history``. ``-M`` limits the resident memory of a
    job's whole tree. Multi-host jobs run once, as on their first host. ``jsub -w``, ``-b`` and ``-t`` are not
    modelled, and are refused. Except for ``Job <ID> is not found``, the wording of errors is made up.

    ``faults`` is the `Faults` rig around the commands, for their arguments and for finer faults than `arm`'s.
    A fault that `arm` puts on several commands counts ``times`` for each, and lifting ``late`` delivers.
    """

    def __init__(self, quirks=None, *, minute=60.0, **options):
        super().__init__(quirks or Quirks(), **options)
        self.minute = minute
        self.queues = ["normal", "gpu"]
        self.max_array_index = 5000
        self.next_id = 101
        self.keeps_history = True

    @property
    def calls(self):
        return Counter(call.command for call in self.faults.calls())

    def arm(self, fault, times=1):
        rig, status = self.faults, ["jjobs", "jhist"]
        ways = {
            "lost_reply": (rig.lose_reply, ["jsub"], {"stderr": _TIMED_OUT, "code": 255}),
            "late": (rig.late_twin, ["jsub"], {"stderr": _TIMED_OUT, "code": 255}),
            "lost_request": (rig.fail, ["jsub"], {"stderr": _TIMED_OUT, "code": 255}),
            "refused": (rig.fail, ["jsub"], {"stderr": "User cannot use the queue. Job not submitted."}),
            "status_fails": (rig.fail, status, {"stderr": _DOWN, "code": 255}),
            "status_garbage": (rig.garbage, status, {}),
            "log_fails": (rig.fail, ["jctrl"], {"stderr": _DOWN, "code": 255, "matching": "peek"}),
            "cancel_fails": (rig.fail, ["jctrl"], {"stderr": _DOWN, "code": 255, "matching": "kill"}),
            "noise": (rig.noise, list(_COMMANDS), {}),
        }
        if fault not in ways:
            raise ValueError(f"Unknown fault {fault!r}. Choose from: {', '.join(sorted(ways))}.")
        method, commands, settings = ways[fault]
        self._faults.setdefault(fault, []).extend(method(name, times=times, **settings) for name in commands)

    def lift(self, *faults):
        for name in faults or list(self._faults):
            for fault in self._faults.pop(name, []):
                fault.lift()
                if name == "late":
                    self.wait_until(lambda fault=fault: fault.ran == fault.fired)

    def deliver_late(self):
        late = list(self._faults.get("late", []))
        self.lift("late")
        return sum(fault.fired for fault in late)

    def _open(self):
        client = _CLIENT.format(python=LIGHT_PYTHON, socket=str(self._serve_json(self._answer)), down=_DOWN)
        (self.folder / "real").mkdir()
        paths = {name: self.folder / "real" / name for name in _COMMANDS}
        for path in paths.values():
            path.write_text(client)
            path.chmod(0o755)
        self.faults = Faults(self.folder / "wrapped", paths)
        self._cleanup.callback(self.faults.lift)
        self._cleanup.callback(self.lift)
        self.bin = self.faults.bin
        profile = self.folder / "profile.jhscheduler"
        profile.write_text(f'export PATH={shlex.quote(str(self.bin))}:"$PATH"\n')
        self.login_setup = f". {shlex.quote(str(profile))}"

    def _answer(self, call, uid):
        """The exit code, errors and output, or None to ask for standard input."""
        try:
            if call["args"] == ["-V"]:
                reply = Reply("JH UniScheduler {}.{}\n".format(*self.quirks.version))
            else:
                reply = _COMMANDS[call["name"]](self, {**call, "uid": uid})
        except Refusal as refusal:
            reply = Reply(err=f"{refusal}\n", code=255)
        return reply and f"{reply.code}\0{reply.err}\0{reply.out}"

    def _may_start(self, job):
        if job.held:
            return False
        try:
            if "-cwd" in job.request["options"] and not job.cwd.is_dir():
                job.cwd.mkdir(parents=True)
                os.chown(job.cwd, job.uid, -1)
        except OSError:
            return False
        return True

    def _reset(self, job):
        super()._reset(job)
        job.held = job.notes["force"] = False

    def _finish(self, job):
        if job.stdout and job.notes["summary"]:
            with job.stdout.open("a", errors="surrogateescape") as output:
                output.write(f"\n{'-' * 60}\nJob <{job.id}> <{job.name}> was submitted from host <login1>.\n")
                if self.quirks.names_limits and job.cause in _LIMITS:
                    output.write(f"{_LIMITS[job.cause]}: job killed after reaching a limit.\n")
                output.write(f"{ending(self, job)}\n\nResource usage summary:\n    CPU time : 0.01 sec.\n")
