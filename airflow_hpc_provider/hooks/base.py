"""Runs stages from plain Python, with no Airflow server."""

import asyncio
import contextlib
import importlib
import threading
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from airflow.sdk import BaseHook

from airflow_hpc_provider._airflow import job_contexts, portal
from airflow_hpc_provider._airflow.connections import endpoint_of, storage_at
from airflow_hpc_provider._core.engine.as_completed import AsCompleted
from airflow_hpc_provider._core.engine.decide.progress import stage_status
from airflow_hpc_provider._core.engine.shared_stage import SharedStage, SharedStages
from airflow_hpc_provider._core.engine.steps.dry_run import dry_run
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.views import export
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, StageTimeout
from airflow_hpc_provider.models.plans import PlannedSubmission
from airflow_hpc_provider.models.results import JobStatus, Progress, StageExecutionResult, StageStatus

_Jobs = Sequence[Mapping[str, Any]]
_Policy = Mapping[str, Any] | None
_JobsFrom = Callable[[], Iterable[Mapping[str, Any]]] | None
_Reuse = Literal[False, "any_run", "any_task"]
_Result = TypeVar("_Result")

# Not on the hook, which users copy and pickle.
_making = threading.Lock()


class BaseHpcHook(BaseHook):
    """What every scheduler's hook does. Any number of threads may share one.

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
    _made: SharedStages | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "conn_type" in vars(cls):
            cls._classes[cls.conn_type] = cls

    def __init__(self, conn_id: str | None = None, state_dir: str | Path | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id or self.default_conn_name
        self.state_dir = Path(state_dir or "~/.airflow-hpc/ledgers").expanduser()

    def run_stage(
        self,
        stage_name: str,
        jobs: _Jobs | None = None,
        policy: _Policy = None,
        working_dir: str | None = None,
        *,
        propose: Callable[[Progress], _Jobs | None] | None = None,
        timeout: float | None = None,
        jobs_from: _JobsFrom = None,
        reuse_completed: _Reuse = False,
    ) -> StageExecutionResult:
        """Run a stage to its end. Failed jobs are a result; an error, Ctrl-C or SIGTERM cancels the stage first.

        :param propose: is called at the start and as jobs end, and returns jobs to add.
        :param timeout: the seconds after which the stage is cancelled, and ``StageTimeout`` raised.
        :param jobs_from: yields the jobs, instead of ``jobs``.
        :param reuse_completed: ``"any_run"`` takes unchanged jobs from stages of this name, and ``"any_task"`` from all
            that share their results.
        """
        stage_id, stages = uuid.uuid4().hex, self._stages

        async def run() -> StageExecutionResult | None:
            limit = asyncio.timeout(timeout)
            try:
                async with limit:
                    declared = [] if jobs is None and propose and not jobs_from else jobs
                    await self._submit(
                        stage_id, stage_name, declared, policy, working_dir, propose, jobs_from, reuse_completed
                    )
                    return await stages.get(stage_id, storage_at(Path.cwd())).run()
            except TimeoutError:
                if not limit.expired():
                    raise
                raise StageTimeout(
                    f"Stage {stage_name!r} had not ended after {timeout:g} s, and is cancelled."
                ) from None

        with self._cancelling_on_error(stage_id):
            result = job_contexts.tell(stage_id, portal.run(run()))
        assert result
        return result

    def submit_stage(
        self,
        stage_name: str,
        jobs: _Jobs | None = None,
        policy: _Policy = None,
        working_dir: str | None = None,
        *,
        jobs_from: _JobsFrom = None,
        reuse_completed: _Reuse = False,
    ) -> str:
        """Submit a stage, and return its id. ``working_dir`` is for the jobs that name none."""
        stage_id = uuid.uuid4().hex
        with self._cancelling_on_error(stage_id):
            portal.run(self._submit(stage_id, stage_name, jobs, policy, working_dir, None, jobs_from, reuse_completed))
        return stage_id

    def submit_job(self, job: Mapping[str, Any]) -> str:
        """Submit a stage of one job, and return the stage's id."""
        return self.submit_stage(str((isinstance(job, Mapping) and job.get("name")) or "job"), [job])

    def plan(self, stage_name: str, jobs: _Jobs, policy: _Policy = None) -> list[PlannedSubmission]:
        """What would be submitted, with the scheduler's verdict where it has a test mode. Submits nothing."""
        ledger = Ledger(stage_name=stage_name, scheduler=self.conn_type, conn_id=self.conn_id)
        declaration = Declaration(job_contexts.left_out(jobs), policy=policy)
        return portal.run(dry_run(self._watcher.scheduler, storage_at(Path.cwd()), ledger, declaration))

    def add_jobs(self, stage_id: str, jobs: _Jobs) -> None:
        """Submit more jobs in a stage, also one that has ended. They may come after those that it has."""

        async def add(stage: SharedStage) -> None:
            await stage.load_jobs()
            with job_contexts.taken_from(stage_id, jobs, len(stage.jobs), lambda: stage.logs.named) as plain:
                await stage.add(plain)

        self._with_stage(stage_id, add)

    def as_completed(self, *stage_ids: str, timeout: float | None = None) -> Iterator[JobStatus]:
        """Drive these stages, and yield each job once, when its verdict is final. A timeout cancels nothing."""
        stages = self._stages
        arrivals = AsCompleted(lambda stage_id: stages.get(stage_id, storage_at(Path.cwd())), stage_ids, timeout)
        try:
            while ended := portal.run(arrivals.next()):
                for job in ended:
                    job_contexts.tell_of(str(job.stage_id), [job])
                    yield job
        finally:
            portal.start(arrivals.close())

    def list_stages(self) -> list[StageStatus]:
        """This connection's stages in ``state_dir``, oldest first, as they were last seen. Asks the cluster nothing."""
        return portal.run(self._stages.on_disk(storage_at(Path.cwd())))

    def check_stage_status(self, stage_id: str) -> StageStatus:
        """How a stage stands. Also submits what has become due. An unknown id is a ``KeyError``."""

        async def check(stage: SharedStage) -> StageStatus:
            result = await self._check(stage)
            status = stage_status(stage.ledger)
            if stage.ledger.is_listed:
                status.job_statuses = result.job_statuses if result else await stage.statuses(whole=True)
            if result is None and status.status not in ("queued", "running"):
                status.status = "running"
            elif result and not result.success and result.job_statuses == []:
                status.status = "failed"
            return status

        return self._with_stage(stage_id, check)

    def get_stage_results(self, stage_id: str) -> StageExecutionResult:
        """The result of a stage that has ended. Before that, a ``RuntimeError``."""
        result = self._with_stage(stage_id, lambda stage: stage.check(afresh=True))
        if result is None:
            raise RuntimeError(f"Stage {stage_id} has not ended. Call check_stage_status until it has.")
        return result

    def iter_results(self, location: str) -> Iterator[JobStatus]:
        """Every job of a stage, with whole objectives, from its result's ``results_location``."""
        folder = self._watcher.scheduler.shared_folder
        if folder is None or not isinstance(location, str) or not location:
            raise InvalidStage(
                "A stage has a results_location only while it has a folder that its jobs share with the login node. "
                "Use its job_statuses."
            )
        pieces = export.statuses(folder, location)

        async def following() -> list[JobStatus] | None:
            return await anext(pieces, None)

        while (jobs := portal.run(following())) is not None:
            yield from jobs

    def cancel_stage(self, stage_id: str, *more_ids: str) -> bool:
        """Cancel every job of these stages together. False if one had already ended, or its cancel is unconfirmed."""
        return portal.run(self._stages.cancel([stage_id, *more_ids], storage_at(Path.cwd())))

    def check_status(self, stage_id: str, job_id: str) -> JobStatus:
        """One job, by its id or name; ``unknown`` if there is none. Logs and outputs come when it has ended."""

        async def check(stage: SharedStage) -> list[JobStatus]:
            result = await self._check(stage)
            return (result and result.job_statuses) or await stage.statuses(await stage.slots_named(job_id), whole=True)

        known = (each for each in self._with_stage(stage_id, check) if job_id in (each.job_id, each.name))
        return next(known, JobStatus(job_id=job_id, status="unknown"))

    def cancel_job(self, stage_id: str, job_id: str) -> bool:
        """Cancel one job. False if it had already ended, or the cancel could not be confirmed."""

        async def cancel(stage: SharedStage) -> bool:
            return await stage.cancel(await stage.slots_named(job_id))

        return self._with_stage(stage_id, cancel)

    def test_connection(self) -> tuple[bool, str]:
        """Log in and ask the scheduler what it is."""
        try:
            return True, portal.run(self._watcher.scheduler.identify())
        except HpcError as error:
            return False, str(error)
        finally:
            if self._made and self._made.is_empty:
                self._close()

    @classmethod
    def _class_for(cls, conn_type: str) -> type["BaseHpcHook"]:
        if conn_type in SCHEDULERS:
            importlib.import_module(f"{__package__}.{conn_type}")
        if conn_type not in cls._classes:
            raise UnknownFormat(f"The stage runs on a scheduler, {conn_type!r}, that is not installed here.")
        return cls._classes[conn_type]

    @property
    def _stages(self) -> SharedStages:
        with _making:
            if self._made is None:
                watcher = Watcher(self.scheduler_class(endpoint_of(self, self.conn_id)))
                self._made = stages = SharedStages(watcher, self.state_dir, self.conn_type, self.conn_id, self.log)
                weakref.finalize(self, lambda: portal.start(stages.close())).atexit = False
            return self._made

    @property
    def _watcher(self) -> Watcher:
        return self._stages.watcher

    def _close(self) -> None:
        stages, self._made = self._made, None
        if stages:
            portal.run(stages.close())

    async def _submit(
        self,
        stage_id: str,
        name: str,
        jobs: Any,
        policy: _Policy,
        working_dir: str | None,
        propose: Any,
        jobs_from: Any,
        reuse_completed: Any,
    ) -> None:
        if reuse_completed is True:
            raise InvalidStage('A hook\'s stage is never cleared, so give reuse_completed as "any_run" or "any_task".')
        if jobs is not None and jobs_from is not None:
            raise InvalidStage("Give either jobs or jobs_from, not both.")
        defaults = {"working_dir": working_dir} if working_dir else None
        folder = str(working_dir) if working_dir else None
        with job_contexts.taken_from(stage_id, jobs) as plain:
            declaration = Declaration(plain, defaults, policy, False, reuse_completed, propose, jobs_from)
            await self._stages.submit(stage_id, name, declaration, storage_at(Path.cwd()), folder)

    def _with_stage(self, stage_id: str, work: Callable[[SharedStage], Awaitable[_Result]]) -> _Result:
        stages = self._stages

        async def call() -> _Result:
            return await work(stages.get(stage_id, storage_at(Path.cwd())))

        return job_contexts.tell(stage_id, portal.run(call()))

    async def _check(self, stage: SharedStage) -> StageExecutionResult | None:
        self._stages.watch_all()
        if (result := await stage.check()) is None:
            await stage.read_ended()
        return result

    @contextlib.contextmanager
    def _cancelling_on_error(self, stage_id: str) -> Iterator[None]:
        stages = self._stages
        try:
            with portal.sigterm_as_interrupt():
                yield
        except UnknownFormat:
            raise
        except BaseException:
            portal.run(stages.abandon(stage_id))
            raise
