"""Adds up what a task's jobs asked for and used. The sums outlast the task's stages."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel, Field

from airflow_hpc_provider._core.engine.decide.planning import request_in
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import Store
from airflow_hpc_provider._core.engine.views.report import attempts_of
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.models.results import StageExecutionResult

USAGE = "usage"
FIGURES = ("attempts", "core_hours_asked", "core_hours_used", "gpu_hours_asked", "gpu_hours_used")
_HOUR = 3600


class Entry(BaseModel):
    """The attempts of one account that ended within one hour."""

    connection: str
    account: str
    ended_at: float
    attempts: int = 0
    core_hours_asked: float = 0
    core_hours_used: float = 0
    gpu_hours_asked: float = 0
    gpu_hours_used: float = 0


class Usage(BaseModel):
    entries: list[Entry] = Field(default_factory=list)
    #: Later tries report the same attempts again. Those that ended by this time are counted, as are these allocations.
    until: float = 0
    allocations: list[str] = Field(default_factory=list)


class _Run(NamedTuple):
    request: Request
    cores: int | None
    seconds: float
    ended_at: float


def usage_in(store: Store) -> Usage:
    return Usage.model_validate_json(store.read(USAGE) or "{}")


async def record(logs: StageLogs, scheduler: Scheduler, result: StageExecutionResult) -> None:
    """At the end of a try. A site charges for a whole allocation, so packed jobs count through theirs."""
    ledger, usage, folder = logs.ledger, usage_in(logs.store), scheduler.shared_folder
    if ledger.rules.pack and folder:
        runs = await _allocations(ledger, ledger.rules.pack, folder, usage)
    else:
        runs = [each for each in _attempts(logs, result) if each.ended_at > usage.until]
    entries: dict[tuple[str, float], Entry] = {}
    for request, cores, seconds, ended_at in runs:
        account, nodes = request.account or "", request.nodes or 1
        entry = entries.setdefault(
            (account, ended_at // _HOUR),
            Entry(connection=ledger.conn_id or ledger.scheduler, account=account, ended_at=0),
        )
        cores, gpus = cores or request.cores, nodes * (request.gpus or 0)
        asked, used = (request.walltime or seconds) / _HOUR, seconds / _HOUR
        entry.attempts += 1
        entry.core_hours_asked += cores * asked
        entry.core_hours_used += cores * used
        entry.gpu_hours_asked += gpus * asked
        entry.gpu_hours_used += gpus * used
        entry.ended_at, usage.until = max(entry.ended_at, ended_at), max(usage.until, ended_at)
    if entries:
        usage.entries += entries.values()
        logs.store.write(USAGE, usage.model_dump_json(exclude_defaults=True))


def _attempts(logs: StageLogs, result: StageExecutionResult) -> Iterator[_Run]:
    ledger, attempts = logs.ledger, attempts_of(logs.ledger, logs.jobs)
    # A reused job was paid for by the run that made it.
    for status in (each for each in result.job_statuses or () if each.stage_id == ledger.stage_id):
        job, runs = logs.named[str(status.name)], [*(each["metrics"] for each in status.history), status.metrics]
        requests = [job.request] * len(runs)
        # A stage that grows forgets its submissions, and with them that a retry asked for more.
        if len(known := attempts.get(job.slot, [])) == len(runs):
            requests = [request_in(ledger, each.submission, job) for each in known]
        for request, metrics in zip(requests, runs, strict=True):
            with contextlib.suppress(KeyError):
                ended_at = datetime.fromisoformat(metrics["end_time"]).timestamp()
                yield _Run(request, metrics.get("cores"), metrics["run_seconds"], ended_at)


async def _allocations(ledger: Ledger, pack: Request, folder: SharedFolder, usage: Usage) -> list[_Run]:
    """By the times of their first and last files, since the last allocation ends a moment after its stage."""
    slots = {sub.token: min(sub.slots) for sub, _ in ledger.allocations() if sub.token not in usage.allocations}
    if not slots:
        return []
    listings = (
        f"echo {token} $(find jobs/{slot} {layout.run_dir(slot)} -printf '%T@\\n' | sort -n | sed -n '1p;$p')"
        for token, slot in slots.items()
    )
    lines = map(str.split, (await folder.run_in(ledger, "\n".join(listings))).text.splitlines())
    spans = {words[0]: (float(words[1]), float(words[2])) for words in lines if len(words) == 3 and words[0] in slots}
    usage.allocations += spans
    return [_Run(pack, None, end - start, end) for start, end in spans.values()]
