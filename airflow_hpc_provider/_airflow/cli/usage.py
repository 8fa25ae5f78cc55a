"""``airflow hpc usage``: what this Airflow's tasks have asked for and used."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from airflow_hpc_provider._airflow.cli import spreadsheet
from airflow_hpc_provider._airflow.cli.display import Report, table
from airflow_hpc_provider._airflow.usage import entries_since
from airflow_hpc_provider._core.engine.views.usage import FIGURES


def usage(args: Namespace) -> Report:
    since, errors = max(time.time() - args.since, 0), list[str]()
    sums: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(FIGURES, 0))
    for task, entry in entries_since(since, lambda _, message: errors.append(message)):
        groups = {"dag": task.dag_id, "task": f"{task.dag_id}.{task.task_id}"}
        own = sums[groups.get(args.by) or getattr(entry, args.by)]
        for figure in FIGURES:
            own[figure] += getattr(entry, figure)
    ranked = sorted(sums.items(), key=lambda pair: (-pair[1]["core_hours_used"], pair[0]))
    return {
        "ok": not errors,
        "errors": errors,
        "by": args.by,
        "since": datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds"),
        "usage": [{args.by: name} | {key: round(value, 6) for key, value in own.items()} for name, own in ranked],
    }


def table_lines(report: Report) -> Iterator[str]:
    by, rows = report["by"], report["usage"]
    if not rows:
        return iter([f"No job of a task has ended since {report['since']}."])
    total = {by: "TOTAL"} | {figure: sum(row[figure] for row in rows) for figure in FIGURES}
    cells = [
        [row[by] or "(none)", str(row["attempts"]), *(f"{row[f]:,.2f}" for f in FIGURES[1:])] for row in [*rows, total]
    ]
    return table([[name.replace("_", " ").upper() for name in (by, *FIGURES)], *cells])


def csv_lines(report: Report) -> Iterator[str]:
    columns = [report["by"], *FIGURES]
    return spreadsheet.lines(columns, ([row[each] for each in columns] for row in report["usage"]))
