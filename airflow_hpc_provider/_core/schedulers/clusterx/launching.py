"""The command that clusterx runs, once on every node of a job."""

import base64
from collections.abc import Mapping
from typing import Any

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef, revision_of
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.staging import budget, contents, layout, parcel
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.upload import archive
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import InvalidStage

_MOST_CARRIED = budget.MIB
# What rjob, Volcengine and PAI DLC call a node's number.
_RANK = "${NODE_RANK:-${MLP_ROLE_INDEX:-$RANK}}"
_NO_RANK = "airflow-hpc: this node is not told its number; set rank_variable in the connection"
_NAME_A_FOLDER = "Set the connection's work_dir to a folder that the jobs see too"


def require_portable(job: FrozenJob) -> None:
    """Without a shared folder, a job travels in its command and answers through its log."""
    if job.outputs:
        raise InvalidStage(f"clusterx cannot bring outputs back without a shared folder. {_NAME_A_FOLDER}.")
    payload = job.definition
    bundles = filter(None, (*payload.inputs, payload.source_dir))
    size = len(payload.text) + len(payload.params) + sum(file.size for bundle in bundles for file in bundle.files)
    if size > _MOST_CARRIED:
        raise InvalidStage(
            f"Its code and inputs come to {show_size(size)}, and without a shared folder clusterx carries only "
            f"{show_size(_MOST_CARRIED)}. {_NAME_A_FOLDER}."
        )


def mark(submission: SubmissionRef) -> str:
    """Begins the lines of a job's log that are meant for us."""
    return f"{submission.label}:"


def record_in(answer: Mapping[str, Any]) -> Record | None:
    """The verdict that the bridge has found in a job's log."""
    return parcel.parse_verdict(f"{answer.get('verdict')}\n".encode())


def plan(stage: StageRef, batch: Batch, grace: float) -> bytes:
    """Each node is an element of its own, with the same job. The first one speaks for the job."""
    slots = [batch.jobs[0].slot] * (batch.request.nodes or 1)
    return contents.plan(slots, batch.submission, contents.time_limit(stage, batch.request), grace)


def shared_command(stage: StageRef, batch: Batch, rank_variable: str | None) -> str:
    submission = batch.submission
    wrapper = quote(f"{root_of(stage)}/{layout.wrapper(revision_of(stage, submission))}")
    unseen = quote(f"airflow-hpc: this job cannot see {root_of(stage)}; the connection's work_dir must be mounted here")
    return (
        f"{_rank(batch, rank_variable)}\n"
        f"[ -e {wrapper} ] || {{ echo {unseen} >&2; exit 1; }}\n"
        f'exec bash {wrapper} {submission.token} {submission.sends} $((hpc_rank + 1)) 0 "${{hpc_rank#0}}"'
    )


async def carrying_command(workspace: Workspace, batch: Batch, rank_variable: str | None) -> str:
    submission, job = batch.submission, batch.jobs[0]
    entries = parcel.entries(workspace.stage, submission, job, contents.time_limit(workspace.stage, batch.request))
    packed = b"".join([chunk async for chunk in archive(entries, workspace.storage)])
    out, err = parcel.logs(job.slot, submission.attempt)
    return (
        f"{_rank(batch, rank_variable)}\n"
        f"hpc_mark={mark(submission)} hpc_out={out} hpc_err={err} hpc_objectives_limit={budget.OBJECTIVES_EACH}\n"
        f"hpc_archive={base64.b64encode(packed).decode()}\n{contents.remote_file('clusterx_node.sh').decode()}"
    )


def _rank(batch: Batch, variable: str | None) -> str:
    if (batch.request.nodes or 1) == 1:
        return "hpc_rank=0"
    return (
        f"hpc_rank={f'${variable}' if variable else _RANK}\n"
        f"[[ $hpc_rank =~ ^(0|[1-9][0-9]*)$ ]] || {{ echo {quote(_NO_RANK)} >&2; exit 1; }}"
    )
