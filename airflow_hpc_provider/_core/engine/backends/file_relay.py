"""Where jobs share no folder, takes their files through the worker: to the next job, or to their own next slice."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.engine.backends import collecting
from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import Bundle, FrozenJob, Link
from airflow_hpc_provider._core.model.observations import Attempt
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.destinations import RECORDS
from airflow_hpc_provider._core.staging.downloads import require_delivered
from airflow_hpc_provider.exceptions import InvalidStage


@contextlib.asynccontextmanager
async def relaying(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, jobs: Mapping[int, FrozenJob], batches: list[Batch]
) -> AsyncIterator[Sequence[Batch]]:
    """The batches with those files among their inputs, which last as long as the block."""
    needy = {
        batch.submission.token: batch
        for batch in (() if scheduler.staging.shares_files else batches)
        if batch.submission.slice > 1 or any(job.payload and job.payload.links for job in batch.jobs)
    }
    if not needy:
        yield batches
        return
    with tempfile.TemporaryDirectory(prefix="airflow-hpc-") as folder:
        relay = Relay(scheduler, workspace, ledger, jobs, Path(folder))
        for token, batch in needy.items():
            needy[token] = replace(batch, jobs=[await relay.load(job) for job in batch.jobs])
        revision = new_revision()
        await scheduler.extend(workspace, revision, [job for batch in needy.values() for job in batch.jobs])
        for submission in ledger.submissions:
            if submission.token in needy:
                submission.revision = revision
        yield [needy.get(batch.submission.token, batch) for batch in batches]


class Relay:
    def __init__(
        self, scheduler: Scheduler, workspace: Workspace, ledger: Ledger, jobs: Mapping[int, FrozenJob], folder: Path
    ) -> None:
        self._scheduler, self._workspace, self._ledger, self._jobs = scheduler, workspace, ledger, jobs
        self._folder = folder
        self._fetched: dict[int, Inputs | None] = {}

    async def load(self, job: FrozenJob) -> FrozenJob:
        """A link to a file that did not come back stays, and the job fails on it with the reason."""
        payload, taken, unmet = job.definition, list[Bundle](), list[Link]()
        left_out = quorums.left_out(self._ledger, job.slot)
        for link in (link for link in payload.links if link.slot not in left_out):
            files = await self._outputs(int(link.slot or 0), [COMPLETED])
            try:
                taken.append(await asyncio.to_thread(_taken, files, link))
            except InvalidStage:
                unmet.append(link)
        own = await self._outputs(job.slot, self._ledger.rules.continue_on)
        carried = (await asyncio.to_thread(own.bundle, InputSpec(source=".", path=".")),) if own else ()
        return replace(
            job,
            quorums=(),
            payload=replace(payload, inputs=(*taken, *payload.inputs), links=tuple(unmet), carried=carried),
        )

    async def _outputs(self, slot: int, causes: Sequence[str | int]) -> Inputs | None:
        """Those of the job's last attempt that ended so, downloaded."""
        if slot not in self._fetched:
            self._fetched[slot] = None
            if sub := next((sub for sub in reversed(self._ledger.submissions) if slot in sub.ended_by(causes)), None):
                here = self._folder / str(slot)
                aim = {"download_to": str(here), "publish_to": None, "save_as": None}
                outputs = (each.model_copy(update=aim) for each in self._jobs[slot].outputs)
                job = replace(self._jobs[slot], outputs=tuple(outputs))
                attempt = Attempt(job, sub, sub.slots.rank(slot), sub.outcome_of(slot))
                require_delivered(await collecting.collect(self._scheduler, self._workspace, self._ledger, [attempt]))
                for folder in (each for each in here.glob("*") if each.name != RECORDS):
                    self._fetched[slot] = Inputs(replace(self._workspace.storage, base=folder))
        return self._fetched[slot]


def _taken(files: Inputs | None, link: Link) -> Bundle:
    if files is None:
        raise InvalidStage("It sent nothing back.")
    source = f"./{link.source}"
    return files.bundle(InputSpec(source=source, path=link.into if files.matches(source, "input")[1] else link.path))
