"""What a ``@task`` decorator is built from."""

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator
from airflow.sdk.bases.decorator import _TaskDecorator as DecoratedFunction

__all__ = ["DecoratedFunction", "DecoratedOperator", "TaskDecorator"]
