"""Runs a pipeline as a user would: through a hook, or through an operator under `dag.test()`."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from structlog.testing import capture_logs

from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult
from tests.files import later_stage
from tests.pipelines import commands, flow, selection, trees, user
from tests.pipelines.dags import dag_of
from tests.pipelines.pipeline import RETRIED, SLICED
from tests.ui.scene import view_in

_LIVE = ("queued", "running")


@dataclass
class Outcome:
    #: Empty if there is no result.
    jobs: dict[str, JobStatus]
    #: The name and the text of what the hook or the task raised.
    error: str | None
    #: How often each job has started.
    starts: Counter
    #: What was said of jobs before the result, or beside it.
    told: list[JobStatus]
    #: Each count by status that was given at the end, by where.
    counts: dict[str, dict[str, int]]
    #: What a later stage got of the completed jobs' outputs, or why it got nothing. None if there was no such stage.
    handed_on: dict | str | None = None


class Site:
    """One pipeline's folders, on a scheduler that the local transport reaches."""

    def __init__(self, folder, scheduler, python, pipeline):
        self.folder, self._scheduler, self._pipeline = folder, scheduler, pipeline
        self.sources, self.shared, self.target = folder / "sources", folder / "cluster/shared", folder / "target"
        self.published, self.disk = folder / "cluster/published", folder / "cluster/disk"
        self._trace, self._last = folder / "cluster/trace", {}
        self.shared.parent.mkdir(parents=True)
        self._trace.touch()
        trees.write(self.shared, pipeline.in_folder)
        trees.write(self.target, pipeline.in_target)
        trees.write(self.published, pipeline.in_target)
        self.disk.mkdir()
        user.own(self.shared.parent)
        extra = {"work_dir": str(folder / "cluster/work"), "min_poll_interval": 0.1, "grace_period": 1}
        extra["cache_days"] = pipeline.cache_days
        if scheduler == "local":
            extra |= {"cpus": 4, "commands": {"python3": python}}
        else:
            extra |= {"transport": "local", "login_shell": False}
        self._conn_id = f"site_{folder.name}"
        os.environ[f"AIRFLOW_CONN_{self._conn_id.upper()}"] = json.dumps({"conn_type": scheduler, "extra": extra})

    def run(self, run):
        trees.write(self.sources, {name: f for name, f in run.sources.items() if self._is_stale(name, f)})
        user.own(self.sources)
        self._purge(run)
        selection.trouble_the_cache(self.folder / "cluster/work", run.to_the_cache)
        self._trace.write_text("")
        jobs = [self._declared(job, run) for job in run.jobs]
        policy = {"poll_interval": 0.2, "retry_max": 1, "retry_on": [RETRIED], "continue_on": [SLICED]}
        policy |= {"cleanup": "on_success"} if run.cleanup else {}
        policy |= {"pack": {"cpus": 3, "walltime": "10m"}} if self._pipeline.packed else {}
        hook = (LocalHook if self._scheduler == "local" else SlurmHook)(self._conn_id, self.folder / "ledgers")
        self._told, self._counts, self._last = [], {}, {}
        with mock.patch.object(sizes, "MOST_LISTED", 1 if self._pipeline.paged else sizes.MOST_LISTED):
            result, error = (self._as_task if self._pipeline.reuses else self._by_hook)(hook, run.owner, jobs, policy)
        if result and self._pipeline.paged:
            self._last = {job.name: job for job in hook.iter_results(result.results_location)}
            self._told += result.failures
            self._counts["the result"] = result.counts
        elif result:
            self._last = {job.name: job for job in result.job_statuses}
            self._told += hook.iter_results(result.results_location) if result.results_location else []
        has_files = any(job.status == "completed" for job in self._last.values())
        handed_on = self._hand_on(hook, result, policy) if run.is_taken_from and has_files and not error else None
        hook._close()
        starts = Counter(self._trace.read_text().split())
        return Outcome(self._last, error, starts, self._told, self._counts, handed_on)

    def _hand_on(self, hook, result, policy):
        """The later job shows what it was given, and then spoils that."""
        command = "mkdir got && cp -RLp in/. got && find in -type f -exec sh -c 'echo spoilt >\"$1\"' sh {} ';'"
        job = {"command": command, "inputs": later_stage.some() | {"path": "in"}}
        try:
            later = later_stage.run_after(result, hook, [job], policy | {"cleanup": "never"})
        except HpcError as error:
            return str(error)
        return later.error_message or trees.read(Path(later.job_statuses[0].work_dir, "got"))

    def _is_stale(self, name, file):
        return not (path := self.sources / name).exists() or (file.content and path.read_bytes() != file.content)

    def _purge(self, run):
        for name, product in run.purged:
            if name in self._last and self._last[name].work_dir:
                path = Path(self._last[name].work_dir, commands.path_of(run.job(name), product))
                if self._last[name].status == "completed":
                    subprocess.run(["chmod", "-fR", "u+w", path])
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def _declared(self, job, run):
        def input_of(each):
            if each.gathered is not None:
                return flow.declared(each, run)
            if each.parent:
                origin = {"job": each.parent, "source": commands.path_of(run.job(each.parent), each.source)}
            else:
                origin = selection.declared(each, self.sources)
            return origin | {"path": each.path} | ({"mode": each.mode} if each.mode else {})

        def output_of(key):
            path = commands.GLOB if key == "log" else commands.path_of(job, key)
            targets = {"download_to": str(self.target)} if key in job.downloads else {}
            targets |= {"publish_to": str(self.published)} if key in job.publishes else {}
            return {"path": path, **targets, "save_as": job.save_as if targets else None}

        return {
            "name": job.name,
            "command": commands.command(job),
            "env": {"TRACE": str(self._trace)},
            "inputs": list(map(input_of, job.inputs)),
            "outputs": [
                *map(output_of, job.outputs),
                *({"path": commands.path_of(job, key), "temporary": True} for key in job.temporary),
            ],
            "after": list(job.after),
            "scratch": job.scratch and str(self.disk),
            "working_dir": str(self.shared) if job.shares else None,
        }

    def _by_hook(self, hook, owner, jobs, policy):
        try:
            if self._pipeline.way == "run_stage":
                return hook.run_stage(owner, jobs, policy, timeout=200), None
            stage_id, deadline = hook.submit_stage(owner, jobs, policy), time.monotonic() + 200
            if self._pipeline.way == "as_completed":
                self._told += hook.as_completed(stage_id, timeout=200)
                self._counts["as_completed"] = Counter(job.status for job in self._told)
            while time.monotonic() < deadline:
                status = hook.check_stage_status(stage_id)
                self._told += [job for job in status.job_statuses or () if job.status not in (*_LIVE, "unknown")]
                if status.status not in _LIVE:
                    break
                time.sleep(0.2)
            self._counts["check_stage_status"] = status.counts
            return hook.get_stage_results(stage_id), None
        except Exception as error:
            return None, f"{type(error).__name__}: {error}"

    def _as_task(self, hook, owner, jobs, policy):
        _make_database()
        errors = []

        def note(context):
            error = context["exception"]
            errors.append(f"{type(error).__name__}: {error}")

        arguments = {"conn_id": self._conn_id, "jobs": jobs, "policy": policy, "on_failure_callback": note}
        dag = dag_of(self._scheduler, owner, deferrable=self._pipeline.way == "deferred task", **arguments)
        with capture_logs() as lines:
            task = dag.test().get_task_instance("stage")
        if value := task.xcom_pull("stage"):
            self._counts["XCom's stage_status"] = task.xcom_pull("stage", key="stage_status")["counts"]
            self._counts["the tab"] = view_in(lambda key: task.xcom_pull("stage", key=key))["status"]["counts"]
            self._counts["the log"] = _counts_in(lines)
        error = next((each for each in errors if "Some jobs failed" not in each), None)
        return value and StageExecutionResult.model_validate(value), error


def _counts_in(log):
    """From the line that sums the stage up."""
    (last,) = (line for each in log if (line := str(each["event"])).startswith("Stage 'stage' has ended"))
    counts = Counter()
    for count, status in re.findall(r"(\d+) (completed|failed|cancelled)", last):
        counts[status] += int(count)
    return counts


@functools.cache
def _make_database():
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True, capture_output=True)
