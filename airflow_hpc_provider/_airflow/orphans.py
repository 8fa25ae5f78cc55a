"""Cancels the jobs of ended tasks from a worker, which has no database and so goes by the ledgers' copies."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence

from airflow_hpc_provider._airflow import ledger_backup, portal
from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._core.engine.progress import live_ids, live_slots
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook

_logger = logging.getLogger(__name__)


def cancel_all() -> list[str]:
    """Names the tasks that it has cleaned up after. Raises, in the end, if some jobs may be left."""
    clusters: dict[tuple[str, str | None], dict[str, Ledger]] = defaultdict(dict)
    swept, troubles = [], []
    for name in ledger_backup.names():
        try:
            # The copy is read before the state, so that a clear cannot put a new try's jobs in it.
            if (ledger := ledger_backup.to_sweep(name)) and _has_ended(ledger):
                clusters[ledger.scheduler, ledger.conn_id][name] = ledger
        except HpcError as error:
            troubles.append(f"Variable {name}: {error}")
    for (scheduler, conn_id), ledgers in clusters.items():
        why = "The log says why."
        try:
            hook = BaseHpcHook._class_for(scheduler)
            portal.run(_cancel(Watcher(hook.scheduler_class(endpoint_of(hook, conn_id))), list(ledgers.values())))
        except HpcError as error:
            why = str(error)
        for name, ledger in ledgers.items():
            if live_slots(ledger):
                troubles.append(f"{live_ids(ledger)} of {_title(ledger)} (Variable {name}). {why}")
            elif _has_ended(ledger):
                ledger_backup.discard(ledger.origin)
                swept.append(_title(ledger))
    if troubles:
        lead = "Some jobs may still run. The next sweep tries again, unless you end them and delete their Variable."
        raise HpcError("\n- ".join([lead, *troubles]))
    return swept


async def _cancel(watcher: Watcher, ledgers: Sequence[Ledger]) -> None:
    """All at once, so that they share their queries and one cancel command."""
    for ledger in ledgers:
        _logger.info("%s has ended, so %s must go.", _title(ledger), live_ids(ledger))
        ledger.current.cancelled_at = time.time()
    try:
        await asyncio.gather(*(Tracker(watcher, ledger, _logger).cancel() for ledger in ledgers))
    finally:
        await watcher.close()


def _has_ended(ledger: Ledger) -> bool:
    return supervisor.task_state(ledger.origin) in supervisor.ENDED_STATES


def _title(ledger: Ledger) -> str:
    task = ledger.origin
    index = f"[{task['map_index']}]" if task["map_index"] >= 0 else ""
    return f"{task['dag_id']}.{task['task_id']}{index} of run {task['run_id']}"
