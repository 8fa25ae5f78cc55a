"""Inputs that are the outputs of an earlier task."""

import os
from typing import Any

__all__ = ["output_file", "output_files"]


def output_file(upstream: Any, path: str | os.PathLike[str], job: str | None = None) -> dict[str, Any]:
    """A value for ``inputs``: one file or folder among a task's outputs, which arrives as ``path``.

    :param upstream: an operator of this provider, or what a call of a decorated function returns.
    :param job: the name of the job that wrote it, if several did.
    """
    return {"upstream": {"task": _task(upstream), "path": path, "job": job}}


def output_files(upstream: Any, pattern: str = "**", jobs: str = "*") -> dict[str, Any]:
    """A value for ``inputs``: the outputs of a task's completed jobs, which arrive as ``<job name>/<path>``.

    Those of a mapped task are in a folder for each map index.

    :param pattern: a glob for their paths.
    :param jobs: a glob for the jobs' names.
    """
    return {"upstream": {"task": _task(upstream), "pattern": pattern, "jobs": jobs}}


def _task(upstream: Any) -> object:
    # Airflow imports this package as it starts, before its own SDK can be imported.
    from airflow_hpc_provider._airflow.task.upstream import UpstreamTask

    return UpstreamTask(upstream)
