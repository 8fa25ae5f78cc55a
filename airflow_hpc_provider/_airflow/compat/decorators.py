"""What a ``@task`` decorator is built from."""

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

__all__ = ["DecoratedOperator", "TaskDecorator", "task_decorator_factory"]
