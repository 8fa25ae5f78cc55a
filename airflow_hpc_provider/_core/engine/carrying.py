"""Where jobs share no folder, takes their files through the worker: to the next job, or to their own next slice."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from airflow_hpc_provider._core.engine.packing import returns
from airflow_hpc_provider._core.model.ledger import Ledger, new_revision
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.specs import InputSpec
from airflow_hpc_provider._core.schedulers.base import Batch, Scheduler
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging.base import Workspace


@contextlib.asynccontextmanager
async def carrying(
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
        carrier = Carrier(scheduler, workspace, ledger, jobs, Path(folder))
        for token, batch in needy.items():
            needy[token] = replace(batch, jobs=[await carrier.load(job) for job in batch.jobs])
        revision = new_revision()
        await scheduler.extend(workspace, revision, [job for batch in needy.values() for job in batch.jobs])
        for submission in ledger.submissions:
            if submission.token in needy:
                submission.revision = revision
        yield [needy.get(batch.submission.token, batch) for batch in batches]


class Carrier:
    def __init__(
        self, scheduler: Scheduler, workspace: Workspace, ledger: Ledger, jobs: Mapping[int, FrozenJob], folder: Path
    ) -> None:
        self._scheduler, self._workspace, self._ledger, self._jobs = scheduler, workspace, ledger, jobs
        self._folder = folder
        self._inputs = Inputs(workspace.storage)
        self._fetched: dict[int, dict[str, str]] = {}

    async def load(self, job: FrozenJob) -> FrozenJob:
        """A link to a file that did not come back stays, and the job fails on it with the reason."""
        payload, placed, unmet = job.definition, dict[str, str](), []
        for link in payload.links:
            outputs = await self._outputs(int(link.slot or 0), [COMPLETED])
            paths = [path for path in map(PurePosixPath, outputs) if path.is_relative_to(link.source)]
            placed |= {str(link.path / path.relative_to(link.source)): outputs[str(path)] for path in paths}
            unmet += [] if paths else [link]
        placed |= await self._outputs(job.slot, self._ledger.rules.continue_on)
        specs = [InputSpec(source=source, path=path) for path, source in placed.items()]
        bundles = await asyncio.to_thread(lambda: tuple(map(self._inputs.bundle, specs)))
        return replace(job, payload=replace(payload, inputs=payload.inputs + bundles, links=tuple(unmet)))

    async def _outputs(self, slot: int, causes: Sequence[str | int]) -> dict[str, str]:
        """Those of the job's last attempt that ended so, downloaded."""
        if slot not in self._fetched:
            self._fetched[slot] = {}
            if sub := next((sub for sub in reversed(self._ledger.submissions) if slot in sub.ended_by(causes)), None):
                here = {"download_to": str(self._folder / str(slot))}
                job = replace(
                    self._jobs[slot], outputs=tuple(o.model_copy(update=here) for o in self._jobs[slot].outputs)
                )
                attempt = Attempt(job, sub, sub.slots.rank(slot), sub.outcome_of(slot))
                left = (await returns.collect(self._scheduler, self._workspace, self._ledger, [attempt]))[slot]
                self._fetched[slot] = {path: value["location"] for path, value in left.outputs.items()}
        return self._fetched[slot]
