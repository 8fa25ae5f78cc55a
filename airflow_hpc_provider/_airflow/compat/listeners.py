"""The components whose start Airflow announces to its listeners."""

from airflow.listeners import hookimpl

__all__ = ["SCHEDULER", "TRIGGERER", "hookimpl", "is_server", "kind_of"]

SCHEDULER, TRIGGERER = "SchedulerJob", "TriggererJob"


def is_server(component: object) -> bool:
    """A scheduler, a triggerer or a DAG processor, but not a task."""
    return type(component).__module__ == "airflow.jobs.job"


def kind_of(component: object) -> str | None:
    """A server says which it is only a moment after its start has been announced."""
    return vars(component).get("job_type")
