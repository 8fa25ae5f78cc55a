"""``airflow hpc results``: past jobs, from the lists in the stage folders and from the tasks' state stores."""

import fnmatch
import json
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import past_stages, spreadsheet
from airflow_hpc_provider._airflow.cli.display import Report, printable, table
from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import Store, load_ledger
from airflow_hpc_provider._core.engine.views.stage_result import has_been_removed
from airflow_hpc_provider._core.model import whereabouts
from airflow_hpc_provider._core.staging import layout, past_results
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook

_FIELDS = ("name", "status", "reason", "message", "stage_id", "native_id", "work_dir", "objectives", "files")
_WIDEST, _FILES_NAMED = 60, 3


def results(hook: BaseHpcHook, args: Namespace) -> Report:
    folder, search = hook._watcher.scheduler.shared_folder, _Search(args)
    folders = portal.run(folder.folders([])) if folder else []
    chosen = {each.path: each for each in past_stages.chosen(folders, args)}
    if folder and chosen:
        with portal.run(past_results.fetch(folder.transport, list(chosen), search.since)) as lists:
            for root, written_at, jobs in past_results.lists_in(lists):
                search.take(chosen[root].origin, written_at, jobs)
    notes = []
    try:
        stores = database.stores()
    except HpcError as error:
        stores, notes = [], [f"Only the stage folders were searched. {error}"]
    portal.run(_from_tasks(search, stores, hook, {each.path for each in folders} if folder else None))
    recent = (each for each in chosen.values() if (each.changed_at or 0) >= (search.since or 0))
    if count := sum(each.origin.get("stage_id") not in search.stages for each in recent):
        notes.append(f"{count:,} stage folder(s) have no list of results: their stages run, or were stopped.")
    found = sorted(search.jobs, key=lambda job: job["ended_at"], reverse=True)
    errors = search.errors
    return {"ok": not errors, "errors": errors, "jobs": found[: args.limit], "count": len(found), "notes": notes}


class _Search:
    def __init__(self, args: Namespace) -> None:
        self.args, self.since = args, None if args.since is None else max(time.time() - args.since, 0)
        self.jobs: list[dict[str, Any]] = []
        self.errors: list[str] = []
        #: The ids of those that have been read.
        self.stages: set[object] = set()

    def take(self, origin: Mapping[str, Any], stage_ended_at: float, jobs: Iterable[dict[str, Any]]) -> None:
        self.stages.add(origin.get("stage_id"))
        earliest, last_end = _moment(self.since or 0), _moment(stage_ended_at)
        try:
            for job in jobs:
                if _is_wanted(job, self.args) and (row := row_of(origin, job, last_end))["ended_at"] >= earliest:
                    self.jobs.append(row)
        except past_results.DAMAGED:
            stage = {key: origin.get(key) for key in past_stages.ORIGIN}
            self.errors.append(f"The results of {_title(stage)} are damaged, so some of its jobs are left out.")


def row_of(origin: Mapping[str, Any], job: Mapping[str, Any], last_end: str | None = None) -> dict[str, Any]:
    """``last_end`` stands in for a job's own, if that is not known."""
    return (
        {"ended_at": job.get("metrics", {}).get("end_time") or last_end}
        | {key: origin.get(key) for key in past_stages.ORIGIN}
        | {key: job.get(key) for key in _FIELDS}
        | {"files": job.get("files", {})}
    )


async def _from_tasks(
    search: _Search, stores: Iterable[tuple[TaskKey, Store]], hook: BaseHpcHook, roots: set[str] | None
) -> None:
    """Those of the tasks whose stages have no list, or no folder. ``roots`` are the folders that there are."""
    for task, store in stores:
        if not past_stages.is_of_a_wanted_task(task._asdict(), search.args):
            continue
        try:
            ledger = load_ledger(store)
            if not ledger or (ledger.scheduler, ledger.conn_id) != (hook.conn_type, hook.conn_id):
                continue
            logs, ended_at = StageLogs(store, ledger, read_only=True), ledger.current.worked_at
            is_new = ledger.stage_id not in search.stages and ended_at >= (search.since or 0)
            if not (is_new and logs.can_load and past_stages.is_wanted(ledger.identity, search.args)):
                continue
            if ledger.logs.older:
                await logs.load_jobs()
            jobs = [each.status for each in await logs.results.whole() if each.slot in ledger.slots]
        except (HpcError, ValueError):
            search.errors.append(f"The results of {task.title_with_run} cannot be read.")
            continue
        if has_been_removed(ledger) or (roots is not None and layout.root_of(ledger) not in roots):
            jobs = list(map(whereabouts.status_after_cleanup, jobs))
        search.take(ledger.identity, ended_at, (each.model_dump() for each in jobs))


def table_lines(report: Report) -> Iterator[str]:
    rows = [
        [
            job["ended_at"][:19].replace("T", " "),
            _title(job),
            str(job["run_id"] or ""),
            str(job["name"]),
            str(job["reason"] or job["status"]),
            "" if job["objectives"] is None else _cut(_json(job["objectives"])),
            _files(job),
        ]
        for job in report["jobs"]
    ]
    head = ["ENDED (UTC)", "TASK", "RUN", "JOB", "STATUS", "OBJECTIVES", "FILES"]
    yield from table([head, *rows]) if rows else ["No such job has a result there."]
    if report["count"] > len(rows):
        yield f"\nThese are the newest {len(rows):,} of {report['count']:,}."
    yield from (f"\n{printable(each)}" for each in report["notes"])


def csv_lines(report: Report) -> Iterator[str]:
    return csv_of(report["jobs"], objective_keys(report["jobs"]))


def objective_keys(jobs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Objectives that are a mapping also get a column for each key."""
    return list(dict.fromkeys(key for job in jobs for key in _spread(job)))


def csv_of(jobs: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[str]:
    columns = ["ended_at", *past_stages.ORIGIN, *_FIELDS]
    rows = ([*map(job.get, columns), *map(_spread(job).get, keys)] for job in jobs)
    return spreadsheet.lines([*columns, *(f"objectives.{key}" for key in keys)], rows)


def _spread(job: Mapping[str, Any]) -> dict[str, Any]:
    return job["objectives"] if isinstance(job["objectives"], dict) else {}


def _is_wanted(job: dict[str, Any], args: Namespace) -> bool:
    is_named = job["name"] == args.name or fnmatch.fnmatchcase(job["name"], args.name)
    return is_named and (args.status is None or args.status in (job["status"], job.get("reason")))


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _title(job: dict[str, Any]) -> str:
    if job["dag_id"] is None:
        return str(job["stage_name"])
    return TaskKey(*(job[key] for key in TaskKey._fields)).title


def _files(job: dict[str, Any]) -> str:
    places = [str(each["location"] or path) for path, each in job["files"].items()]
    more = f" and {len(places) - _FILES_NAMED:,} more" if places[_FILES_NAMED:] else ""
    return ", ".join(places[:_FILES_NAMED]) + more


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."
