"""Detached processes on one host, queued by its CPUs. The commands are those of ``remote/local_queue.py``."""

import json
import os
import re
import sys
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.settings import LocalSettings
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusal, RefusalTable
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path
from airflow_hpc_provider.exceptions import ClusterUnreachable

_TOOL = "local_queue.py"
_ROW = re.compile(r"^(\d+) (hpc-\w+) (\d+) (\w+) ([\d.]+) (\d+)$", re.MULTILINE)
_WAITING = Observation("queued", note="waiting for a free CPU")


class LocalDialect(Dialect):
    title = "Local"
    programs = ("python3",)
    accepted = "Submitted local job ([0-9]+)"
    array_identity = lone_identity = '"$HPC_LOCAL_ID" "$HPC_LOCAL_ELEMENT"'
    tools = (_TOOL,)
    refusals: RefusalTable = {"": Refusal.FINAL}  # noqa: RUF012 - only ever read
    bound_to_host = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        settings = endpoint.settings(LocalSettings)
        self._cpus, self._work_dir = settings.cpus, settings.work_dir
        if not endpoint.host:
            self._paths = {"python3": sys.executable, **self._paths}
        self._python = f"{self.program('python3')} -I -S"
        # A stage's own copy goes with its folder, and its jobs must be found and stopped even then.
        self._tool = f"{self._python} -c {quote(remote_file(_TOOL))}"

    def admit(self, job: FrozenJob) -> None:
        job.request.refuse(self.title, "nodes", "gpus", "queue", "account", "options")

    def version(self) -> str:
        return f"{self._python} --version"

    def arrays(self) -> Query[int]:
        return Query(":", lambda _: 1000)

    def submit(self, launch: Launch) -> Submit:
        request, ticket = launch.request, launch.ticket
        settings = {
            "script": launch.script,
            "count": launch.count,
            "throttle": ticket.submission.throttle,
            "machine": self._cpus,
            "cpus": (request.cpus or 1) * (request.tasks_per_node or 1),
            "memory": request.memory,
            "walltime": request.walltime,
        }
        return Submit(
            f"{self._python} {join([f'{ticket.tools}/{_TOOL}', 'submit', ticket.folder, json.dumps(settings)])}"
        )

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        return Query(f"printf '%s\\0' {join(ticket.folder for ticket in tickets)} | xargs -0 {self._tool} list", _rows)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None]:
        return Query(self.queue(tickets).command, _rows)

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None] | None:
        """An id is a process's, and can come round again. Only the newest submission that has it counts."""
        owners = f"find {quote_path(self._work_dir)}/*/tokens -maxdepth 2 -name owner -printf '%T@ %l %h\\0'"
        command = (
            f"cd ~; {owners} 2>/dev/null | sort -zrn | sort -zsu -k2,2 | "
            f"sed -znE 's/^\\S+ ({'|'.join(jobs)}) //p' | xargs -0 {self._tool} list"
        )
        return None if past else Query(command, _rows)

    def cancel(self, targets: Sequence[Target]) -> str:
        calls = (f"hpc_cancel {join([ticket.folder, *map(str, some or ())])}" for ticket, _, some in targets)
        return "\n".join([f'hpc_cancel() {{ {self._tool} cancel "$@"; }}', *calls])

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        path = quote(f"{ticket.folder}/throttle")
        return f"echo {sys.maxsize if throttle is None else throttle} >{path}.$$ && mv -f {path}.$$ {path}"


class LocalScheduler(BatchScheduler):
    dialect_class = LocalDialect


def _rows(reply: Reply) -> list[Row]:
    if reply.code or "LOCAL JOBS" not in reply.text:
        raise (ClusterUnreachable if reply.code else UnreadableReply)(
            f"Listing the local jobs failed: {reply.complaint}"
        )
    return [
        Row(job, label, _observation(state, float(started)), [int(element)], peak_memory_bytes=int(peak) or None)
        for job, label, element, state, started, peak in _ROW.findall(reply.text)
    ]


def _observation(state: str, started: float) -> Observation:
    if state.startswith("errno_"):
        return Observation(
            "node_failure", note=f"could not be started: {os.strerror(int(state.removeprefix('errno_')))}"
        )
    return _WAITING if state == "queued" else Observation(state, started_at=started or None)
