"""What every ``@task.<scheduler>`` does."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from airflow.sdk import Context

from airflow_hpc_provider._airflow.compat.decorators import DecoratedOperator, TaskDecorator, task_decorator_factory
from airflow_hpc_provider._airflow.task.worker_session import WorkerSession
from airflow_hpc_provider._core.remote.call_function import MOMENT, MOMENTS
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import StageExecutionResult
from airflow_hpc_provider.operators.base import BaseHpcOperator

_MAP_INDEX, _NO_DEFAULT = "map_index", inspect.Parameter.empty
# Fields of a job that the decorator takes as arguments of its own.
_JOB_FIELDS = ("requirements", "conda", "serializer", "per_task")


class FunctionTask(DecoratedOperator, BaseHpcOperator):
    """Runs ``python_callable`` as the stage's one job, and returns the function's own value."""

    template_fields: Sequence[str] = (
        "op_args",
        "op_kwargs",
        "conn_id",
        "job",
        "job_defaults",
        "policy",
        "stage_name",
    )
    _result_key = "stage_result"
    #: What the context holds under the names of the function's parameters.
    _offered: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # Airflow lets a call leave out only the parameters that it knows as keys of the context.
        parameters = inspect.signature(python_callable).parameters
        if _MAP_INDEX in list(parameters)[len(op_args or ()) :] and parameters[_MAP_INDEX].default is _NO_DEFAULT:
            op_kwargs = {_MAP_INDEX: None, **(op_kwargs or {})}
        if fields := {name: kwargs.pop(name) for name in _JOB_FIELDS if name in kwargs}:
            kwargs["job"] = {**(kwargs.get("job") or {}), **fields}
        super().__init__(python_callable=python_callable, op_args=op_args, op_kwargs=op_kwargs, **kwargs)

    @contextlib.contextmanager
    def _in_session(self, context: Context) -> Iterator[WorkerSession]:
        known: dict[str, Any] = {**context, _MAP_INDEX: context["ti"].map_index}
        named = inspect.signature(self.python_callable).parameters.values()
        self._offered = {
            # Some of the context's dates are proxies, which ask for their value when they are first used.
            each.name: getattr(known[each.name], "__wrapped__", known[each.name])
            if each.name.startswith("prev_")
            else known[each.name]
            for each in named
            if each.name in known and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        with super()._in_session(context) as session:
            yield session

    def _declared_jobs(self) -> tuple[object, bool]:
        given = self.command is not None or self.jobs is not None or self.jobs_from or self.propose
        if given or not isinstance(self.job or {}, Mapping):
            raise InvalidStage("The decorated function is the job. Describe the rest of it in job_defaults.")
        signature, title = inspect.signature(self.python_callable), f"{self.python_callable.__name__}()"
        try:
            params = dict(signature.bind_partial(*self.op_args, **self.op_kwargs).arguments)
        except TypeError as error:
            raise InvalidStage(f"{title} cannot be called: {error}.") from None
        if params.get(_MAP_INDEX, 0) is None:
            del params[_MAP_INDEX]
        filled = {name: value for name, value in self._offered.items() if name not in params}
        for name, value in filled.items():
            if name != "params" and not isinstance(value, str | int | float | datetime | None):
                raise InvalidStage(
                    f"{title} takes {name}, a part of Airflow's context that cannot reach the cluster. Pass what you "
                    f'need of it as an argument, such as attempt="{{{{ ti.try_number }}}}"; or rename the parameter.'
                )
        moments = {name: value for name, value in filled.items() if isinstance(value, datetime)}
        params |= filled | {name: value.astimezone(UTC).strftime(MOMENT) for name, value in moments.items()}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                params.update(params.pop(name, {}))
            elif name not in params and parameter.default is _NO_DEFAULT and parameter.kind != parameter.VAR_POSITIONAL:
                raise InvalidStage(f"{title} needs {name}, which this run's context lacks. Give it the default None.")
        job = {**(self.job or {}), "function": self.python_callable, "params": params}
        if moments:
            job["env"] = {**(job.get("env") or {}), MOMENTS: " ".join(moments)}
        return [job], True

    def _return_value(self, result: StageExecutionResult) -> Any:
        assert result.job_statuses
        return result.job_statuses[0].objectives


def decorator_for(operator: type[FunctionTask]) -> Callable[..., TaskDecorator]:
    def decorate(
        python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
    ) -> TaskDecorator:
        if python_callable is None:
            # Airflow would note the first function's name in kwargs, and give it to every later one.
            return cast("TaskDecorator", lambda function: decorate(function, multiple_outputs, **kwargs))
        return task_decorator_factory(
            python_callable=python_callable,
            multiple_outputs=multiple_outputs,
            decorated_operator_class=operator,
            **kwargs,
        )

    return decorate
