"""Tests a connection, and says how to mend what fails."""

import asyncio
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_hpc_provider._airflow import defer_race, portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine import inspection
from airflow_hpc_provider._core.engine.progress import live_slots
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.store import FolderStore
from airflow_hpc_provider._core.engine.tracker import Log, Observer, Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.engine.watcher import Watcher
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.results import JobStatus

_TEST_JOB = "test job"
_SET_DEFAULTS = (
    "Set what the site asks of a job (queue, account, image) in the connection's job_defaults. "
    "Try it first with --job-defaults."
)
_SHARE_FOLDER = "Check that the nodes can write the connection's work_dir, and that the setup in job_defaults works."


class _Waiting(Observer):
    """Remembers why the job waits."""

    note: str | None = None

    async def seen(self, ledger: Ledger, observations: Mapping[int, Observation], watcher: Watcher) -> None:
        for observation in observations.values():
            self.note = f"{observation.state}: {observation.note}" if observation.note else observation.state


def diagnose(hook: BaseHpcHook) -> list[Finding]:
    try:
        scheduler = hook._watcher.scheduler
    except HpcError as error:
        return [Finding.of_error("connection", error)]
    try:
        job_specs([{"command": "true"}], scheduler.site.job_defaults)
        settings = Finding("connection", "ok", "its settings are valid")
    except HpcError as error:
        settings = Finding("connection", "failed", str(error), "Correct the connection's job_defaults.")
    return [settings, *portal.run(inspection.diagnose(scheduler))]


def check_executor() -> Finding:
    unsafe = defer_race.unsafe_executors()
    if not unsafe:
        return Finding("executor", "ok", "it does not fail a deferred task for waking early")
    if unsafe[0] in defer_race.LOCAL_EXECUTOR:
        verb, remedy = "can", f"In [core] executor, replace {unsafe[0]} with {defer_race.OUR_EXECUTOR}."
    else:
        verb, remedy = "may", "Give HPC tasks a retry, which attaches to their jobs."
    detail = f'{unsafe[0]} {verb} fail a deferred task that wakes early, as "state changed externally".'
    return Finding("executor", "warning", detail, remedy)


def run_test_job(hook: BaseHpcHook, job_defaults: object, timeout: float, log: Log) -> Finding:
    """A stage of one job, on a task's own path. Whatever happens, it is cancelled and its files are removed."""
    word = secrets.token_hex(8)
    job: dict[str, Any] = {"name": "check", "command": f'echo \'"{word}"\' > "$HPC_OBJECTIVES"'}
    if hook._watcher.scheduler.tested_by_function:
        job = {"name": "check", "function": "builtins:str", "params": {"object": word}}
    declaration = Declaration([job], job_defaults, {"poll_interval": 5}, single=True)
    ledger = Ledger(stage_name="airflow-hpc-check", scheduler=hook.conn_type, conn_id=hook.conn_id)
    waiting = _Waiting()
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Tracker(hook._watcher, ledger, log, waiting), FolderStore(Path(folder)), storage_at(Path.cwd()))
        try:
            result = portal.run(asyncio.wait_for(stage.run(lambda: declaration), timeout))
            assert result
            finding = _verdict(result.job_statuses[0], word)
        except TimeoutError:
            detail = f"It had not ended after {timeout:g} s ({waiting.note or 'it was never seen'})."
            remedy = "Allow a longer --timeout, or choose a quicker queue or a short walltime with --job-defaults."
            finding = Finding(_TEST_JOB, "failed", detail, remedy)
        except ClusterUnreachable as error:
            finding = Finding.of_error(_TEST_JOB, error)
        except HpcError as error:
            finding = Finding(_TEST_JOB, "failed", str(error), _SET_DEFAULTS)
        finally:
            left = portal.run(_clear_away(stage.tracker))
    if left:
        status = "warning" if finding.status == "ok" else finding.status
        return Finding(_TEST_JOB, status, finding.detail, f"{finding.remedy or ''} {left}".strip())
    return finding


def _verdict(job: JobStatus, word: str) -> Finding:
    if job.status == "completed" and job.objectives == word:
        queued = job.metrics.get("queue_seconds")
        wait = "" if queued is None else f" after {queued:.0f} s in the queue"
        return Finding(_TEST_JOB, "ok", f"job {job.native_id} ran{wait}, and its result came back")
    if job.status == "completed":
        return Finding(_TEST_JOB, "failed", f"Job {job.native_id} ran, but its result did not come.", _SHARE_FOLDER)
    said = " ".join((job.stderr or "").split())[-400:]
    detail = f"{job.message or job.reason} {said}".strip()
    return Finding(_TEST_JOB, "failed", detail, _SET_DEFAULTS if job.reason == "rejected" else _SHARE_FOLDER)


async def _clear_away(tracker: Tracker) -> str | None:
    """What is left for the user to do, if anything."""
    if not await tracker.cancel():
        return f"Cancel {tracker.describe(live_slots(tracker.ledger))} yourself: our cancelling is unconfirmed."
    try:
        await tracker.watcher.scheduler.staging.remove(tracker.ledger)
    except HpcError as error:
        return f"Remove its files yourself: {error}"
    return None
