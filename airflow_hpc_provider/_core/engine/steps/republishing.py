"""A stored result is given again only while the files that it says are published are there."""

from collections.abc import Iterable, Sequence

from airflow_hpc_provider._core.engine.state.entries import Result, Reusable
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.files import RemoteFiles


async def has_lost_any(scheduler: Scheduler, logs: StageLogs, jobs: Sequence[FrozenJob]) -> bool:
    """For a stage that has been cleaned up, and so has nothing to publish from."""
    if any(output.publish_to for job in jobs for output in job.outputs):
        async for some in logs.results.batches():
            if await _incomplete(scheduler, some):
                return True
    return False


async def forget_incomplete(scheduler: Scheduler, reusable: dict[str, Reusable]) -> None:
    """Without its result, a job's files are read again, and published."""
    slots = await _incomplete(scheduler, (each.result for each in reusable.values() if each.result))
    reusable |= {key: each.model_copy(update={"result": None}) for key, each in reusable.items() if each.slot in slots}


async def _incomplete(scheduler: Scheduler, results: Iterable[Result]) -> set[int]:
    published = {
        file["location"]: each.slot
        for each in results
        for path, file in each.status.files.items()
        if file["conn_id"] and each.status.originals[path].get("lasts")
        if not file["location"].startswith(f"{each.status.work_dir}/")
    }
    found = await RemoteFiles(scheduler.transport).stat(published) if scheduler.transport else published
    return {slot for location, slot in published.items() if location not in found}
