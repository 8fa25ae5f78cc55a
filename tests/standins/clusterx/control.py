"""The platform behind the stand-in ``clusterx`` package, and the test's side of it."""

import json
import re
import secrets
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.standins import CLEAN_PATH, Job, StandIn


@dataclass(frozen=True)
class Quirks:
    backend: str = "aliyun"
    """``aliyun``, ``volc``, ``ssp``, or a key for the brainpp-like back end: ``brainpp`` or ``rjob``."""
    later_build: bool = False
    """Whether the parameters have ``image_pull_policy``, and ``CLUSTERX_CFG_PATH`` is obeyed."""
    name_suffix: bool = False
    """Whether the server appends ``-<random>`` to a name. A brainpp job's id is its name."""
    max_name_length: int = 256
    strict_names: bool = False
    """Whether a name may hold only lower-case letters, digits and inner hyphens."""
    newest_first: bool = True
    """If not, listings are in order of id, which says nothing of time."""
    list_lag: int = 0
    """How many listings miss a new job."""
    stopping_ended_raises: bool = False


PROFILES = {
    "aliyun": Quirks(),
    "volc": Quirks(backend="volc", newest_first=False, max_name_length=63, stopping_ended_raises=True),
    "ssp": Quirks(backend="ssp", later_build=True, max_name_length=32),
    "brainpp": Quirks(
        backend="brainpp",
        later_build=True,
        name_suffix=True,
        max_name_length=50,
        strict_names=True,
        list_lag=1,
    ),
}

_STATES = {
    "aliyun": ("Queuing", "Running", "Terminating", "Succeeded", "Failed", "Stopped"),
    "volc": ("Queue", "Running", "Stopping", "Success", "Failed", "Killed"),
    "brainpp": ("Pending", "Running", "Running", "Succeeded", "Failed", "Stopped"),
}
# Every node runs the command; one failure fails the job.
_WORKERS = """
for ((rank = 0; rank < WORLD_SIZE; rank++)); do
    RANK=$rank bash "$1" >>"worker-$rank.log" 2>&1 &
    pids+=($!)
done
trap : TERM
for pid in "${pids[@]}"; do until wait "$pid"; do kill -0 "$pid" || exit 1; done; done
"""


class _Rejection(Exception):
    pass


