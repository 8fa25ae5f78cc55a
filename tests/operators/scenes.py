"""Plays many stories at once on one real Airflow and one real Slurm, since each is mostly waiting.

@side_by_side
def test_mark_failed_cancels(scene):
    scene.start()                       # one task, whose jobs "a" and "b" run until released
    scene.wait_until_watched()
    scene.mark("failed")
    scene.wait_until_no_jobs()
"""

import contextlib
import functools
import inspect
import secrets
import subprocess

import pytest

from airflow_hpc_provider.testing._sshd import Sshd
from tests.rigs.faults import Faults
from tests.rigs.link import Link
from tests.rigs.slurm import WRAPPED
from tests.rigs.waiting import wait_for

AT_ONCE = 10
TASK = "stage"
PATIENCE = 240
#: For each module's `pytestmark`. A story's test may wait for those before it.
MARKS = [pytest.mark.xdist_group("busy_airflow"), pytest.mark.timeout(900)]

# A run that finds its job's lock taken has met another run of the same job.
_PAYLOAD = """\
cd {folder}; exec 7>>"lock.$HPC_JOB_NAME"
flock -n 7 || touch overlap
trap 'sleep 1; exit 143' TERM
echo "$HPC_ATTEMPT" >>"runs/$HPC_JOB_NAME"
until [ -e go ] || [ -e "go.$HPC_JOB_NAME" ]; do sleep 0.5; done
{then}
"""

_DAG = """\
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule, task
from crashing import CrashingOperator

from airflow_hpc_provider import Job, Policy, Resources, exceptions
from airflow_hpc_provider.operators.local import LocalOperator
from airflow_hpc_provider.operators.slurm import SlurmOperator

FOLDER = Path({folder!r})
NAME = {name!r}

with DAG(NAME, {dag}):
{body}
"""


def side_by_side(story):
    """Runs `story(scene, **parameters)` in a thread, at the same time as the module's other stories."""

    def test(request, stories, **parameters):
        stories[request.node.nodeid].result()

    names = ["request", "stories", *list(inspect.signature(story).parameters)[1:]]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    test.__doc__, test.story = story.__doc__, story
    return test


def story_of(item):
    story = getattr(item.function, "story", None)
    return story and functools.partial(story, **(item.callspec.params if hasattr(item, "callspec") else {}))


