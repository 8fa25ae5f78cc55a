"""What ``airflow hpc check`` asks of slurmrestd."""

import ipaddress
import math
from collections.abc import AsyncIterator
from typing import Any, Protocol

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.schedulers.slurm.rest.api import Api
from airflow_hpc_provider._core.schedulers.slurm.rest.tokens import Token
from airflow_hpc_provider._core.transports.renewal import moment
from airflow_hpc_provider.exceptions import ClusterUnreachable

_ANY_ID = "1"


class _Node(Protocol):
    title: str

    async def identify(self) -> str: ...
    async def queues(self) -> list[str]: ...
    async def list_queue(self, tickets: Any) -> object: ...
    async def past(self, ids: Any) -> object: ...


async def checks(node: _Node, api: Api) -> AsyncIterator[Finding]:
    release = await node.identify()
    await node.list_queue([])
    yield Finding("scheduler", "ok", f"{node.title}: {release}")
    yield _token(await api.tokens.current(), api)
    yield await _accounting(node)
    yield Finding("partitions", "ok", ", ".join(await node.queues()))


def _token(token: Token, api: Api) -> Finding:
    expires = token.expiry < math.inf
    detail = f"for {api.user}" + (f", until {moment(token.expiry)}" if expires else "")
    if api.url.scheme == "http" and not _is_loopback(api.url.hostname or ""):
        remedy = "Use https, or a tunnel, unless you trust the network: the token lets anyone run jobs as you."
        return Finding("token", "warning", f"It is {detail}, and is sent unencrypted.", remedy)
    if token.run.problem:
        return Finding("token", "warning", f"It is {detail}, and was not renewed.", token.run.problem)
    if expires and not token.run.printed:
        remedy = "Set token_command, or tasks will wait from then on until you put a new token in the password."
        return Finding("token", "warning", f"It is {detail}, and nothing renews it.", remedy)
    return Finding("token", "ok", detail)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _accounting(node: _Node) -> Finding:
    try:
        if await node.past([_ANY_ID]) is not None:
            return Finding("accounting", "ok", "slurmdbd answers")
    except ClusterUnreachable as error:
        remedy = "Tell the site that slurmdbd does not answer. Until it does, jobs that have left the queue wait."
        return Finding("accounting", "failed", str(error), remedy)
    return Finding(
        "accounting",
        "warning",
        "None through slurmrestd. Verdicts rest on the queue and the jobs' exit records, and peak memory is unknown.",
        "Jobs run without it. If the site has accounting, ask for slurmrestd's slurmdbd plugin, with tokens.",
    )
