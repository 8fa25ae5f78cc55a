"""Tries, with three short jobs, what the provider assumes of a scheduler, and says which assumption fails."""

import asyncio
import json
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine.decide.progress import live_slots, progress_of
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.store import LEDGER, FolderStore
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.watch import inspection
from airflow_hpc_provider._core.engine.watch.tracker import Log, Observer, Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.results import JobStatus

_TEST_JOB, _EXIT_CODE, _LOOKUP, _CANCEL = "test job", "exit code", "lookup", "cancel"
_CODE = 7
_REPORT = "Run this again with --save FILE, and send that with a bug report."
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


class _Store(FolderStore):
    """Keeps the ledger that a worker would have left, had it died while its job was being submitted."""

    in_doubt: Ledger | None = None

    def write(self, key: str, text: str) -> None:
        super().write(key, text)
        # A service's first notes come before the request, and later ones may hold the answer.
        noted = self.in_doubt and self.in_doubt.submissions[-1].handle
        if key == LEDGER and not noted and (ledger := Ledger.load(json.loads(text))).unconfirmed():
            self.in_doubt = ledger


class _Trial:
    """A stage of one job, on a task's own path."""

    def __init__(self, stage: Stage, store: _Store, declaration: Declaration) -> None:
        self.stage, self.store, self._declaration = stage, store, declaration
        self.findings: list[Finding] = []

    async def run(self, until: Callable[[], bool] = lambda: False) -> JobStatus | None:
        result = await self.stage.run(lambda: self._declaration, until=until)
        return result.job_statuses[0] if result and result.job_statuses else None


def conformance(hook: BaseHpcHook, job_defaults: object, timeout: float, log: Log) -> Iterator[Finding]:
    """One job at a time. Whatever happens, each is cancelled and its files are removed."""
    word, by_function = secrets.token_hex(8), hook._watcher.scheduler.tested_by_function

    def attempt(
        name: str, steps: Callable[[_Trial], Awaitable[Finding]], command: str, function: str, **params: object
    ) -> list[Finding]:
        job = {"function": function, "params": params} if by_function else {"command": command}
        declaration = Declaration([{"name": "check", **job}], job_defaults, {"poll_interval": 5}, single=True)
        return _attempt(hook, name, declaration, steps, timeout, log)

    async def succeed(trial: _Trial) -> Finding:
        job = await trial.run()
        assert job
        return _verdict(job, word)

    (first,) = attempt(_TEST_JOB, succeed, f'echo \'"{word}"\' > "$HPC_OBJECTIVES"', "builtins:str", object=word)
    yield first
    if first.status == "failed":
        for name in (_EXIT_CODE, _LOOKUP, _CANCEL):
            yield Finding(name, "skipped", "not tried, since the test job failed")
        return
    yield from attempt(_EXIT_CODE, _fail, f"exit {_CODE}", "sys:exit", status=_CODE)
    yield from attempt(_CANCEL, _look_up_and_cancel, "sleep 900", "subprocess:call", args=["sleep", "900"])


def _attempt(
    hook: BaseHpcHook,
    name: str,
    declaration: Declaration,
    steps: Callable[[_Trial], Awaitable[Finding]],
    timeout: float,
    log: Log,
) -> list[Finding]:
    ledger = Ledger(stage_name="airflow-hpc-check", scheduler=hook.conn_type, conn_id=hook.conn_id)
    waiting = _Waiting()
    with tempfile.TemporaryDirectory() as folder:
        store = _Store(Path(folder))
        stage = Stage(Tracker(hook._watcher, ledger, log, waiting), store, storage_at(Path.cwd()))
        trial = _Trial(stage, store, declaration)
        try:
            finding = portal.run(asyncio.wait_for(steps(trial), timeout))
        except TimeoutError:
            detail = f"It had not ended after {timeout:g} s ({waiting.note or 'it was never seen'})."
            remedy = "Allow a longer --timeout, or choose a quicker queue or a short walltime with --job-defaults."
            finding = Finding(name, "failed", detail, remedy)
        except ClusterUnreachable as error:
            finding = Finding.of_error(name, error)
        except HpcError as error:
            finding = Finding(name, "failed", str(error), _SET_DEFAULTS if name == _TEST_JOB else _REPORT)
        finally:
            left = portal.run(_clear_away(stage.tracker))
    if left:
        status = "warning" if finding.status == "ok" else finding.status
        finding = Finding(name, status, finding.detail, f"{finding.remedy or ''} {left}".strip())
    return [*trial.findings, finding]


def _broken(name: str, assumption: str, fact: str) -> Finding:
    return Finding(name, "failed", f"The provider assumes that {assumption}. But {fact}.", _REPORT)


def _told(job: JobStatus) -> str:
    return f"job {job.native_id} was reported as {job.reason or job.status}, with code {job.return_code}: {job.message}"


async def _fail(trial: _Trial) -> Finding:
    job = await trial.run()
    assert job
    if (job.reason, job.return_code) == ("exit_code", _CODE):
        return Finding(_EXIT_CODE, "ok", f"job {job.native_id} failed with code {_CODE}, as it was told to")
    return _broken(_EXIT_CODE, f"a job that exits with {_CODE} is seen to fail with that code", _told(job))


async def _look_up_and_cancel(trial: _Trial) -> Finding:
    stage, tracker = trial.stage, trial.stage.tracker
    job = await trial.run(lambda: any(stage.ledger.watched()))
    if job is None:
        trial.findings.append(await _look_up(trial))
        while live_slots(stage.ledger) and not progress_of(stage.ledger).running:
            try:
                await tracker.look()
            except ClusterUnreachable as error:
                tracker.record_outage(error)
    if job or not live_slots(stage.ledger):
        fact = _told(job or (await stage.statuses())[0])
        return _broken(_CANCEL, "a job that sleeps is seen to run until it is cancelled", fact)
    confirmed, (job,) = await tracker.cancel(), await stage.statuses()
    if confirmed and job.status == "cancelled":
        return Finding(_CANCEL, "ok", f"job {job.native_id} was cancelled while it ran, and the scheduler confirmed it")
    return _broken(_CANCEL, "you may cancel your running job, and that it is then seen to have ended", _told(job))


async def _look_up(trial: _Trial) -> Finding:
    """As after a lost reply. A new job may be listed late."""
    scheduler, (submission, *_) = trial.stage.tracker.watcher.scheduler, trial.stage.ledger.watched()
    assert trial.store.in_doubt
    deadline = time.monotonic() + scheduler.site.grace_period
    while True:
        overdue = time.monotonic() > deadline
        try:
            (found,) = await inspection.census(scheduler, [(trial.store.in_doubt, set())])
        except ClusterUnreachable as error:
            found = error
        if isinstance(found, list) and submission.native_id in [each.native_id for each in found]:
            return Finding(_LOOKUP, "ok", f"job {submission.native_id} was found without the reply to its submission")
        if overdue:
            fact = f"job {submission.native_id}, with the token {submission.label}, was not found"
            why = "" if isinstance(found, list) else f": {str(found).rstrip('.')}"
            return _broken(_LOOKUP, "a job whose submission got no reply can be found again", fact + why)
        await asyncio.sleep(scheduler.site.min_poll_interval)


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
