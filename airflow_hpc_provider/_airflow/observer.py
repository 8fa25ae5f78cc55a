"""Shows a stage's progress in Airflow."""

import asyncio
import contextlib
from collections.abc import Mapping

from airflow_hpc_provider._airflow import internals
from airflow_hpc_provider._airflow.xcom import STAGE_STATUS
from airflow_hpc_provider.engine.stage import Stage
from airflow_hpc_provider.engine.standing import stage_status
from airflow_hpc_provider.engine.tracker import Log, Observer
from airflow_hpc_provider.engine.watcher import Watcher
from airflow_hpc_provider.models.evidence import Sighting
from airflow_hpc_provider.models.ledger import Ledger
from airflow_hpc_provider.models.results import StageExecutionResult


class TaskObserver(Observer):
    def __init__(self, ledger: Ledger, log: Log) -> None:
        self._log = log
        self._shown = stage_status(ledger)

    def waiting(self, stage: Stage) -> None:
        """On a worker, each time that it has done what it can, before it defers or starts to watch."""
        self._shown = stage_status(stage.ledger)
        with contextlib.suppress(Exception):
            internals.push_xcom(stage.ledger.origin, STAGE_STATUS, self._shown.model_dump())

    def ended(self, stage: Stage, result: StageExecutionResult) -> None:
        """On a worker, when the stage has ended or was aborted."""

    async def seen(self, ledger: Ledger, sightings: Mapping[int, Sighting], watcher: Watcher) -> None:
        status = stage_status(ledger)
        if status != self._shown and not ledger.current.opening:
            self._shown = status
            self._log.info("%d of %d jobs have ended: %s", status.completed_jobs, status.total_jobs, status.counts)
            with contextlib.suppress(Exception):
                await asyncio.to_thread(internals.push_xcom, ledger.origin, STAGE_STATUS, status.model_dump())
