"""A login node: runs a dialect's commands, and knows where a stage's files are on it."""

import re
from collections.abc import Iterable

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.site import Endpoint, Settings
from airflow_hpc_provider._core.model.specs import Line
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect, Ticket
from airflow_hpc_provider._core.schedulers.batch.login import Login
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.choice import transport_for
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError

_GONE = 96
_ELSEWHERE = 97


class _Settings(Settings):
    work_dir: Line = "~/.airflow-hpc"


def root_of(ledger: Ledger) -> str:
    return str(ledger.handle["folder"])


def stem_of(ledger: Ledger) -> str:
    """The stage's name, in characters that are safe in a path and in a job's name."""
    return "-".join(re.findall(r"[A-Za-z0-9_]+", ledger.stage_name))[:32] or "stage"


def ticket_of(ledger: Ledger, submission: Submission) -> Ticket:
    root = root_of(ledger)
    tools = layout.revision_dir(str(ledger.revision))
    return Ticket(submission, f"{root}/{layout.token_dir(submission.token)}", f"{root}/{tools}")


class Cluster:
    def __init__(self, endpoint: Endpoint, dialect: Dialect) -> None:
        self.dialect = dialect
        self.transport = transport_for(endpoint)
        self.title = f"{dialect.title} on {self.transport.where}"
        self.work_dir = endpoint.settings(_Settings).work_dir
        self.login = Login(endpoint, self.transport, dialect.programs)

    async def run(self, script: str) -> Reply:
        """Run scheduler commands."""
        return await self.transport.run(await self.login.script() + script)

    async def run_in(self, ledger: Ledger, script: str) -> Reply:
        """Run scheduler commands in a stage's folder."""
        host = ledger.handle.get("host")
        guard = f'[ "$(uname -n)" = {quote(host)} ] || exit {_ELSEWHERE}\n' if host else ""
        enter = f"cd {quote(root_of(ledger))} && [ -e {layout.MARKER} ] || exit {_GONE}\n"
        reply = await self.run(guard + enter + script)
        if reply.code == _ELSEWHERE:
            raise self.elsewhere(ledger)
        if reply.code == _GONE:
            raise self.gone(ledger)
        return reply

    async def queue_advice(self, wanted: Iterable[str | None]) -> str | None:
        """The remedy, if the cluster can tell that one of these queues does not exist."""
        names = {name for queues in filter(None, wanted) for name in queues.split(",")}
        command = self.dialect.queues_command()
        if not names or command is None:
            return None
        reply = await self.run(command)
        known = dict.fromkeys(line for line in reply.text.splitlines() if re.fullmatch(r"[\w.+-]+", line))
        if reply.code or not known or names <= known.keys():
            return None
        return f"There is no queue {min(names - known.keys())!r}. Set resources.queue to one of: {', '.join(known)}."

    def gone(self, ledger: Ledger) -> StageGone:
        return StageGone(f"The stage folder {self.transport.where}:{root_of(ledger)} has been deleted.")

    def elsewhere(self, ledger: Ledger) -> HpcError:
        return HpcError(
            f"The jobs were started on {ledger.handle['host']}, and no other host can tell how they are. Use "
            "a connection that reaches that one host over SSH from every worker and triggerer."
        )
