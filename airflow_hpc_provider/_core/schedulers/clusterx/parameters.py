"""A job's resources and name, as clusterx's run parameters. Pure."""

import math
import re
from typing import Any

from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.references import Notes, StageRef, SubmissionRef
from airflow_hpc_provider.exceptions import InvalidStage

_GIB = 1024**3
# The parameters that resources set. The wrapper must know of these, or a retry must be able to raise them.
_RESOURCES = {
    "num_nodes": "resources.nodes",
    "tasks_per_node": "resources.tasks_per_node",
    "cpus_per_task": "resources.cpus",
    "gpus_per_task": "resources.gpus",
    "memory_per_task": "resources.memory",
    "partition": "resources.queue",
    "image": "resources.image",
    "cmd": "command",
}


class PlatformNotes(Notes):
    backend: str | None = None


class JobNotes(Notes):
    #: Stored before the job is sent, so without it there is none.
    name: str | None = None
    #: Stored as soon as the platform has given it.
    id: str | None = None
    shared: bool = False
    nodes: int | None = None
    queue: str | None = None
    #: Its time limit in seconds, and how it stands against that.
    limit: float | None = None
    running_since: int | None = None
    overdue: bool = False
    #: What submitting it failed with.
    error: str | None = None


def check(request: Request) -> None:
    request.refuse("clusterx", "account")
    if taken := request.options.keys() & _RESOURCES.keys():
        raise InvalidStage(f"resources.options cannot set {min(taken)}. Use {_RESOURCES[min(taken)]}.")


def of_request(request: Request) -> dict[str, Any]:
    """What is unset is left out: a partition of None raises, and on aliyun 0 GPUs alone would mean 0 CPUs."""
    # Despite their names, a node gets the amounts per task as they are, however many tasks it has.
    given = {
        "num_nodes": request.nodes,
        "tasks_per_node": request.tasks_per_node,
        "cpus_per_task": (request.cpus or 0) * (request.tasks_per_node or 1),
        "gpus_per_task": request.gpus,
        "memory_per_task": math.ceil((request.memory or 0) / _GIB),
        "partition": request.queue,
        "image": request.image,
    }
    # Without no_env, the login's whole environment is written to a shared file.
    return {"no_env": True, **{key: value for key, value in given.items() if value}, **request.options}


def job_name(stage: StageRef, submission: SubmissionRef, job: FrozenJob, longest: int | None) -> str:
    """It ends with the number of the send and the token: a job is not told its id, so these are its identity."""
    longest = longest or (32 if PlatformNotes.of(stage).backend == "ssp" else 50)
    tail = f"-{submission.sends}-{submission.label}"
    words = re.findall(
        r"[a-z0-9]+", str(job.request.options.get("job_name") or f"{stage.stage_name} {job.name}").lower()
    )
    stem = "-".join(words if words and words[0][0].isalpha() else ["job", *words])
    return stem[: longest - len(tail)].rstrip("-") + tail


def send_of(submission: SubmissionRef, job: dict[str, Any]) -> str | None:
    """Which send made a listed job. The server may have added a suffix to its name."""
    match = re.search(rf"-(\d+)-{submission.label}(?:-|\s|$)", f"{job['name']} {job['id']}")
    return match[1] if match else None
