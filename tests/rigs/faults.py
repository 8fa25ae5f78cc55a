"""Wrappers that count the calls of real commands and make them go wrong.

    faults = Faults(tmp_path / "faults", {"sbatch": "/usr/bin/sbatch"})   # put faults.bin first on PATH
    fault = faults.lose_reply("sbatch")          # the next call
    ...
    assert fault.fired == 1
    assert len(faults.calls("sbatch")) == 1

    with faults.fail("squeue", times=None):      # every call, until the block ends
        ...

Every method that arms a fault returns a `Fault` and takes:

    times=1       how many calls it hits; None for all until it is lifted
    after=0       how many calls to let through first
    matching=""   count only calls whose arguments, joined by spaces, contain this text

A call meets at most one fault: the oldest that applies.
"""

import itertools
import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

TIMED_OUT = "Socket timed out on send/recv operation"
NO_CONTROLLER = "Unable to contact slurm controller (connect failure)"


class Call(NamedTuple):
    time: float  # as time.time()
    command: str
    args: list[str]


class Fault:
    """An armed fault. As a context manager, it is lifted on leaving."""

    def __init__(self, folder):
        self._folder = folder

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.lift()

    @property
    def fired(self):
        """How many calls have met it."""
        return self._count("fired")

    @property
    def ran(self):
        """For how many of those the real command has finished. Wait on this for a late twin."""
        return self._count("ran")

    def lift(self):
        """Hit no more calls, and release the ones that it holds."""
        (self._folder / "armed").unlink(missing_ok=True)

    def _count(self, name):
        return (self._folder / name).stat().st_size


class Faults:
    """Makes, in `self.bin`, a wrapper for each of `{name: path of the real executable}`."""

    def __init__(self, folder, commands):
        self._folder = Path(folder)
        self._commands = set(commands)
        self._serial = itertools.count()
        self._armed = []
        self.bin = self._folder / "bin"
        for name in ("bin", "calls", "faults"):
            (self._folder / name).mkdir(parents=True)
        # A copy, for commands that run as a user who cannot reach the tests' folder.
        body = shlex.quote(str(shutil.copy(Path(__file__).with_name("fault_wrapper.sh"), self._folder)))
        for name, real in commands.items():
            settings = _assignments("w", name=name, real=real, rig=self._folder, owner=os.getpid())
            (self.bin / name).write_text(f"#!/bin/sh\n{settings}. {body}\n")
            (self.bin / name).chmod(0o755)

    def calls(self, command=None):
        """The calls of one command, or of all, since the last `reset()`, oldest first."""
        if command is not None:
            self._check(command)
        calls = []
        for file in (self._folder / "calls").glob(f"{command or '*'}@*"):
            if words := file.read_bytes().decode(errors="replace").split("\0")[:-1]:
                calls.append(Call(float(file.name.split("@")[1]), words[0], words[1:]))
        return sorted(calls)

    def lift(self):
        """Lift every fault."""
        while self._armed:
            self._armed.pop().lift()

    def reset(self):
        """Lift every fault and forget the calls."""
        self.lift()
        for file in (self._folder / "calls").iterdir():
            file.unlink()

    def fail(self, command, stderr=None, code=1, **when):
        """Do not run; print `stderr` (by default, that the controller is down) and exit with `code`."""
        if stderr is None:
            stderr = _slurm_error(command, NO_CONTROLLER)
        return self._arm(command, "fail", {"stderr": stderr, "code": code}, **when)

    def lose_reply(self, command, stderr=None, code=1, **when):
        """Run, but print only `stderr` (by default, Slurm's socket time-out) and exit with `code`."""
        if stderr is None:
            stderr = _slurm_error(command, TIMED_OUT)
        return self._arm(command, "lose_reply", {"stderr": stderr, "code": code}, **when)

    def late_twin(self, command, seconds=None, stderr=None, code=1, **when):
        """Fail at once like `lose_reply`, and run `seconds` later, or with None when lifted.

        Standard input is kept for it, unless an argument is a file or `--wrap`.
        """
        if stderr is None:
            stderr = _slurm_error(command, TIMED_OUT)
        settings = {"seconds": "" if seconds is None else seconds, "stderr": stderr, "code": code}
        return self._arm(command, "late_twin", settings, **when)

    def no_id(self, command, **when):
        """Run, then exit 0 having printed nothing."""
        return self.garbage(command, "", run=True, **when)

    def drop_session(self, command, **when):
        """Run, then kill the SSH connection before the reply is printed. The calling script runs on."""
        return self._arm(command, "drop_session", {}, **when)

    def noise(self, command, before="Quota: 4242 of 9000 files", trailing="Maintenance in 17 days", **when):
        """Run, with a line before the reply (on stderr too) and a line after it."""
        return self._arm(command, "noise", {"before": before, "trailing": trailing}, **when)

    def garbage(self, command, text="\x1b[0m<html>502 Bad Gateway</html>\n", run=False, **when):
        """Print `text` instead of the reply and exit 0. The real command runs only with `run`."""
        return self._arm(command, "garbage", {"text": text, "run": int(run)}, **when)

    def delay(self, command, seconds, **when):
        """Sleep, then run."""
        return self._arm(command, "delay", {"seconds": seconds}, **when)

    def hang(self, command, run_first=False, **when):
        """Block until lifted, then run. With `run_first`, run at once and hold back the reply."""
        return self._arm(command, "hang", {"run_first": int(run_first)}, **when)

    def rewrite(self, command, expression, **when):
        """Run, and pass the output through `sed -E`: `rewrite("squeue", "s/RUNNING/NOVEL/")`."""
        return self._arm(command, "rewrite", {"expression": expression}, **when)

    def _check(self, command):
        if command not in self._commands:
            raise ValueError(f"{command} is not wrapped; these are: {sorted(self._commands)}")

    def _arm(self, command, kind, settings, *, times=1, after=0, matching=""):
        self._check(command)
        folder = self._folder / "faults" / f"{command}@{next(self._serial):06}"
        folder.mkdir()
        (folder / "settings").write_text(
            _assignments("f", kind=kind, matching=matching, always=int(times is None), **settings)
        )
        for index, action in enumerate(["pass"] * after + ["fire"] * (times or 0)):
            (folder / f"ticket.{index:06}.{action}").touch()
        for name in ("fired", "ran", "armed"):
            (folder / name).touch()
        self._armed.append(Fault(folder))
        return self._armed[-1]


def _assignments(prefix, /, **values):
    return "".join(f"{prefix}_{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def _slurm_error(command, cause):
    openings = {"sbatch": "sbatch: error: Batch job submission failed", "squeue": "slurm_load_jobs error"}
    return f"{openings.get(command, f'{command}: error')}: {cause}"
