"""A job's ``job_context``: an object of the hook's caller, which is told how the job has ended."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from airflow_hpc_provider._airflow.display.xcom import details_of
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.results import JobStatus

_Answer = TypeVar("_Answer")
_Jobs = Sequence[Mapping[str, Any]]

# By stage and job name. Not on the hook, which users copy and pickle.
_waiting: dict[str, dict[str, Any]] = {}


@contextlib.contextmanager
def taken_from(
    stage_id: str, jobs: _Jobs, first: int = 0, names: Callable[[], Container[str]] = tuple
) -> Iterator[_Jobs]:
    """The jobs without their contexts, for the block to add to the stage, whose jobs have these ``names``."""
    plain, contexts = _split(jobs, first)
    if not contexts:
        yield plain
        return
    # A job that repeats a name is about to be refused.
    taken, waiting = names(), _waiting.setdefault(stage_id, {})
    new = {name: context for name, context in contexts.items() if name not in taken and name not in waiting}
    waiting.update(new)
    try:
        yield plain
    except BaseException:
        added = names()
        for name in new:
            if name not in added:
                waiting.pop(name, None)
        if not waiting:
            _waiting.pop(stage_id, None)
        raise


def left_out(jobs: _Jobs) -> _Jobs:
    """For jobs that will never end."""
    return _split(jobs, 0)[0]


def _split(jobs: _Jobs, first: int) -> tuple[_Jobs, dict[str, Any]]:
    """What is no list of jobs is left for validation to explain."""
    if not isinstance(jobs, Sequence) or not any(isinstance(job, Mapping) and "job_context" in job for job in jobs):
        return jobs, {}
    plain, contexts = list(jobs), {}
    for index, job in enumerate(jobs):
        if isinstance(job, Mapping) and (context := job.get("job_context")) is not None:
            name = str(job.get("name") or f"job_{first + index}")
            if not callable(getattr(context, "xcom_push", None)):
                raise InvalidStage(f"The job_context of job {name!r} needs a method xcom_push(key, value).")
            plain[index], contexts[name] = {**job, "name": name, "job_context": None}, context
    return plain, contexts


def tell(stage_id: str, answer: _Answer) -> _Answer:
    tell_of(stage_id, getattr(answer, "job_statuses", None) or ())
    return answer


def tell_of(stage_id: str, jobs: Sequence[JobStatus]) -> None:
    """Once for each ended job that a hook's answer lists, in the caller's thread."""
    if contexts := _waiting.get(stage_id):
        for job in jobs:
            if job.status in ("completed", "failed", "cancelled") and job.name in contexts:
                context = contexts.pop(job.name)
                if job.status == "completed":
                    context.xcom_push("objectives", job.objectives)
                context.xcom_push("results_details", details_of(job))
        if not contexts:
            _waiting.pop(stage_id, None)
