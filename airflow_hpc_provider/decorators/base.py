"""What every ``@task.<scheduler>`` does."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from airflow_hpc_provider._airflow.compat.decorators import DecoratedOperator, TaskDecorator, task_decorator_factory
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import StageExecutionResult
from airflow_hpc_provider.operators.base import BaseHpcOperator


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

    def _declared_jobs(self) -> tuple[object, bool]:
        given = self.command is not None or self.jobs is not None or self.jobs_from or self.propose
        if given or not isinstance(self.job or {}, Mapping):
            raise InvalidStage("The decorated function is the job. Describe the rest of it in job_defaults.")
        signature = inspect.signature(self.python_callable)
        try:
            params = dict(signature.bind(*self.op_args, **self.op_kwargs).arguments)
        except TypeError as error:
            raise InvalidStage(
                f"{self.python_callable.__name__}() cannot be called: {error}. Airflow's context does not reach "
                'the cluster; pass what you need of it as an argument, such as ds="{{ ds }}".'
            ) from None
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                params.update(params.pop(name, {}))
        return [{**(self.job or {}), "function": self.python_callable, "params": params}], True

    def _return_value(self, result: StageExecutionResult) -> Any:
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
