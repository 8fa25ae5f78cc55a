"""Cancels the jobs of ended tasks, going by the ledgers' copies."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._airflow import ledger_backup, portal
from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._airflow.ledger_backup import title
from airflow_hpc_provider._airflow.sweep import deployment
from airflow_hpc_provider._core.engine.decide.progress import live_ids, live_slots
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook

_logger = logging.getLogger(__name__)


def cancel_all() -> list[str]:
    """From a worker. Names the tasks that it has cleaned up after. Raises, in the end, if some jobs may be left."""
    ledgers, troubles, unread = {}, [], set()
    inherited_until = deployment.inherited_until_for_task()
    for name in ledger_backup.names():
        try:
            # The copy is read before the state, so that a clear cannot put a new try's jobs in it.
            if (text := ledger_backup.read(name)) is None:
                unread.add(name)
            elif _has_ended(ledger := ledger_backup.parsed(text)) and not ledger_backup.is_spared(text):
                if ledger_backup.began_at(ledger) >= inherited_until:
                    ledgers[name] = ledger
                else:
                    _logger.warning(
                        "%s is left alone: it began before the database was copied or moved.", title(ledger)
                    )
        except HpcError as error:
            troubles.append(f"Variable {name}: {error}")
    # Those that are not listed any more have only gone meanwhile.
    if unread and (foreign := unread.intersection(ledger_backup.names())):
        _logger.warning(
            "%d task(s) of other teams have live jobs, which this DAG cannot see. The scheduler sweeps them if it can "
            "log in; otherwise each team needs this DAG in a bundle of its own. Their Variables: %s.",
            len(foreign),
            ", ".join(sorted(foreign)),
        )
    troubles += cancel(ledgers).values()
    swept = [ledger for ledger in ledgers.values() if not live_slots(ledger) and _has_ended(ledger)]
    for ledger in swept:
        ledger_backup.discard(ledger.origin)
    if troubles:
        lead = "Some jobs may still run. The next sweep tries again, unless you end them and delete their Variable."
        raise HpcError("\n- ".join([lead, *troubles]))
    return list(map(title, swept))


def cancel(ledgers: Mapping[str, Ledger]) -> dict[str, str]:
    """Takes them by their copies' names, and says of each that still has live jobs what they are and why."""
    clusters: dict[tuple[str, str | None], list[Ledger]] = defaultdict(list)
    for ledger in ledgers.values():
        clusters[ledger.scheduler, ledger.conn_id].append(ledger)
    reasons, started = {}, {}
    for (scheduler, conn_id), some in clusters.items():
        try:
            hook = BaseHpcHook._class_for(scheduler)
            watcher = Watcher(hook.scheduler_class(endpoint_of(hook, conn_id)))
            # Side by side, so that a cluster which is down does not hold up the others.
            started[scheduler, conn_id] = portal.start(_cancel(watcher, some))
        except HpcError as error:
            reasons[scheduler, conn_id] = str(error)
    for cluster, work in started.items():
        reasons[cluster] = str(work.exception() or "The log says why.")
    return {
        name: f"{live_ids(each)} of {title(each)} (Variable {name}). {reasons[each.scheduler, each.conn_id]}"
        for name, each in ledgers.items()
        if live_slots(each)
    }


async def _cancel(watcher: Watcher, ledgers: Sequence[Ledger]) -> None:
    """All at once, so that they share their queries and one cancel command."""
    for ledger in ledgers:
        _logger.info("%s has ended, so %s must go.", title(ledger), live_ids(ledger))
        ledger.current.cancelled_at = time.time()
    try:
        await asyncio.gather(*(Tracker(watcher, ledger, _logger).cancel() for ledger in ledgers))
    finally:
        await watcher.close()


def _has_ended(ledger: Ledger) -> bool:
    return supervisor.task_state(ledger.origin) in supervisor.ENDED_STATES
