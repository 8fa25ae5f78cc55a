"""Tries, one by one, what a stage needs of a login node."""

import re
import secrets
from collections.abc import AsyncIterator

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.ledger import Submission
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster
from airflow_hpc_provider._core.schedulers.batch.dialect import NOT_TAKEN, Ticket
from airflow_hpc_provider._core.schedulers.batch.queue import by_token
from airflow_hpc_provider._core.schedulers.inspection import Finding
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider._core.transports.shell import quote_path
from airflow_hpc_provider.exceptions import HpcError

_NOT_FOUND = (126, 127)
_NO_TAR = 90
_UNREADABLE = (
    "If the site wraps the scheduler's commands, give the real ones in commands. Otherwise upgrade the provider."
)
_LITTLE_SPACE = 100 * 1024**2

# All that a stage does in its folder: unpack an archive, rename, and claim a token with a link.
_TRY_FOLDER = f"""
cd ~; mkdir -p -- "$hpc_work" && CDPATH= cd -- "$hpc_work" && hpc_try=$(mktemp -d "$PWD/.check-XXXXXX") || exit
trap 'rm -rf -- "$hpc_try"' EXIT
pwd; df -Pk . 2>/dev/null | tail -n 1
cd "$hpc_try" && echo text >draft && mv draft file && ln -sn 1 owner && mkdir out || exit
tar -czf - file | tar -xzmo -f - -C out && [ -s out/file ] || exit {_NO_TAR}
"""


async def diagnose(cluster: Cluster) -> AsyncIterator[Finding]:
    step = "login"
    try:
        yield await _login(cluster)
        step = "scheduler"
        scheduler = await _scheduler(cluster)
        yield scheduler
        for probe in cluster.dialect.probes() if scheduler.status != "failed" else ():
            yield probe.read(await cluster.run(probe.command))
        step = "work folder"
        yield await try_work_folder(cluster.transport, cluster.work_dir)
    except HpcError as error:
        yield Finding.of_error(step, error)


async def _login(cluster: Cluster) -> Finding:
    reply = await cluster.run('hpc_code=$?; echo "$(id -un) on $(uname -n)"; exit $hpc_code')
    who = reply.text.strip()
    if reply.code == 0 and who:
        return Finding("login", "ok", who)
    return Finding(
        "login",
        "warning" if who else "failed",
        f"Logged in, but the connection's login_setup failed: {reply.complaint}",
        "Correct login_setup. Its lines run in bash, with the variables of your login.",
    )


async def _scheduler(cluster: Cluster) -> Finding:
    dialect = cluster.dialect
    down = f"Ask the site whether {dialect.title} is down, and whether login_setup must select a cluster."
    reply = await cluster.run(dialect.version_command())
    if reply.code:
        missing = "Put its commands on the PATH with the connection's login_setup, or give their paths in commands."
        remedy = missing if reply.code in _NOT_FOUND else down
        return Finding("scheduler", "failed", f"{cluster.title} does not answer: {reply.complaint}", remedy)
    nobody = Ticket(Submission(slots={0}, attempt=1, try_number=1, submitted_at=0), "/dev/null", "/dev/null")
    listing = await cluster.run(dialect.queue_command([nobody]))
    try:
        dialect.parse_queue(listing)
    except UnreadableReply as error:
        return Finding("scheduler", "failed", f"The queue of {cluster.title} cannot be read: {error}", _UNREADABLE)
    except HpcError as error:
        return Finding("scheduler", "failed", f"The queue of {cluster.title} cannot be read: {error}", down)
    version = reply.text.strip().partition("\n")[0]
    return await _sample(cluster) or Finding("scheduler", "ok", f"{cluster.title}: {version}")


async def _sample(cluster: Cluster) -> Finding | None:
    """An empty queue does not show whether we could read a job in it. So a held one is put there for a moment."""
    token = secrets.token_hex(8)
    command = cluster.dialect.sample_command(f'"$hpc_try"/{layout.launcher(token)}')
    if command is None:
        return None
    reply = await cluster.run(
        f"hpc_try=$(mktemp -d) || exit {NOT_TAKEN}; trap 'rm -rf -- \"$hpc_try\"' EXIT; trap '' HUP PIPE\n"
        f'cd "$hpc_try" && mkdir -p {layout.token_dir(token)} && echo "#!/bin/sh" >{layout.launcher(token)}\n{command}'
    )
    if reply.code == NOT_TAKEN:
        detail = (
            f"{cluster.title} took no held job, so it is not known whether its queue can be read: {reply.complaint}"
        )
        return Finding("scheduler", "warning", detail, "Run the check with --submit and the site's --job-defaults.")
    try:
        if token in by_token(cluster.dialect.parse_queue(reply)):
            return None
        problem = f"it does not show a job under the path of its script: {reply.text[-300:]!r}"
    except HpcError as error:
        problem = str(error)
    return Finding("scheduler", "failed", f"The queue of {cluster.title} cannot be read: {problem}", _UNREADABLE)


async def try_work_folder(transport: Transport, work_dir: str) -> Finding:
    name = "work folder"
    elsewhere = "Set the connection's work_dir to a folder that you can write, with space, which the nodes share."
    reply = await transport.run(f"hpc_work={quote_path(work_dir)}{_TRY_FOLDER}")
    if reply.code == _NO_TAR:
        remedy = "Ask the site for tar and gzip on the login node's default PATH."
        return Finding(name, "failed", f"An archive cannot be unpacked: {reply.complaint}", remedy)
    if reply.code:
        return Finding(name, "failed", f"{work_dir} cannot be written: {reply.complaint}", elsewhere)
    path, _, usage = reply.text.partition("\n")
    space = re.search(r"\s(\d+)\s+\d+%", usage)
    if not space:
        return Finding(name, "ok", f"{path} is writable")
    free = int(space[1]) * 1024
    detail = f"{path} is writable, with {show_size(free)} free"
    return Finding(name, "warning", detail, elsewhere) if free < _LITTLE_SPACE else Finding(name, "ok", detail)
