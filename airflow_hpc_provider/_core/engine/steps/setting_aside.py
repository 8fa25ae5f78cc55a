"""Gives an empty folder to a job that runs again though it has not failed. The old one is kept beside that."""

from collections.abc import Sequence

from airflow_hpc_provider._core.engine.decide.progress import last_attempts
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED, UPSTREAM_FAILED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout


async def old_folders(scheduler: Scheduler, ledger: Ledger, submissions: Sequence[Submission]) -> None:
    """Before these are first sent. Either a user has asked, or what the job made rests on a parent's earlier run."""
    again = Slots.joined(each.slots for each in submissions if each.attempt > 1 and each.sends == 1)
    if not again or not (folder := scheduler.shared_folder):
        return
    tokens = {each.token for each in submissions}
    attempts = last_attempts([each for each in ledger.submissions if each.token not in tokens], again)
    outdated = Slots.joined(
        own & (each.ended_by([UPSTREAM_FAILED]) | (each.redone & each.ended_by([COMPLETED]))) for each, own in attempts
    )
    if outdated:
        script = f"""for job in {" ".join(map(layout.job_dir, outdated))}; do
            [ ! -d $job/work ] || mv $job/work $job/work.$$ || exit; rm -rf $job/{{staged,before,links,returned}}
        done"""
        await folder.write_in(ledger, script)
