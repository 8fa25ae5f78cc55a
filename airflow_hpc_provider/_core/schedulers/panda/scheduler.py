"""Sends each job to the grid or, where the connection says so, commands to this machine."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Unknown
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles, LogPiece, LogRequest, Look
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.rehearsal import Rehearsal
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Cancel, Scheduler
from airflow_hpc_provider._core.schedulers.local import LocalScheduler
from airflow_hpc_provider._core.schedulers.panda.grid import BATCH_LIMIT, GridScheduler
from airflow_hpc_provider._core.schedulers.panda.notes import WorkNotes
from airflow_hpc_provider._core.staging.base import Staging, Workspace

# A key of a local job's options, which keeps the two kinds out of one submission. Each side's notes go by its name.
_LOCAL, _GRID = "local", "grid"
_LOCAL_EXTRAS = ("work_dir", "cpus", "min_poll_interval", "grace_period")


class _Part:
    """A stage as one side sees it: with its own submissions and notes."""

    def __init__(self, whole: StageRef, side: str) -> None:
        self._whole, self._side = whole, side
        self.submissions = [submission for submission in whole.submissions if _side_of(submission) == side]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    @property
    def handle(self) -> Any:
        return self._whole.handle.get(self._side, {})

    def note(self, handle: dict[str, Any]) -> None:
        self._whole.note({**self._whole.handle, self._side: handle})

    def watched(self) -> Iterator[SubmissionRef]:
        return (submission for submission in self._whole.watched() if _side_of(submission) == self._side)


class _EitherStaging(Staging):
    keeps_payloads = True

    def __init__(self, sides: Mapping[str, Scheduler]) -> None:
        self._sides = {name: side.staging for name, side in sides.items()}

    def complete(self, spec: JobSpec) -> JobSpec:
        return self._sides[_GRID].complete(spec)

    async def read_logs(self, requests: Sequence[tuple[StageRef, LogRequest]]) -> Sequence[LogPiece | None]:
        local = {
            at: (_Part(stage, _LOCAL), ask)
            for at, (stage, ask) in enumerate(requests)
            if _side_of(ask.submission) == _LOCAL
        }
        pieces = dict(zip(local, await self._sides[_LOCAL].read_logs(list(local.values())), strict=True))
        return [pieces.get(at) for at in range(len(requests))]

    async def preview(
        self, stage: StageRef, attempts: Sequence[Attempt], mask: Mask | None = None
    ) -> Mapping[int, JobFiles]:
        files: dict[int, JobFiles] = {}
        for name, side in self._sides.items():
            if own := [each for each in attempts if _side_of(each.submission) == name]:
                files |= await side.preview(_Part(stage, name), own, mask)
        return files

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        files: dict[int, JobFiles] = {}
        for name, side in self._sides.items():
            if own := [each for each in attempts if _side_of(each.submission) == name]:
                files |= await side.collect(_workspace(workspace, name), own)
        return files

    async def remove(self, stage: StageRef) -> None:
        await self._sides[_LOCAL].remove(_Part(stage, _LOCAL))


class PandaScheduler(Scheduler):
    tested_by_function = starts_images = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._grid = GridScheduler(endpoint)
        self.lookup = self._grid.lookup
        extra = {key: endpoint.extra[key] for key in _LOCAL_EXTRAS if key in endpoint.extra}
        self._sides = {_LOCAL: LocalScheduler(Endpoint(endpoint.conn_id, extra=extra)), _GRID: self._grid}
        self.title, self.staging = self._grid.title, _EitherStaging(self._sides)
        if self._grid.connection.extras.command_jobs == "local":
            self.cannot_pack = "An allocation is a command, so set the connection's command_jobs to grid to pack jobs."

    def admit(self, job: FrozenJob) -> None:
        if job.definition.kind == "function" or self._grid.connection.extras.command_jobs == "grid":
            self._grid.admit(job)
            return
        # A mixed stage shares its job_defaults, and these two say how to run on the grid.
        self._grid.connection.options(job.request.options)
        job.request = replace(job.request, queue=None, options={})
        self._sides[_LOCAL].admit(job)
        job.request = replace(job.request, options={_LOCAL: True})

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        for name, side in reversed(self._sides.items()):
            if own := [job for job in jobs if _side_for(job.request) == name]:
                await side.prepare(_workspace(workspace, name), revision, own)
        return BATCH_LIMIT

    async def extend(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> int:
        for name, side in reversed(self._sides.items()):
            if own := [job for job in jobs if _side_for(job.request) == name]:
                await side.extend(_workspace(workspace, name), revision, own)
        return BATCH_LIMIT

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, Answer]:
        answers: dict[str, Answer] = {}
        for name, side in self._sides.items():
            if own := [batch for batch in batches if _side_for(batch.request) == name]:
                for batch in own:
                    with WorkNotes.editing(batch.submission) as notes:
                        notes.local = name == _LOCAL
                answers |= await side.submit(_workspace(workspace, name), own)
        return answers

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | Unknown | None:
        name = _side_of(submission)
        return await self._sides[name].find(_Part(stage, name), submission, abandon=abandon)

    async def poll(self, stages: Sequence[StageRef]) -> Sequence[Look]:
        looks: list[Look] = [{} for _ in stages]
        for name, side in self._sides.items():
            parts = {at: part for at, stage in enumerate(stages) if any((part := _Part(stage, name)).watched())}
            for at, look in zip(parts, await side.poll(list(parts.values())) if parts else (), strict=True):
                if isinstance(seen := looks[at], dict):
                    looks[at] = seen | look if isinstance(look, dict) else look
        return looks

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        for name, side in self._sides.items():
            if own := [
                each._replace(stage=_Part(each.stage, name)) for each in cancels if _side_of(each.submission) == name
            ]:
                await side.cancel(own)

    async def add_usage(self, stage: StageRef, attempts: Sequence[Attempt], files: Mapping[int, JobFiles]) -> None:
        if own := [each for each in attempts if _side_of(each.submission) == _LOCAL]:
            await self._sides[_LOCAL].add_usage(_Part(stage, _LOCAL), own, files)

    async def foresee(self, stage: StageRef, jobs: Sequence[FrozenJob]) -> int:
        if any(_side_for(job.request) == _LOCAL for job in jobs):
            await self._sides[_LOCAL].foresee(_Part(stage, _LOCAL), jobs)
        return BATCH_LIMIT

    async def rehearse(self, workspace: Workspace, batches: Sequence[Batch]) -> Sequence[Rehearsal]:
        shown: list[Rehearsal] = []
        for name, own in itertools.groupby(batches, lambda batch: _side_for(batch.request)):
            shown += await self._sides[name].rehearse(_workspace(workspace, name), list(own))
        return shown

    def native_id(self, submission: SubmissionRef, element: int) -> str | None:
        return self._sides[_side_of(submission)].native_id(submission, element)

    async def identify(self) -> str:
        return await self._grid.identify()

    async def close(self) -> None:
        for side in self._sides.values():
            await side.close()


def _side_for(request: Request) -> str:
    return _LOCAL if _LOCAL in request.options else _GRID


def _side_of(submission: SubmissionRef) -> str:
    return _LOCAL if WorkNotes.of(submission).local else _GRID


def _workspace(workspace: Workspace, side: str) -> Workspace:
    return replace(workspace, stage=_Part(workspace.stage, side))
