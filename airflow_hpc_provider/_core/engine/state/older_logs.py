"""Reads a stage's jobs and results as ledgers of formats 1 to 3 kept them, which nothing writes any more."""

import functools
import json
from typing import Any

from pydantic import TypeAdapter

from airflow_hpc_provider._core.engine.state.entries import Result, Reusable
from airflow_hpc_provider._core.engine.state.pages import Pages
from airflow_hpc_provider._core.engine.state.store import RESULT, Store, read_required
from airflow_hpc_provider._core.model.log_heads import OlderLogs
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request, load_jobs
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import StageExecutionResult

_PAGE = 64
_kind = functools.lru_cache(1000)(TypeAdapter(tuple[Request, tuple[OutputSpec, ...]]).validate_json)


async def read(pages: Pages, older: OlderLogs) -> tuple[list[FrozenJob], list[Result], list[Reusable]]:
    store, ledger, journals = pages.store, pages.ledger, older.journals or {}
    if older.in_folder:
        return await _jobs_in_folder(pages, older), [], []
    jobs = load_jobs(read_required(store, f"manifest-{older.revision}"))
    jobs += load_jobs(json.dumps(_journal(store, f"jobs-{journals.get('id')}", journals.get("added", 0))))
    found = _journal(store, f"reports-{journals.get('id')}", journals.get("reported", 0))
    if ledger.logs.reused:
        found = json.loads(store.read(f"borrowed-{older.revision}") or "[]")
    if ledger.archived and not journals and (archive := archived(store)):
        statuses = (
            each.model_copy(update={"stage_id": each.stage_id or ledger.stage_id})
            for each in archive.job_statuses or ()
        )
        found = [
            {"slot": job.slot, "status": each, "pinned": ledger.pinned}
            for job, each in zip(jobs, statuses, strict=False)
        ]
    indexes = {job.slot: job.index for job in jobs}
    spares = json.loads(store.read(f"spares-{journals['id']}") or "{}") if journals else {}
    return (
        jobs,
        [Result(**each, index=indexes.get(each["slot"], -1)) for each in found],
        [Reusable(digest=digest, slot=each["slot"], result=each.get("report")) for digest, each in spares.items()],
    )


def are_lost(store: Store, older: OlderLogs) -> bool:
    return not older.in_folder and store.read(f"manifest-{older.revision}") is None


def archived(store: Store) -> StageExecutionResult | None:
    """In those formats, the ``job_statuses`` of a result with ``counts`` were its first failures."""
    stored = json.loads(store.read(RESULT) or "null")
    if stored and stored.get("counts") and "failures" not in stored:
        stored |= {"failures": stored["job_statuses"], "job_statuses": None}
    return stored and StageExecutionResult.model_validate(stored)


def _journal(store: Store, name: str, length: int) -> list[Any]:
    pages = (json.loads(read_required(store, f"{name}-{number}")) for number in range(-(-length // _PAGE)))
    return [entry for page in pages for entry in page][:length]


async def _jobs_in_folder(pages: Pages, older: OlderLogs) -> list[FrozenJob]:
    assert pages.folder
    path, rest, jobs = f"{layout.root_of(pages.ledger)}/{layout.revision_dir(older.revision)}/manifest", b"", []
    async for chunk in pages.folder.pieces_of(path):
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            slot, _, text = line.decode(errors="surrogateescape").partition(" ")
            digest, index, name, job_id, folder, kind = text.split("\t")
            jobs.append(
                FrozenJob(name, int(index), int(slot), digest, *_kind(kind), folder or None, job_id=job_id or None)
            )
    if len(jobs) != len(pages.ledger.slots):
        raise HpcError(f"The stage's manifest, {path}, is damaged. Clear the task to start afresh.")
    return jobs
