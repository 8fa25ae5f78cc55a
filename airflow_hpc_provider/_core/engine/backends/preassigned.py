"""Packing where no folder is shared: an allocation takes a stage folder with its jobs along, and sends it back.

What comes back is unpacked on the worker, and read there as a shared folder would be.
"""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.engine.backends.collecting import bring_home
from airflow_hpc_provider._core.engine.backends.file_relay import Relay
from airflow_hpc_provider._core.engine.decide import autoscale, runner_events
from airflow_hpc_provider._core.engine.decide.planning import queue_plan
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, InputFile, digest_of
from airflow_hpc_provider._core.model.slots import Slots, format_ranges
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources.inputs import bundle_of
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.staging.packs.definitions import Definitions
from airflow_hpc_provider._core.staging.packs.queues import plan_text
from airflow_hpc_provider._core.staging.storage import Storage

Load = Callable[[Submission, FrozenJob], Awaitable[FrozenJob]]


def assign(ledger: Ledger, count: int) -> list[dict[str, Slots]]:
    """All the jobs that are ready, to each allocation in turn."""
    shares: list[dict[str, Slots]] = [{} for _ in range(count)]
    ready = ((queue.token, slot) for queue, slots in autoscale.ready(ledger) for slot in slots)
    for turn, (token, slot) in enumerate(ready):
        shares[turn % count].setdefault(token, Slots()).add(slot)
    return list(filter(None, shares))


@contextlib.asynccontextmanager
async def with_its_jobs(
    scheduler: Scheduler, workspace: Workspace, ledger: Ledger, jobs: Mapping[int, FrozenJob]
) -> AsyncIterator[Load]:
    """Gives an allocation's job its stage folder as inputs, which last as long as the block."""
    with contextlib.ExitStack() as stack:

        async def load(submission: Submission, job: FrozenJob) -> FrozenJob:
            own = submission.allocation
            assert own
            definitions, entries = stack.enter_context(Definitions(own.tools)), list[Entry]()
            relay = Relay(scheduler, workspace, ledger, jobs, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for queue, held in autoscale.held_by(ledger, own):
                definitions.add([await relay.load(jobs[slot]) for slot in held])
                plan = queue_plan(ledger, queue, jobs).model_copy(
                    update={"revision": own.tools, "slots": format_ranges(held)}
                )
                files = {"plan": plan_text(plan).encode(), layout.CANCELLED: b"", "claims/next-0": b""}
                entries += (Entry(f"{layout.queue_dir(queue.token)}/{name}", text) for name, text in files.items())
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            entries += definitions.entries()
            bundle = bundle_of([await _as_input(entry, folder, workspace.storage) for entry in entries])
            return replace(job, payload=replace(job.definition, inputs=(bundle,)))

        yield load


async def _as_input(entry: Entry, folder: Path, storage: Storage) -> InputFile:
    if isinstance(entry.content, bytes):
        return InputFile(entry.path, digest_of(entry.content), entry.size, content=entry.content)
    if isinstance(entry.content, InputFile):
        return replace(entry.content, path=entry.path)
    with (folder / Path(entry.path).name).open("wb") as file:
        async for chunk in entry.chunks(storage):
            file.write(chunk)
    return InputFile(entry.path, digest_of(file.name), entry.size, source=file.name)


async def release_ended(scheduler: Scheduler, workspace: Workspace, ledger: Ledger) -> None:
    """Fetch what the allocations that have ended send back, and give their jobs their verdicts."""
    for submission in autoscale.unreleased(ledger):
        assert submission.allocation
        run = await bring_home(scheduler, workspace, ledger, submission)
        if not isinstance(run, str):
            runner_events.take_events(ledger, submission.allocation, run)
        runner_events.release(ledger, submission, run if isinstance(run, str) else None)
