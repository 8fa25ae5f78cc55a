"""Says how a job with ``per_task`` starts its processes. ``remote/ranks.sh`` does it."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.manifest import FrozenJob, Ranks
from airflow_hpc_provider.exceptions import InvalidStage

_DIED_OF_WARNING = 138


def admit(job: FrozenJob, launcher: str | None, title: str, continue_on: Sequence[str | int]) -> None:
    if job.payload is None or job.payload.ranks is None:
        return
    if launcher is None and (job.request.nodes or 1) > 1:
        raise InvalidStage(
            f"per_task knows no way to start a process on another node of {title}. Ask for one node, or let a "
            "command start its tasks itself."
        )
    codes = (_DIED_OF_WARNING if each == "timeout" else each for each in continue_on)
    ranks = Ranks(launcher or Ranks().launcher, tuple(each for each in codes if isinstance(each, int)))
    job.payload = replace(job.payload, ranks=ranks)
