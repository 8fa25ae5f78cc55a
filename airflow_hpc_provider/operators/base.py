"""Runs a stage as a task."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal

import jinja2
from airflow.sdk import BaseOperator, Context, conf

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.compat import openlineage, supervisor, task_history
from airflow_hpc_provider._airflow.display import xcom
from airflow_hpc_provider._airflow.errors import for_airflow
from airflow_hpc_provider._airflow.secrets import template_secrets
from airflow_hpc_provider._airflow.task import context_values, defer_race, rendering, trigger_ledger, upstream
from airflow_hpc_provider._airflow.task.lineage import Lineage
from airflow_hpc_provider._airflow.task.worker_session import WorkerSession
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.views.report import stage_error
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.specs import shallow
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.results import Progress, StageExecutionResult
from airflow_hpc_provider.triggers.base import BaseHpcTrigger
from airflow_hpc_provider.ui.link import JobPageLink

# The trigger keeps the deadline itself. Airflow's limit on it is for when no triggerer is running.
_TRIGGER_SLACK = 10
_JOB_ARGUMENTS = ("command", "job", "jobs", "jobs_from")
# Airflow writes its own default, False, into every airflow.cfg that it makes. Only the variable shows a choice.
_DEFERRABLE = "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE" not in os.environ or conf.getboolean(
    "operators", "default_deferrable"
)


class BaseHpcOperator(BaseOperator):
    """What every scheduler's operator does. Give ``command``, ``job``, ``jobs`` or ``jobs_from``, or ``propose``.

    :param conn_id: the connection to the cluster.
    :param command: short for ``job={"command": ...}``.
    :param job: one ``Job``, or a dict.
    :param jobs: a list of them, run as one stage.
    :param jobs_from: a function that yields them on the worker. It is never templated.
    :param propose: a function that takes a ``Progress`` and returns jobs to add, with or without ``jobs``. It is
        called on a worker, at the start and as jobs end.
    :param job_defaults: a ``Job`` whose fields every job starts from.
    :param policy: a ``Policy``, or a dict.
    :param stage_name: the stage's name in results and on the cluster; by default the task's id.
    :param deferrable: wait in the triggerer, and hold no worker. By default true, or as
        ``AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE`` says.
    :param cancel_on_kill: cancel the jobs when the task is marked failed or successful, or its run times out.
    :param reuse_completed: after a clear, keep the completed jobs that have not changed. With ``"any_run"``,
        also take them from other runs of this task; with ``"any_task"``, from any task that shares its results.
    """

    hook_class: ClassVar[type[BaseHpcHook]]
    trigger_class: ClassVar[type[BaseHpcTrigger]]

    template_fields: Sequence[str] = (
        "conn_id",
        "command",
        "job",
        "jobs",
        "job_defaults",
        "policy",
        "stage_name",
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {
        "command": "bash",
        **dict.fromkeys(["job", "jobs", "job_defaults", "policy"], "json"),
    }
    ui_color = "#d7e8f7"
    operator_extra_links = (JobPageLink(),)

    _result_key: ClassVar[str] = "return_value"
    _session: WorkerSession | None = None
    _render_error: Exception | None = None
    _killed = False
    _lineage: Lineage | None = None
    #: Where the secrets came from that templates have put in, by template.
    _templated: dict[str, set[str]] | None = None

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        command: Any = None,
        job: Any = None,
        jobs: Any = None,
        jobs_from: Callable[[], Iterable[Any]] | None = None,
        propose: Callable[[Progress], Any] | None = None,
        job_defaults: Any = None,
        policy: Any = None,
        stage_name: str | None = None,
        deferrable: bool = _DEFERRABLE,
        cancel_on_kill: bool = True,
        reuse_completed: bool | Literal["any_run", "any_task"] = False,
        **kwargs: Any,
    ) -> None:
        arguments = {**kwargs.get("default_args", {}), **kwargs, "command": command, "job": job, "jobs": jobs}
        arguments |= {"jobs_from": jobs_from, "propose": propose, "job_defaults": job_defaults, "policy": policy}
        arguments |= {"reuse_completed": reuse_completed}
        _refuse_mistakes(arguments, complete=self._takes_jobs_as_given())
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.command = command
        self.job = job
        self.jobs = jobs
        self.jobs_from = jobs_from
        self.propose = propose
        self.job_defaults = job_defaults
        self.policy = policy
        self.stage_name = stage_name
        self.deferrable = deferrable
        self.cancel_on_kill = cancel_on_kill
        self.reuse_completed = reuse_completed

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        """Airflow constructs a mapped operator only when it runs, and mistakes should show when the DAG is parsed."""
        partial = super().partial(**kwargs)
        try:
            _refuse_mistakes(partial.kwargs, complete=False)
        except InvalidStage:
            partial._expand_called = True  # Or Airflow adds a warning that it was never mapped.
            raise
        return partial

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        if isinstance(content, str):
            if not rendering.is_template(content):
                return content
            jinja_env = rendering.for_shell(jinja_env or self.get_template_env())
        try:
            render = functools.partial(super().render_template, content, jinja_env=jinja_env, seen_oids=seen_oids)
            rendered = render(context)
            is_new = isinstance(content, str) and content not in (self._templated or ())
            if is_new and (found := template_secrets.sources(rendered, context, render)):
                self._templated = self._templated or {}
                self._templated[content] = found
            return rendered
        except Exception as error:
            # Failing here would leave jobs running, and a stage that has begun needs no definition.
            ti = context.get("ti")
            if not task_history.may_have_jobs(ti):
                raise
            self._render_error = self._render_error or error
            return content

    def execute(self, context: Context) -> Any:
        with self._in_session(context) as session:
            if self._render_error is not None:
                session.hold_leftovers(self.hook_class(self.conn_id))
                raise self._render_error
            timeout = self.execution_timeout.total_seconds() if self.execution_timeout else None
            session.begin(self.hook_class(self.conn_id), str(self.stage_name or self.task_id), timeout)
            return self._proceed(context, session, None)

    def execute_complete(self, context: Context, event: dict[str, Any] | None = None) -> Any:
        """Carry on after the trigger. With no event, it crashed or timed out, which is no fault of the jobs."""
        with self._in_session(context) as session:
            if session.resume(self.hook_class(self.conn_id)):
                session.count_trigger_failures(event)
                return self._proceed(context, session, event)
        # When Airflow clears a task that a trigger has woken, it hands the new try the old one's event.
        return self.execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        details = next_kwargs or {}
        self.log.warning("The trigger stopped: %s\n%s", details.get("error"), "".join(details.get("traceback") or ()))
        return self.execute_complete(context)

    def on_kill(self) -> None:
        # The signal may come before the turn, which Airflow then starts all the same.
        self._killed = True
        if self._session is not None:
            self._session.interrupt()

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """For the OpenLineage provider: the stage's inputs and outputs, as datasets."""
        if self._lineage is None:
            return openlineage.operator_lineage(self, (), ())
        return self._lineage.for_openlineage(self, self._declared_jobs()[0], self.job_defaults)

    @classmethod
    def _takes_jobs_as_given(cls) -> bool:
        """Not so a decorator, nor a user's subclass, which may work its jobs out when it runs."""
        ours = cls.__module__.startswith(f"{__package__}.")
        return ours and cls._declared_jobs is BaseHpcOperator._declared_jobs

    @contextlib.contextmanager
    def _in_session(self, context: Context) -> Iterator[WorkerSession]:
        def publish(ledger: Ledger, result: StageExecutionResult) -> None:
            self._publish(context, ledger, result, failed=True)

        dag = self.get_dag()
        folder = Path(dag.fileloc).parent if dag else Path.cwd()
        self._session = session = WorkerSession(
            context, self.log, folder, publish, deferrable=self.deferrable, cancel_on_kill=self.cancel_on_kill
        )
        if self._killed:
            session.interrupt()
        try:
            with session.guarding():
                yield session
        except HpcError as error:
            raise for_airflow(error) from error.__cause__
        finally:
            self._session, self._killed = None, False

    def _proceed(self, context: Context, session: WorkerSession, event: dict[str, Any] | None) -> Any:
        ledger = session.stage.ledger
        ledger.templated = sorted(set(ledger.templated).union(*(self._templated or {}).values()))
        ledger.is_taken = upstream.is_taken_from(self)
        result = session.run(functools.partial(self._declare, context), event)
        ledger = session.stage.ledger
        if result is None:
            deadline = ledger.current.deadline
            if supervisor.is_supervised():
                defer_race.make_exit_seen()
            self.defer(
                trigger=self.trigger_class(**trigger_ledger.arguments(ledger), cancel_on_kill=self.cancel_on_kill),
                method_name="execute_complete",
                timeout=None
                if deadline is None
                else timedelta(seconds=max(deadline - time.time(), 0) + _TRIGGER_SLACK),
            )
        trigger_ledger.discard(ledger)
        result = self._explained(result)
        failed, self._lineage = progress_of(ledger).hopeless, session.lineage(result)
        self._publish(context, ledger, result, failed=failed)
        if failed:
            raise stage_error(result)
        if result.error_message:
            self.log.warning("%s\nThe task passes, by its min_success_ratio.", result.error_message)
        portal.run(session.stage.clean_up(result))
        if self.outlets:
            self._lineage.describe_outlets(self.outlets, context["outlet_events"])
        return self._return_value(result)

    def _declare(self, context: Context) -> Declaration:
        if self._render_error is not None:
            raise self._render_error
        jobs, single = self._declared_jobs()
        return Declaration(
            *(jobs, self.job_defaults, self.policy, single, self.reuse_completed, self.propose, self.jobs_from),
            results_of=functools.partial(upstream.results_of, context),
            with_context=context_values.filling_required(context),
        )

    def _declared_jobs(self) -> tuple[object, bool]:
        """The jobs, and whether they were declared as just one."""
        _refuse_mistakes({name: getattr(self, name) for name in (*_JOB_ARGUMENTS, "propose")}, complete=True)
        if self.jobs is not None or self.jobs_from or self.propose:
            return [] if self.jobs is None else self.jobs, False
        return [{"command": self.command} if self.job is None else self.job], True

    def _explained(self, result: StageExecutionResult) -> StageExecutionResult:
        return result

    def _return_value(self, result: StageExecutionResult) -> Any:
        return result.model_dump()

    def _publish(self, context: Context, ledger: Ledger, result: StageExecutionResult, *, failed: bool) -> None:
        values = xcom.side_values(ledger, result)
        # Airflow itself pushes what a task returns.
        if failed or self._result_key != "return_value":
            values[self._result_key] = result.model_dump()
        for key, value in values.items() if self.do_xcom_push else ():
            context["ti"].xcom_push(key, value)


