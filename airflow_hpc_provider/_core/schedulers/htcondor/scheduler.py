"""HTCondor as a scheduler: its dialect, and the release of jobs that travel as parcels."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from airflow_hpc_provider._core.model.answers import Accepted, Answer
from airflow_hpc_provider._core.model.observations import Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.htcondor.dialect import HTCondorDialect
from airflow_hpc_provider._core.schedulers.htcondor.replies import NOT_RELEASED
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import ClusterUnreachable


class HTCondorScheduler(BatchScheduler):
    dialect_class = HTCondorDialect
    _dialect: HTCondorDialect

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.staging.shares_files = self._dialect.settings.shared_folder

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        answers = await super().submit(workspace, batches)
        await self._release({answer.native_id for answer in answers.values() if isinstance(answer, Accepted)})
        return answers

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        looks = await super().poll(stages)
        await self._release(
            {
                str(submission.native_id)
                for stage, look in zip(stages, looks, strict=True)
                if isinstance(look, dict)
                for submission in stage.watched()
                if any(look.get(slot) is NOT_RELEASED for slot in submission.live - submission.cancelling)
            }
        )
        return looks

    def native_id(self, submission: SubmissionRef, element: int) -> str | None:
        return submission.native_id and f"{submission.native_id}.{element - 1}"

    async def _release(self, ids: Collection[str]) -> None:
        """If it fails, the next poll sees that they are still held."""
        if ids and not self._dialect.settings.shared_folder:
            with contextlib.suppress(ClusterUnreachable):
                await self._node.run(self._dialect.release(ids))
