"""Runs some jobs of a task that has ended again: leaves word for its next try, and clears it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.steps.rerun import Rerun


def load(logs: StageLogs) -> None:
    """The jobs, unless they are so many that only a worker has them."""
    if logs.can_load:
        asyncio.run(logs.load_jobs())


def rerun(task: TaskKey, logs: StageLogs, names: Sequence[str] | None, *, dry_run: bool = False) -> dict[str, Any]:
    """With no ``names``, all that did not complete. Raises ``InvalidStage`` with why not."""
    wish = Rerun.of(logs, names)
    if not dry_run:
        wish.ask(logs.store)
    return {
        "count": len(wish.names or wish.slots),
        "kept": len(logs.ledger.slots) - len(wish.names or wish.slots),
        "jobs": wish.names or [job.name for slot, job in logs.jobs.items() if slot in wish.slots] or None,
        "cleared": database.clear(task, dry_run=dry_run),
    }
