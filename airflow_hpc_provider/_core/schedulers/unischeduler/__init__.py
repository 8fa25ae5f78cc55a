"""JH UniScheduler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Workspace
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.refusals import Refusals
from airflow_hpc_provider._core.schedulers.unischeduler.dialect import UniSchedulerDialect
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

# The scheduler's clock for a job starts before the login shell, and the wrapper's after it.
_LOGIN_SECONDS = 10


class UniSchedulerScheduler(BatchScheduler):
    dialect_class = UniSchedulerDialect

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._tries = endpoint.settings(Refusals).submit_tries

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        """An error that keeps coming while jjobs answers, and shows no job, is a refusal in unfamiliar words."""
        answers = dict(await super().submit(workspace, batches))
        for batch in batches:
            submission = batch.submission
            answer = answers.get(submission.token)
            if isinstance(answer, OutcomeUnknown) and submission.sends >= self._tries:
                found = await self.find(workspace.ledger, submission, abandon=True)
                answers[submission.token] = found or InvalidStage(
                    f"jsub failed {submission.sends} time(s), and no job has appeared. {answer}"
                )
        return answers

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        """Every failure is EXIT, so a job that ran out of time is told by how long it ran."""
        looks = await super().poll(ledgers)
        for ledger, look in zip(ledgers, looks, strict=True):
            for submission in ledger.watched():
                if isinstance(look, dict) and (limit := submission.handle.get("walltime")):
                    for slot in submission.slots & look.keys():
                        seen = look[slot]
                        ran = seen.ended_at - seen.started_at if seen.started_at and seen.ended_at else 0
                        if seen.state in ("exit_code", "cancelled") and ran >= max(limit - _LOGIN_SECONDS, limit / 2):
                            look[slot] = replace(seen, state="timeout")
        return looks