class ClusterxStandIn(StandIn):
    """A site with clusterx installed. See `StandIn` for the shared controls.

    ::

        with ClusterxStandIn(PROFILES["volc"]) as site:
            subprocess.run([site.python, "-c", "import clusterx; ..."])

    ``python`` is an interpreter that has the package and its config from any environment, an SSH session's
    too: it sets ``env`` (``HOME`` and ``PYTHONPATH``), which also suits any Python with pydantic and PyYAML.
    Any number of processes see the same jobs. Never import the package in the test process: it reconfigures
    logging, and prompts if there is no config.

    Delete ``config_file`` to get that prompt; `break_backend` makes the back end fail to import. With any
    proxy variable set, every call fails. `scripts` shows what was written to the shared ``tmpdir``.
    ``shared`` is a folder for tests that jobs can see. A job starts in a private folder, once on each node,
    with only ``PATH``, ``HOME``, ``RANK`` and ``WORLD_SIZE`` set.

    ``calls`` counts requests to the platform: ``create``, ``get``, ``list``, ``log`` and ``stop``; ``run``
    makes a ``create`` and then a ``get``. A submission is the run parameters as a dict. `force_state` takes
    the platform's own word, such as ``FailedHolding``. `crowd` fills listings with other jobs.

    More faults: ``read_back_fails`` (``run`` raises after creating the job), ``reset`` (the connection breaks
    after the job is made), ``not_connected`` (it is never made) and ``hang`` (a call never returns). Other errors
    are a plain RuntimeError, as the package has no types for them, in made-up words.
    """

    FAULTS = StandIn.FAULTS | {"read_back_fails", "reset", "not_connected", "hang"}
    IMAGE = "images.example.org/tests/ubuntu:22.04"
    PARTITION = "main_pool"

    def __init__(self, quirks=None, **options):
        super().__init__(quirks or Quirks(), **options)
        self.bystanders = {}

    def crowd(self, count, *, name="other", state="running"):
        """List ``count`` jobs that are not the test's, ahead of all others. They run nothing.

        Returns them: one that was stopped has ``cause`` set. They are not among ``jobs`` or `live_jobs`.
        """
        request = {"partition": self.PARTITION, "num_nodes": 1, "cmd": "true"}
        with self.lock:
            start = len(self.bystanders)
            jobs = [Job(f"a{start + n:06}", name, request, state=state, exit_code=0) for n in range(count)]
            self.bystanders.update((job.id, job) for job in jobs)
        return jobs

    def scripts(self):
        """The text of every script that the package has written to the shared folder."""
        return [path.read_text() for path in sorted(self.tmpdir.iterdir())]

    def break_backend(self):
        """From the next import, the back end's ``type`` and ``params`` are None, with a ``traceback``."""
        self._write_platform_file(installed=False)

    def _open(self):
        home = self.folder / "home"
        self.tmpdir, self.shared = self.folder / "scripts", self.folder / "shared"
        for folder in (home / ".config", self.tmpdir, self.shared):
            folder.mkdir(parents=True)
            folder.chmod(0o777)
        self._socket = self._serve_json(self._answer)
        section = {"config": str(self._write_platform_file()), "tmpdir": str(self.tmpdir)}
        section.update(image=self.IMAGE, partition=self.PARTITION)
        self.config_file = home / ".config/clusterx.yaml"
        self.config_file.write_text(json.dumps({"default": self.quirks.backend, self.quirks.backend: section}))
        self.env = {"HOME": str(home), "PYTHONPATH": str(Path(__file__).with_name("site"))}
        if self.quirks.later_build:
            self.env["STANDIN_LATER_BUILD"] = "1"
        exports = shlex.join(f"{name}={value}" for name, value in self.env.items())
        launcher = self.folder / "python"
        launcher.write_text(f'#!/bin/sh\nexport {exports}\nexec {shlex.quote(sys.executable)} "$@"\n')
        launcher.chmod(0o755)
        self.python = str(launcher)

    def _write_platform_file(self, installed=True):
        path = self.folder / "platform.json"
        settings = {"endpoint": str(self._socket), "later_build": self.quirks.later_build}
        path.write_text(json.dumps({**settings, "installed": installed}))
        return path

    def _answer(self, request, uid):
        call = request.pop("call")
        self.calls[call] += 1
        reply = {"noise": self._meets("noise"), "hang": self._meets("hang")}
        if reply["hang"]:
            return reply
        faults = {"get": "status_fails", "list": "status_fails", "log": "log_fails", "stop": "cancel_fails"}
        fault = "read_back_fails" if request.pop("read_back", False) else faults.get(call)
        if self._meets(fault):
            return {**reply, "error": "ServiceUnavailable: code 503, please try again"}
        if fault == "status_fails" and self._meets("status_garbage"):
            return {**reply, "value": [{"html": "<h1>200</h1>"}] if call == "list" else {}}
        if call == "create":
            request["uid"] = uid
            if self._meets("not_connected"):
                return {**reply, "value": {"broken": "not_connected"}}
        try:
            value = getattr(self, f"_on_{call}")(**request)
            return {**reply, "value": {"broken": "reset"} if call == "create" and self._meets("reset") else value}
        except _Rejection as rejection:
            return {**reply, "error": str(rejection)}

    def _on_create(self, params, script, uid):
        name = params["job_name"]
        if self.quirks.backend == "ssp" and len(name) > self.quirks.max_name_length:
            raise _Rejection("invalid TrainingJob.Name: value length must be between 1 and 32 runes, inclusive")
        if len(name) > self.quirks.max_name_length or (
            self.quirks.strict_names and not re.fullmatch("[a-z0-9]([a-z0-9-]*[a-z0-9])?", name)
        ):
            raise _Rejection(f"InvalidParameter: code 400, job name {name!r} is not allowed")
        if self.quirks.backend == "volc" and params["priority"] not in (2, 4, 6):
            raise _Rejection("InvalidParameter: code 400, priority must be 2, 4 or 6")
        if self._meets("refused"):
            raise _Rejection("Forbidden: code 403, no permission for this workspace")
        if not self._has_room():
            raise _Rejection("QuotaExceeded: code 400, the number of jobs has reached the limit")
        if self.quirks.name_suffix:
            name += "-" + secrets.token_hex(3)
        prefix = {"aliyun": "dlc", "volc": "t-", "ssp": "pt-"}.get(self.quirks.backend)
        job_id = prefix + secrets.token_hex(7) if prefix else name
        if job_id in self.jobs:
            raise _Rejection(f"AlreadyExists: code 409, {job_id}")
        folder = self.folder / secrets.token_hex(6)
        folder.mkdir()
        folder.chmod(0o777)
        env = {"PATH": CLEAN_PATH, "HOME": str(folder), "WORLD_SIZE": str(params["num_nodes"])}
        job = Job(job_id, name, params, ["bash", "-c", _WORKERS, "bash", script], env, folder, uid=uid)
        if not self._submit(lambda: self._enqueue(job)):
            raise _Rejection("Read timed out. (read timeout=10)")
        return job_id

    def _on_get(self, job_id):
        return self._record(self._find(job_id))

    def _on_list(self, num, partition=None):
        jobs = [job for job in reversed(self.jobs.values()) if not job.forgotten]
        jobs = [job for job in jobs if partition in (None, job.request["partition"])]
        for job in jobs:
            job.notes["listings"] = job.notes.get("listings", 0) + 1
        jobs = [job for job in jobs if job.notes["listings"] > self.quirks.list_lag]
        if not self.quirks.newest_first:
            jobs.sort(key=lambda job: job.id)
        return [self._record(job) for job in [*self.bystanders.values(), *jobs][:num]]

    def _on_log(self, job_id):
        job = self._find(job_id)
        logs = sorted(job.cwd.glob("worker-*.log")) if job.cwd else []
        if not logs and self.quirks.backend != "aliyun":
            raise _Rejection("InvalidState: code 400, the job has no instance")
        shown = logs[:1] if self.quirks.backend == "aliyun" else logs
        text = "".join(path.read_text(errors="replace") for path in shown)
        return "\n".join(text.splitlines()[-100:]) if self.quirks.backend == "volc" else text

    def _on_stop(self, job_id):
        job = self._find(job_id)
        if job.state == "ended" and self.quirks.stopping_ended_raises:
            raise _Rejection("InvalidState: code 400, the job has ended")
        self._stop(job, "killed")

    def _finish(self, job):
        if job.request["retry"] and job.exit_code and job.cause is None and job.runs < 3:
            job.cause = "requeue"

    def _find(self, job_id):
        job = self.jobs.get(job_id) or self.bystanders.get(job_id)
        if job is None or job.forgotten:
            raise _Rejection("Request failed: code 400")
        return job

    def _record(self, job):
        queued, running, stopping, succeeded, failed, stopped = _STATES.get(self.quirks.backend, _STATES["brainpp"])
        if job.state == "ended":
            state = stopped if job.cause else succeeded if job.succeeded else failed
        else:
            state = queued if job.state == "queued" else stopping if job.cause else running
        moments = {"submit_time": job.submitted_at, "start_time": job.started_at, "end_time": job.ended_at}
        return {
            "job_id": job.id,
            "job_name": job.name,
            "status": job.forced_state or state,
            "user": "tester",
            "gpus_per_node": job.request.get("gpus_per_task", 0),
            "cpus_per_node": job.request.get("cpus_per_task", 0),
            "memory": f"{job.request.get('memory_per_task', 0)}Gi",
            "num_nodes": job.request["num_nodes"],
            "partition": job.request["partition"],
            "cmd": f"bash {job.argv[-1]}" if job.argv else "true",
            **{k: v and time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(v)) for k, v in moments.items()},
        }
