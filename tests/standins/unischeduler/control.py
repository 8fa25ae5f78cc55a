"""The test's side of the UniScheduler stand-in."""

import functools
import os

from tests.standins.commands import CommandStandIn
from tests.standins.unischeduler.arguments import Refusal, Reply
from tests.standins.unischeduler.jctrl import jctrl
from tests.standins.unischeduler.jsub import jsub
from tests.standins.unischeduler.listings import ending, jhist, jjobs
from tests.standins.unischeduler.quirks import Quirks

_COMMANDS = {"jsub": jsub, "jjobs": jjobs, "jctrl": jctrl, "jhist": jhist}
_LIMITS = {"memory": "TERM_MEMLIMIT", "timeout": "TERM_RUNLIMIT"}


class UniSchedulerStandIn(CommandStandIn):
    """A UniScheduler cluster. See `StandIn` for the shared controls.

    ::

        with UniSchedulerStandIn(PROFILES["terse"], minute=0.5) as cluster:
            run(login_setup=cluster.login_setup)   # or put cluster.bin on PATH
            assert cluster.calls["jsub"] == 1 and not cluster.live_jobs()

    ``bin`` holds ``jsub``, ``jjobs``, ``jctrl`` and ``jhist``, which need no environment and so work behind
    sshd. ``login_setup`` is a shell line that puts them on PATH.

    Ids in ``jobs`` are ``"101"`` and, for elements, ``"101[3]"``. A submission is a dict of ``args``,
    ``options`` (with the directives merged in), ``script`` and ``cwd``. ``calls`` counts by command.
    `force_state` takes a word such as ``quirks.unknown_state``. After `forget`, only ``jhist -n 0`` knows
    a job.

    Attributes that a test may set: ``minute`` (seconds in a minute of ``-W``), ``queues`` (the first is the
    default), ``max_array_index``, ``next_id`` and ``keeps_history``. ``-M`` limits the resident memory of a
    job's whole tree. Multi-host jobs run once, as on their first host. ``jsub -w``, ``-b`` and ``-t`` are taken,
    but have no effect. Except for ``Job <ID> is not found``, the wording of errors is made up.

    ``faults`` is the `Faults` rig around the commands, for their arguments and for finer faults than `arm`'s.
    A fault that `arm` puts on several commands counts ``times`` for each.
    """

    COMMANDS = tuple(_COMMANDS)
    LOST = "Timed out waiting for the scheduler's reply.", 255
    REFUSED = "User cannot use the queue. Job not submitted.", 1
    DOWN = "Cannot connect to the scheduler. Please wait ...", 255

    def __init__(self, quirks=None, *, minute=60.0, **options):
        super().__init__(quirks or Quirks(), **options)
        self.minute = minute
        self.queues = ["normal", "gpu"]
        self.max_array_index = 5000
        self.keeps_history = True

    def deliver_late(self):
        late = self._faults.get("late", [])
        self.lift("late")
        self.wait_until(lambda: all(fault.ran == fault.fired for fault in late))
        return sum(fault.fired for fault in late)

    def _ways(self):
        rig, status = self.faults, ["jjobs", "jhist"]
        return super()._ways() | {
            "late": (rig.late_twin, ["jsub"], (None, *self.LOST)),
            "status_fails": (rig.fail, status, self.DOWN),
            "status_garbage": (rig.garbage, status, ()),
            "log_fails": (functools.partial(rig.fail, matching="peek"), ["jctrl"], self.DOWN),
            "cancel_fails": (functools.partial(rig.fail, matching="kill"), ["jctrl"], self.DOWN),
        }

    def _open(self):
        super()._open()
        self._cleanup.callback(self.deliver_late)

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
