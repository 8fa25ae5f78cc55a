"""Runs stages from plain Python, with no Airflow server."""

import contextlib
import importlib
import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from airflow.sdk import BaseHook

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import endpoint_of, storage_at
from airflow_hpc_provider._core.engine.progress import progress_of, stage_status
from airflow_hpc_provider._core.engine.report import job_id as job_id_of
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.store import FolderStore, load_ledger
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.engine.watcher import Watcher
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult, StageStatus

_Jobs = Sequence[Mapping[str, Any]]
_Policy = Mapping[str, Any] | None


class BaseHpcHook(BaseHook):
    """What every scheduler's hook does.

    :param conn_id: the connection to the cluster.
    :param state_dir: where ledgers are kept, by default ``~/.airflow-hpc/ledgers``. Any process that shares
        it can take a stage up by its id.
    """

    conn_name_attr = "conn_id"
    conn_type: ClassVar[str]
    hook_name: ClassVar[str]
    default_conn_name: ClassVar[str | None]
    scheduler_class: ClassVar[type[Scheduler]]

    _classes: ClassVar[dict[str, type["BaseHpcHook"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "conn_type" in vars(cls):
            cls._classes[cls.conn_type] = cls

    def __init__(self, conn_id: str | None = None, state_dir: str | Path | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id or self.default_conn_name
        self.state_dir = Path(state_dir or "~/.airflow-hpc/ledgers").expanduser()

    def run_stage(
        self, stage_name: str, jobs: _Jobs, policy: _Policy = None, working_dir: str | None = None
    ) -> StageExecutionResult:
        """Run a stage to its end. Failed jobs are a result; an error, or Ctrl-C, cancels the stage first."""
        stage_id = self.submit_stage(stage_name, jobs, policy, working_dir)
        try:
            while True:
                with self._holding(stage_id) as stage:
                    if result := self._step(stage):
                        return result
                    seen = stage.ledger.dump()
                # Without the lock, so that another process can cancel the stage meanwhile.
                portal.run(stage.tracker.until_worker_is_needed())
                with self._holding(stage_id) as latest:
                    if latest.ledger.dump() == seen:
                        stage.save()
        except UnknownFormat:
            raise
        except BaseException:
            self.cancel_stage(stage_id)
            raise

    def submit_stage(self, stage_name: str, jobs: _Jobs, policy: _Policy = None, working_dir: str | None = None) -> str:
        """Submit a stage, and return its id. ``working_dir`` is for the jobs that name none."""
        declaration = Declaration(jobs, {"working_dir": working_dir} if working_dir else None, policy)
        ledger = Ledger(stage_name=stage_name, scheduler=self.conn_type, conn_id=self.conn_id)
        store = FolderStore(self.state_dir / ledger.stage_id)
        stage = Stage(Tracker(self._watcher, ledger, self.log), store, storage_at(Path.cwd()))

        async def submit() -> None:
            await stage.advance(lambda: declaration)
            while stage.ledger.current.opening or stage.ledger.unconfirmed():
                await stage.tracker.until_worker_is_needed()
                await stage.advance(lambda: declaration)

        with store.locked():
            try:
                portal.run(submit())
            except BaseException:
                portal.run(stage.tracker.cancel())
                if ledger.submissions:
                    stage.save()
                else:
                    store.discard()
                raise
        return ledger.stage_id

    def check_stage_status(self, stage_id: str) -> StageStatus:
        """Look at a stage, and submit what has become due. An unknown id is a ``KeyError``."""
        with self._holding(stage_id) as stage:
            result = self._refresh(stage)
            status = stage_status(stage.ledger)
        if result is None and status.status not in ("queued", "running"):
            status.status = "running"
        return status

    def get_stage_results(self, stage_id: str) -> StageExecutionResult:
        """The result of a stage that has ended. Before that, a ``RuntimeError``."""
        with self._holding(stage_id) as stage:
            result = self._refresh(stage)
        if result is None:
            raise RuntimeError(f"Stage {stage_id} has not ended. Call check_stage_status until it has.")
        return result

    def cancel_stage(self, stage_id: str) -> bool:
        """Cancel every job. False if the stage had already ended, or the cancel could not be confirmed."""
        with self._holding(stage_id) as stage:
            return not progress_of(stage.ledger).over and self._cancel(stage, None)

    def check_status(self, stage_id: str, job_id: str) -> JobStatus:
        """One job, by its id or name; ``unknown`` if there is none. Logs and outputs come when the stage ends."""
        with self._holding(stage_id) as stage:
            result = self._refresh(stage)
            statuses = result.job_statuses if result else stage.statuses()
        return next(
            (each for each in statuses if job_id in (each.job_id, each.name)),
            JobStatus(job_id=job_id, status="unknown"),
        )

    def cancel_job(self, stage_id: str, job_id: str) -> bool:
        """Cancel one job. False if it had already ended, or the cancel could not be confirmed."""
        with self._holding(stage_id) as stage:
            slots = {slot for slot, job in stage.jobs.items() if job_id in (job_id_of(stage.ledger, job), job.name)}
            progress = progress_of(stage.ledger)
            if not slots & (progress.due | progress.live) or not self._cancel(stage, slots):
                return False
            return bool(slots & (progress.due | progress_of(stage.ledger).ended.get("cancelled", set())))

    def test_connection(self) -> tuple[bool, str]:
        """Log in and ask the scheduler what it is."""
        try:
            return True, portal.run(self._watcher.scheduler.identify())
        except HpcError as error:
            return False, str(error)
        finally:
            self._close()

    @classmethod
    def _class_for(cls, conn_type: str) -> type["BaseHpcHook"]:
        if conn_type not in cls._classes and conn_type.isidentifier():
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{__package__}.{conn_type}")
        if conn_type not in cls._classes:
            raise UnknownFormat(f"The stage runs on a scheduler, {conn_type!r}, that is not installed here.")
        return cls._classes[conn_type]

    @cached_property
    def _watcher(self) -> Watcher:
        watcher = Watcher(self.scheduler_class(endpoint_of(self, self.conn_id)))
        weakref.finalize(self, lambda: portal.start(watcher.close())).atexit = False
        return watcher

    def _close(self) -> None:
        if watcher := vars(self).pop("_watcher", None):
            portal.run(watcher.close())

    @contextlib.contextmanager
    def _holding(self, stage_id: str) -> Iterator[Stage]:
        folder = self.state_dir / stage_id
        store = FolderStore(folder)
        if not re.fullmatch(r"[0-9a-f]{32}", stage_id) or not folder.is_dir():
            raise KeyError(f"There is no stage {stage_id!r} in {self.state_dir}")
        with store.locked():
            ledger = load_ledger(store)
            if ledger is None:
                raise KeyError(f"Stage {stage_id!r} in {self.state_dir} was never submitted")
            if (ledger.scheduler, ledger.conn_id) != (self.conn_type, self.conn_id):
                raise InvalidStage(
                    f"Stage {stage_id} needs a hook for the {ledger.scheduler} connection {ledger.conn_id!r}."
                )
            yield Stage(Tracker(self._watcher, ledger, self.log), store, storage_at(Path.cwd()))

    def _cancel(self, stage: Stage, slots: set[int] | None) -> bool:
        try:
            return portal.run(stage.tracker.cancel(slots))
        finally:
            stage.save()

    def _refresh(self, stage: Stage) -> StageExecutionResult | None:
        """However often it is called, the scheduler is asked no more often than its site allows."""
        ledger, now = stage.ledger, time.time()
        if any(ledger.watched()):
            if not self._watcher.is_rested(ledger):
                return None
            try:
                portal.run(stage.tracker.look(by=now))
                ledger.current.stalled_since = None
            except ClusterUnreachable as error:
                stage.tracker.endure(error)
                ledger.current.stalled_since = ledger.current.stalled_since or now
                return None
            finally:
                stage.save()
        return self._step(stage) if now >= ledger.current.not_before else None

    def _step(self, stage: Stage) -> StageExecutionResult | None:
        result = portal.run(stage.step())
        if result and not stage.ledger.archived:
            stage.archive(result)
            portal.run(stage.clean_up(result))
        return result
