"""A command's report, as text for people."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from airflow_hpc_provider._airflow.compat.database import TaskKey

Report = dict[str, Any]

# Names and messages come from the cluster, and must not be able to steer a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NAMED = 3


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def check_lines(report: Report) -> Iterator[str]:
    rows = []
    for check in report["checks"]:
        rows.append([check["status"].upper(), check["name"], check["detail"]])
        if check["remedy"]:
            rows.append(["", "", f"Remedy: {check['remedy']}"])
    return table(rows)


def jobs_lines(report: Report) -> Iterator[str]:
    yield from _jobs(report["jobs"], "No job of this Airflow is live there.")
    if any(job["orphaned"] for job in report["jobs"]):
        yield "\nSome of these tasks have ended. `airflow hpc sweep` cancels their jobs."
    yield from _left_alone(report)


def sweep_lines(report: Report) -> Iterator[str]:
    yield "Jobs whose task has ended:"
    yield from _jobs(report["jobs"], "None.")
    yield "\nOld stage folders:"
    rows = [[each["path"], each["last_used"][:10], *_task(each), _outcome(each)] for each in report["folders"]]
    yield from table([["FOLDER", "LAST USED", "TASK", "RUN", "TASK STATE", ""], *rows]) if rows else ["None."]
    if rows := [[each["path"], each["last_used"][:10], _outcome(each)] for each in report["environments"]]:
        yield "\nUnused environments:"
        yield from table([["FOLDER", "LAST USED", ""], *rows])
    yield from _left_alone(report)
    if report["dry_run"] and (report["jobs"] or report["folders"] or report["environments"]):
        yield "\nNothing was changed. Add --yes to cancel these jobs and remove these folders."


def _jobs(jobs: Sequence[Mapping[str, Any]], otherwise: str) -> Iterator[str]:
    if not jobs:
        return iter([otherwise])
    rows = [
        [
            job["native_id"] or f"*hpc-{job['token']}",
            ", ".join(f"{count} {state}" for state, count in job["counts"].items()),
            *_task(job),
            _outcome(job) or job["note"] or "",
        ]
        for job in jobs
    ]
    return table([["ID", "JOBS", "TASK", "RUN", "TASK STATE", ""], *rows])


def _task(entry: Mapping[str, Any]) -> list[str]:
    task = TaskKey(*(entry[name] for name in TaskKey._fields))
    return [task.title, task.run_id, entry["task_state"]]


def _outcome(entry: Mapping[str, Any]) -> str:
    action = entry.get("action", "none")
    return "" if action == "none" else ": ".join(filter(None, [action, entry["detail"]]))


def _left_alone(report: Report) -> Iterator[str]:
    groups = defaultdict(list)
    for entry in report["left_alone"]:
        groups[entry["why"]].append(entry["what"])
    if groups:
        yield "\nLeft alone:"
    for why, names in groups.items():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        yield printable(f"{', '.join(names[:_NAMED])}{more}: {why}")


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    return iter(tabulate(cells, tablefmt="plain", disable_numparse=True).split("\n"))
