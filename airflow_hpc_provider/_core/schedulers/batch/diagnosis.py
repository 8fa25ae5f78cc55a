"""Tries, one by one, what a stage needs of a login node."""

import secrets
from collections.abc import AsyncIterator

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode, by_token
from airflow_hpc_provider._core.schedulers.batch.site import NOT_TAKEN
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.folder_check import try_work_folder
from airflow_hpc_provider.exceptions import HpcError

_NOT_FOUND = (126, 127)
_UNREADABLE = (
    "If the site wraps the scheduler's commands, give the real ones in commands. Otherwise upgrade the provider."
)


async def diagnose(node: LoginNode) -> AsyncIterator[Finding]:
    step = "login"
    try:
        yield await _login(node)
        step = "scheduler"
        async for finding in node.checks() or _commands(node):
            yield finding
        step = "work folder"
        yield await try_work_folder(node.transport, node.settings.work_dir)
    except HpcError as error:
        yield Finding.of_error(step, error)


async def _commands(node: LoginNode) -> AsyncIterator[Finding]:
    scheduler = await _scheduler(node)
    yield scheduler
    for check in node.dialect.site.checks() if scheduler.status != "failed" else ():
        yield await node.ask(check)


async def _login(node: LoginNode) -> Finding:
    reply = await node.run('hpc_code=$?; echo "$(id -un) on $(uname -n)"; exit $hpc_code')
    who = reply.text.strip()
    if reply.code == 0 and who:
        return Finding("login", "ok", who)
    return Finding(
        "login",
        "warning" if who else "failed",
        f"Logged in, but the connection's login_setup failed: {reply.complaint}",
        "Correct login_setup. Its lines run in bash, with the variables of your login.",
    )


async def _scheduler(node: LoginNode) -> Finding:
    dialect = node.dialect
    down = f"Ask the site whether {dialect.title} is down, and whether login_setup must select a cluster."
    reply = await node.run(dialect.version())
    if reply.code:
        missing = "Put its commands on the PATH with the connection's login_setup, or give their paths in commands."
        remedy = missing if reply.code in _NOT_FOUND else down
        return Finding("scheduler", "failed", f"{node.title} does not answer: {reply.complaint}", remedy)
    try:
        await node.ask(dialect.queue([]))
    except UnreadableReply as error:
        return Finding("scheduler", "failed", f"The queue of {node.title} cannot be read: {error}", _UNREADABLE)
    except HpcError as error:
        return Finding("scheduler", "failed", f"The queue of {node.title} cannot be read: {error}", down)
    version = reply.text.strip().partition("\n")[0]
    return await _sample(node) or Finding("scheduler", "ok", f"{node.title}: {version}")


async def _sample(node: LoginNode) -> Finding | None:
    """An empty queue does not show whether we could read a job in it. So a held one is put there for a moment."""
    token = secrets.token_hex(8)
    command = node.dialect.site.sample(f'"$hpc_try"/{layout.launcher(token)}')
    if command is None:
        return None
    reply = await node.run(
        f"hpc_try=$(mktemp -d) || exit {NOT_TAKEN}; trap 'rm -rf -- \"$hpc_try\"' EXIT; trap '' HUP PIPE\n"
        f'cd "$hpc_try" && mkdir -p {layout.token_dir(token)} && echo "#!/bin/sh" >{layout.launcher(token)}\n{command}'
    )
    if reply.code == NOT_TAKEN:
        detail = f"{node.title} took no held job, so it is not known whether its queue can be read: {reply.complaint}"
        return Finding("scheduler", "warning", detail, "Run the check with --submit and the site's --job-defaults.")
    try:
        if token in by_token(node.dialect.queue([]).read(reply)):
            return None
        problem = f"it does not show a job under the path of its script: {reply.text[-300:]!r}"
    except HpcError as error:
        problem = str(error)
    return Finding("scheduler", "failed", f"The queue of {node.title} cannot be read: {problem}", _UNREADABLE)