class Scene:
    """A DAG, a connection, a network `link` and Slurm commands with `faults`, all its own."""

    def __init__(self, airflow, slurm, parent):
        self.airflow, self.slurm = airflow, slurm
        self.name = f"s{secrets.token_hex(4)}"
        self.folder = parent / self.name
        (self.folder / "runs").mkdir(parents=True)
        self.work_dir = self.folder / "work"
        self.faults = Faults(self.folder / "faults", {name: slurm.bin / name for name in WRAPPED})
        self._stack = contextlib.ExitStack()
        self._sshd = slurm.sshd
        self.run = None

    def close(self):
        self.release()
        self.faults.lift()
        self._stack.close()

    @functools.cached_property
    def link(self):
        return self._stack.enter_context(Link(self._sshd.port))

    def own_sshd(self):
        """One that may be stopped or spoilt. Ask for it first."""
        sshd = Sshd(path=[self.slurm.bin], env={"SLURM_CONF": self.slurm.env["SLURM_CONF"]})
        self._sshd = self._stack.enter_context(sshd)
        return self._sshd

    def connection(self, **extras):
        ours = {"work_dir": str(self.work_dir), "login_setup": f"PATH={self.faults.bin}:$PATH"}
        quick = {"min_poll_interval": 1, "grace_period": 4}
        return {**self._sshd.connection("slurm", **{**ours, **quick, **extras}), "port": self.link.port}

    def connect(self, **extras):
        """Make the scene's connection, or replace it."""
        self.airflow.add_connection(self.name, self.connection(**extras))

    def job(self, name, then="", **fields):
        """A job that notes each run, waits to be released, and runs `then`."""
        return {"name": name, "command": _PAYLOAD.format(folder=self.folder, then=then), **fields}

    def define(self, code="", *, operator="SlurmOperator", dag="", policy=None, before="", **arguments):
        """Write a DAG of one task. `code` holds its arguments that are not literals, and `before` what they need."""
        if not {"command", "job", "jobs"} & arguments.keys():
            arguments["jobs"] = [self.job("a"), self.job("b")]
        defaults = {"task_id": TASK, "conn_id": self.name, "stage_name": self.name}
        arguments = {**defaults, "policy": {"poll_interval": 2, **(policy or {})}, **arguments}
        self.write(f"\n{before}\n{operator}(**{arguments!r}, {code})", dag)

    def write(self, body, dag=""):
        lines = "\n".join(f"    {line}" for line in inspect.cleandoc(body).splitlines())
        source = _DAG.format(folder=str(self.folder), name=self.name, dag=dag, body=lines)
        self.airflow.write_dag(f"{self.name}.py", source)

    def start(self, code="", *, extras=None, **arguments):
        self.connect(**(extras or {}))
        self.define(code, **arguments)
        self.trigger()

    def trigger(self, conf=None):
        self.run = self.airflow.trigger(self.name, conf)

    def release(self, name=None):
        (self.folder / (f"go.{name}" if name else "go")).touch()

    def runs(self):
        """How often each job's payload has started. Fails if two runs of one job ever met."""
        assert not (self.folder / "overlap").exists(), "two runs of one job overlapped"
        return {file.name: len(file.read_text().split()) for file in (self.folder / "runs").iterdir()}

    def live_jobs(self):
        def listed():
            # The controller may be restarting.
            with contextlib.suppress(subprocess.CalledProcessError):
                return [self.slurm.live_jobs()]
            return None

        return [job for job in self.wait(listed)[0] if job.name.startswith(self.name)]

    def ledger(self):
        return self.airflow.state_store(self.run, TASK)["hpc.ledger"]

    def native_id(self):
        return self.ledger()["submissions"][-1]["native_id"]

    def log(self, try_number=None):
        return self.airflow.log(self.run, TASK, try_number=try_number) if self.run else ""

    def xcoms(self):
        return self.airflow.xcoms(self.run, TASK)

    def statuses(self):
        result = self.airflow.xcom(self.run, TASK)
        return {job["name"]: job["status"] for job in result["job_statuses"]}

    def mark(self, state):
        self.airflow.mark(self.run, TASK, state)

    def clear(self, **options):
        self.airflow.clear(self.run, TASK, **options)

    def worker(self):
        return self.airflow.worker(self.run, TASK)

    def wait(self, condition, message=None):
        try:
            return wait_for(condition, PATIENCE, message, interval=0.5)
        except AssertionError:
            # A server that has exited is the likelier cause, and this shows its log.
            self.airflow.check()
            raise

    def wait_for_runs(self, **counts):
        self.wait(lambda: self.runs() == counts, lambda: f"the runs {counts}, not {self.runs()}")

    def wait_for_log(self, text):
        self.wait(lambda: text in self.log(), f"{text!r} in the log")

    def wait_for_looks(self, count=3):
        """Until the queue has been asked for that many more times."""
        goal = len(self.faults.calls("squeue")) + count
        self.wait(lambda: len(self.faults.calls("squeue")) >= goal, f"{count} looks at the queue")

    def wait_until_watched(self, **options):
        self.airflow.wait_until_watched(self.run, TASK, **options)

    def wait_until_no_jobs(self):
        self.wait(lambda: not self.live_jobs(), lambda: f"the end of {self.live_jobs()}")

    def wait_for_state(self, *states, **options):
        return self.airflow.wait_for_task(self.run, TASK, *states, **options)

    def ends(self, state, *, tries=1, **runs):
        """The task ends so, in that try, with nothing left in the queue and each payload run so often."""
        assert self.wait_for_state(state)["try_number"] == tries
        assert self.live_jobs() == []
        assert self.runs() == runs

    def succeeds(self, *, tries=1, **runs):
        self.release()
        self.ends("success", tries=tries, **runs)
        assert set(self.statuses().values()) == {"completed"}
        assert not any(self.name in each["value"] for each in self.airflow.api("GET", "/variables")["variables"])
