"""Submits through slurmrestd: writes the launchers, posts each job, and claims the tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch import launching
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode
from airflow_hpc_provider._core.schedulers.batch.terms import Sent, Ticket
from airflow_hpc_provider._core.schedulers.slurm.dialect import GPU_VARIABLES
from airflow_hpc_provider._core.schedulers.slurm.rest.api import Api
from airflow_hpc_provider._core.schedulers.slurm.rest.description import describe, refuse_beyond
from airflow_hpc_provider._core.schedulers.slurm.rest.options import resolve
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage, OutcomeUnknown

# As the exit codes of sbatch would be taken: Slurm's own word, and no clear answer.
_REFUSED, _UNCLEAR = "1", "0"
_LOGIN = """export SLURM_UMASK=$(umask) SLURM_SUBMIT_HOST=$(uname -n); printf '\\0'; env -0; printf '\\0'
"""
_BARE = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
_IDENTITY = 'unset HOME; HOME=~ USER=$(id -un); export HOME USER LOGNAME=$USER SHELL="$BASH"'
_PROFILE = """. /etc/profile
for hpc_own in ~/.bash_profile ~/.bash_login ~/.profile; do [ ! -r "$hpc_own" ] || { . "$hpc_own"; break; }; done"""


async def send(node: LoginNode, api: Api, stage: StageRef, batches: Sequence[Batch]) -> list[Sent]:
    """As ``LoginNode.send``, in two round trips to the folder."""
    version, is_local = await api.version(), isinstance(node.transport, LocalTransport)
    sends = (launching.send(node.dialect, stage, batch, node.folder.grace, instead="pwd") for batch in batches)
    written, said = await node.run_sends(stage, batches, "\n".join([*sends, "" if is_local else _LOGIN]), "x^")
    listing = said.decode(errors="surrogateescape").partition("\0")[2].split("\0")
    login = _BARE if is_local else dict(entry.partition("=")[::2] for entry in listing if "=" in entry)
    sent: list[Sent] = []
    claims = {}
    for batch, each in zip(batches, written, strict=False):
        if not each.owner and each.code == "0":
            try:
                start = each.text.partition("\0")[0].rstrip("\n")
                each = await _post(api, _request(node, stage, batch, version, start, login))
            except InvalidStage as error:
                each = Sent(_REFUSED, "", str(error))
            except ClusterUnreachable:
                if not sent:
                    raise
                break
            if each.owner:
                folder, kind = Ticket.of(stage, batch.submission).folder, "array" if len(batch.jobs) > 1 else ""
                claims[len(sent)] = f"hpc_claim {join([folder, each.owner])} '{kind}'; echo \"$owner\""
        sent.append(each)
        if not each.owner:
            break
    if claims:
        owners = (await node.folder.write_in(stage, "\n".join([launching.CLAIM, *claims.values()]))).splitlines()
        for at, owner in zip(claims, owners, strict=True):
            sent[at] = sent[at]._replace(owner=owner)
    return sent


async def _post(api: Api, request: Mapping[str, Any]) -> Sent:
    try:
        answer = await api.call("POST", "slurm/{}/job/submit", json=request, once=True)
    except OutcomeUnknown as error:
        return Sent(_UNCLEAR, "", str(error))
    if isinstance(job := answer.body.get("job_id"), int) and job > 0:
        return Sent("0", str(job), "")
    # A proxy's 4xx, as for a script that is too long, has not let it through either.
    is_refusal = answer.error and (answer.body or 400 <= answer.status < 500)
    return Sent(_REFUSED if is_refusal else _UNCLEAR, "", answer.error)


def _request(
    node: LoginNode, stage: StageRef, batch: Batch, version: int, start: str, login: Mapping[str, str]
) -> dict[str, Any]:
    submit, job = launching.submit_of(node.dialect, stage, batch), batch.jobs[0]
    if batch.request.gpus is not None:
        login = {key: value for key, value in login.items() if key not in GPU_VARIABLES}
    options = resolve(job.header or (), submit.words, login)
    refuse_beyond(version, {key: value for key, value in options.items() if batch.submission.label not in value})
    path = f"{Ticket.of(stage, batch.submission).folder}/{layout.LAUNCHER}"
    described, odd = describe(options, version, start, login, path, batch.submission.label)
    head = [*submit.head, *(f"export {quote(f'{key}={value}')}" for key, value in odd.items()), *_on_the_node(node)]
    script = launching.launcher_of(node.dialect, stage, batch, submit._replace(head=head))
    return {"script": script.encode(errors="replace").decode(), "job": described}


def _on_the_node(node: LoginNode) -> list[str]:
    """With no login to the cluster, it is the job that reads the profile. Airflow's own variables would not fit."""
    if not isinstance(node.transport, LocalTransport):
        return []
    profile = [f"{{ {_PROFILE}\n}} </dev/null >/dev/null 2>&1"] if node.settings.login_shell else []
    setup = [f"eval {quote(line)} </dev/null >&2" for line in ["\n".join(node.settings.login_setup)] if line]
    return [_IDENTITY, "hpc_start=$PWD", *profile, *setup, 'cd "$hpc_start"']
