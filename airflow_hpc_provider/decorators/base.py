"""What every ``@task.<scheduler>`` does."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from airflow.sdk import Context, XComArg

from airflow_hpc_provider._airflow.compat.decorators import DecoratedOperator, TaskDecorator
from airflow_hpc_provider._airflow.task import context_values
from airflow_hpc_provider._airflow.task.context_values import MAP_INDEX
from airflow_hpc_provider._airflow.task.worker_session import WorkerSession
from airflow_hpc_provider._core.engine.views.report import defused, shown_jobs
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.remote.call_function import SPLIT
from airflow_hpc_provider._core.remote.pickles import is_reference
from airflow_hpc_provider._core.staging.budget import BEYOND_THE_STAGE
from airflow_hpc_provider.decorators import batches
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult
from airflow_hpc_provider.operators.base import BaseHpcOperator

_NO_DEFAULT = inspect.Parameter.empty
# Fields of a job that the decorator takes as arguments of its own.
_JOB_FIELDS = ("requirements", "conda", "serializer", "per_task")
_CALLS_NAMED = 50


class FunctionTask(DecoratedOperator, BaseHpcOperator):
    """Runs ``python_callable`` as the stage's one job, or one for each item of a batch, and returns its own value."""

    template_fields: Sequence[str] = (
        "op_args",
        "op_kwargs",
        "batched_over",
        "conn_id",
        "job",
        "job_defaults",
        "policy",
        "stage_name",
    )
    _result_key = "stage_result"
    #: What the context holds under the names of the function's parameters.
    _offered: Mapping[str, Any] = {}
    #: Airflow needs the items of its value, and so cannot do with one reference to the whole.
    _is_split = False

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        batched_over: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        parameters, given = inspect.signature(python_callable).parameters, dict(op_kwargs or {})
        # Airflow lets a call leave out only the parameters that it knows as keys of the context.
        if MAP_INDEX in list(parameters)[len(op_args or ()) :] and parameters[MAP_INDEX].default is _NO_DEFAULT:
            given = {MAP_INDEX: None, **given}
        coming: Iterable[str] = ()
        if batched_over:
            named = [
                name
                for name, each in parameters.items()
                if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
            ]
            coming = batched_over.get("lists", named)
        if fields := {name: kwargs.pop(name) for name in _JOB_FIELDS if name in kwargs}:
            kwargs["job"] = {**(kwargs.get("job") or {}), **fields}
        checked = dict.fromkeys(coming) | given
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=checked, **kwargs)
        self.op_kwargs, self.batched_over = given, batched_over

    @contextlib.contextmanager
    def _in_session(self, context: Context) -> Iterator[WorkerSession]:
        self._offered = context_values.offered(context, self.python_callable)
        is_alone = context["ti"].map_index in (None, -1)
        self._is_split = not self.batched_over and (self.multiple_outputs or (is_alone and self._is_gone_through()))
        with super()._in_session(context) as session:
            yield session

    def _is_gone_through(self) -> bool:
        """By a later ``expand`` or ``batch``."""
        batched = [getattr(task, "batched_over", None) for task in self.downstream_list]
        lists = [each for over in batched if over for each in (over.get("rows"), *over.get("lists", {}).values())]
        whole = XComArg.iter_xcom_references([each for each in lists if isinstance(each, XComArg)])
        return any(task.task_id == self.task_id for task, _ in whole) or any(self.iter_mapped_dependants())

    def _declared_jobs(self) -> tuple[object, bool]:
        given = self.command is not None or self.jobs is not None or self.jobs_from or self.propose
        if given or not isinstance(self.job or {}, Mapping):
            raise InvalidStage("The decorated function is the job. Describe the rest of it in job_defaults.")
        signature, title = inspect.signature(self.python_callable), f"{self.python_callable.__name__}()"
        if not self.batched_over:
            return [self._call(signature, title, {})], True
        jobs = (self._call(signature, f"{title}, for item {at},", row) for at, row in enumerate(self._rows()))
        return [job | {"name": f"item_{at}"} for at, job in enumerate(jobs)], False

    def _rows(self) -> list[Mapping[str, Any]]:
        # What default_args hold gives way to an item's own argument.
        defaults = {MAP_INDEX, *(dag.default_args if (dag := self.get_dag()) else ())}
        shared = {name: value for name, value in self.op_kwargs.items() if name not in defaults}
        return batches.rows_of(self.batched_over or {}, shared)

    def _call(self, signature: inspect.Signature, title: str, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            params = dict(signature.bind_partial(*self.op_args, **{**self.op_kwargs, **row}).arguments)
        except TypeError as error:
            raise InvalidStage(f"{title} cannot be called: {error}.") from None
        if params.get(MAP_INDEX, 0) is None:
            del params[MAP_INDEX]
        filled, env = context_values.lacking(title, self._offered, params)
        params |= filled
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                params.update(params.pop(name, {}))
            elif name not in params and parameter.default is _NO_DEFAULT and parameter.kind != parameter.VAR_POSITIONAL:
                if self.batched_over and "rows" in self.batched_over:
                    raise InvalidStage(f"{title} needs {name}. Add it to that item, or to partial().")
                raise InvalidStage(f"{title} needs {name}, which this run's context lacks. Give it the default None.")
        job = {**(self.job or {}), "function": self.python_callable, "params": params}
        if self._is_split and self._pickles():
            env[SPLIT] = "1"
        if env:
            job["env"] = {**(job.get("env") or {}), **env}
        return job

    def _pickles(self) -> bool:
        site = self._session.stage.tracker.watcher.scheduler.site.job_defaults if self._session else {}
        layers = (each for each in (self.job, self.job_defaults, site) if isinstance(each, Mapping))
        return next((each["serializer"] for each in layers if "serializer" in each), None) == "pickle"

    def _explained(self, result: StageExecutionResult) -> StageExecutionResult:
        failed = [job for job in shown_jobs(result) if job.status != COMPLETED]
        if not (failed and self.batched_over) or self._render_error:
            return result
        failed.sort(key=lambda job: job.status != "failed")
        rows, name, lines = self._rows(), self.python_callable.__name__, [str(result.error_message)]
        for job in failed[:_CALLS_NAMED]:
            if (index := int(str(job.name).removeprefix("item_"))) < len(rows):
                lines.append(defused(f"{job.name} is {batches.call_text(name, rows[index])}"))
        return result.model_copy(update={"error_message": "\n".join(lines)})

    def _return_value(self, result: StageExecutionResult) -> Any:
        values: list[Any] = [job.objectives if job.status == COMPLETED else None for job in self._whole(result)]
        if self.batched_over:
            return values
        if self._is_split and is_reference(values[0]):
            raise HpcError(
                f"{self.python_callable.__name__}() returned a {values[0]['type']}, but Airflow needs its items, for "
                "multiple_outputs or a later expand or batch. Return a list, or a dict with text for keys."
            )
        return values[0]

    def _whole(self, result: StageExecutionResult) -> Iterable[JobStatus]:
        """With the values for which the result had no room."""
        jobs = result.job_statuses
        by_location = (
            each for each in jobs or () if isinstance(each.objectives, dict) and "location" in each.objectives
        )
        lacking = [each for each in by_location if each.objectives.keys() == {"location", "size"}]
        if result.results_location and (jobs is None or lacking):
            return self.hook_class(self.conn_id).iter_results(result.results_location)
        if jobs is None or any(BEYOND_THE_STAGE in (each.message or "") for each in lacking):
            raise HpcError('The values are too large for XCom in all. Give the function serializer="pickle".')
        return jobs


def decorator_for(operator: type[FunctionTask]) -> Callable[..., TaskDecorator]:
    def decorate(
        python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
    ) -> TaskDecorator:
        if python_callable is None:
            # Airflow would note the first function's name in kwargs, and give it to every later one.
            return cast("TaskDecorator", lambda function: decorate(function, multiple_outputs, **kwargs))
        if not callable(python_callable):
            raise TypeError(f"{operator.custom_operator_name} takes only named arguments.")
        # Unless it is told, Airflow goes by the function's annotation.
        told: dict[str, Any] = {} if multiple_outputs is None else {"multiple_outputs": multiple_outputs}
        function = batches.BatchableFunction(function=python_callable, operator_class=operator, kwargs=kwargs, **told)
        return cast("TaskDecorator", function)

    return decorate