def _refuse_mistakes(arguments: Mapping[str, Any], *, complete: bool) -> None:
    """Those that need no rendering to be seen. Unless the arguments are ``complete``, the jobs may yet come."""
    given = [name for name in _JOB_ARGUMENTS if arguments.get(name) is not None]
    propose = arguments.get("propose")
    if arguments.get("resources"):
        mistake = (
            "An operator's resources, also those from default_args, are Airflow's own and would not reach the "
            "cluster. Write job_defaults=Job(resources=Resources(...)) instead."
        )
    elif isinstance(reuse := arguments.get("reuse_completed"), str) and reuse not in ("any_run", "any_task"):
        mistake = f'reuse_completed is {reuse!r}. Give True, False, "any_run" or "any_task".'
    elif propose and not callable(propose):
        mistake = "propose must be a function, which takes a Progress and returns a list of jobs."
    elif "jobs_from" in given and not callable(arguments["jobs_from"]):
        mistake = "jobs_from must be a function that takes no arguments, and yields jobs. Pass it without calling it."
    elif propose and {"command", "job"}.intersection(given):
        mistake = f"propose cannot be used with {given[0]}. Give the first jobs as jobs=[...]."
    elif len(given) > 1 or (complete and not given and not propose):
        mistake = f"Give exactly one of command, job, jobs and jobs_from (found {' and '.join(given) or 'none'})."
    elif not (mistake := _too_deep(arguments)):
        return
    raise for_airflow(InvalidStage(mistake))


def _too_deep(arguments: Mapping[str, Any]) -> str:
    """Airflow walks all arguments, by recursion, before we validate them."""
    jobs = arguments.get("jobs")
    defaults = arguments.get("job_defaults")
    serializer = defaults.get("serializer") if isinstance(defaults, dict) else None
    try:
        for job in (arguments.get("job"), arguments.get("job_defaults"), *(jobs if isinstance(jobs, list) else ())):
            if isinstance(job, dict) and job.get("serializer", serializer) != "pickle":
                shallow(job.get("params"))
    except ValueError as error:
        return f"A job's params {error}."
    return ""
