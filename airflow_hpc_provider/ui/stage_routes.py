"""A stage's reports, and the names of its jobs, for those who may read the task's XComs."""

import itertools
import math
import shlex
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Query

from airflow_hpc_provider._airflow.compat.web import may_read_xcoms
from airflow_hpc_provider._core.engine.backends import reports
from airflow_hpc_provider._core.engine.views.stage_result import has_been_removed
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import job_index, layout
from airflow_hpc_provider.ui.parameters import MOST_SLOTS, SlotList
from airflow_hpc_provider.ui.stage_reader import StageReader
from airflow_hpc_provider.ui.task_address import PREFIX, Task

# Of one job's reports, and of all that are asked for together.
_FEWEST_POINTS, _MOST_POINTS, _MOST_NUMBERS = 200, 40_000, 24

router = APIRouter(prefix=PREFIX, dependencies=[may_read_xcoms])


@router.get("/reports")
def job_reports(task: Task, stage_id: str, slots: SlotList) -> dict[int, list[tuple[int, dict[str, float]]]]:
    """By slot, the position of each report and its numbers. Of very many, it gives some at even steps."""
    stage = StageReader(task, stage_id)
    ledger = stage.ledger
    wanted = Slots.of_ranges(slots) & ledger.slots
    own = f"{next(iter(wanted))}.*" if len(wanted) == 1 else "*"
    place = shlex.quote(f"{stage.root}/{layout.reports(0, 0).rpartition('/')[0]}")
    with stage.or_by(f"tail -n +1 {place}/{own}  # on the cluster"):
        found: dict[int, list[Any]] = {}
        if ledger.gives_early and ledger.is_listed and wanted & ledger.settled:
            # A search's results have them, and its ledger may have forgotten where they are.
            kept = (each for some in stage.each(stage.logs.results.batches()) for each in some)
            found = {each.slot: each.reports for each in kept if each.slot in wanted and each.reports}
        if (rest := wanted - found) and not (found and has_been_removed(ledger)):
            mask, _ = stage.mask(ledger.hidden), stage.folder
            found |= stage.run(reports.read(stage.scheduler, ledger, rest, mask))
    most = max(_MOST_POINTS // max(len(found), 1), _FEWEST_POINTS)
    return {slot: _points(some, most) for slot, some in found.items()}


def _points(reported: list[Any], most: int) -> list[tuple[int, dict[str, float]]]:
    positions = sorted({*range(0, len(reported), math.ceil(len(reported) / most)), len(reported) - 1})
    # A report that holds a secret is only a location and a size, which is not the job's number.
    shown = (
        at for at in positions if not (isinstance(reported[at], dict) and set(reported[at]) == {"location", "size"})
    )
    return [(at + 1, dict(itertools.islice(_numbers(reported[at], ()), _MOST_NUMBERS))) for at in shown]


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(item, (*path, key))
    elif type(value) in (int, float) and abs(value) < 1e300:
        yield ".".join(path) or "value", value


@router.get("/names")
def job_names(task: Task, stage_id: str, slots: SlotList) -> dict[int, str]:
    stage = StageReader(task, stage_id)
    with stage.or_by(f"less {shlex.quote(f'{stage.root}/{layout.INDEX}')}  # on the cluster"):
        return stage.run(job_index.names_in(stage.folder.transport, stage.root, Slots.of_ranges(slots)))


@router.get("/names/matches")
def jobs_matching(task: Task, stage_id: str, query: Annotated[str, Query(max_length=200)]) -> dict[str, Any]:
    """With a page of their names, which spares the tab another request."""
    stage, words = StageReader(task, stage_id), query.replace("\0", " ").split()
    with stage.or_by(f"{shlex.join(['grep', '-iF', '-e', query, f'{stage.root}/{layout.INDEX}'])}  # on the cluster"):
        slots, names = stage.run(job_index.matching(stage.folder.transport, stage.root, words, MOST_SLOTS))
    return {"slots": slots.as_roaring(), "names": names}
