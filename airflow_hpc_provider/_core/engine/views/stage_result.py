"""A stage's result, as a view of its result log: every job in it, or counts, the first failures and a file of all."""

import contextlib
from collections.abc import Collection, Sequence

from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.views import export, report
from airflow_hpc_provider._core.model import whereabouts
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import StageExecutionResult

_FAILURES, _OF_EACH_REASON = 100, 5


def shown_slots(ledger: Ledger) -> Slots:
    """The jobs that are in the result. Of failures it has some of every reason, so that a rare one is not buried."""
    if ledger.is_listed:
        return ledger.slots
    failed = [
        slots - ledger.search.dropped for outcome, slots in progress_of(ledger).ended.items() if outcome != COMPLETED
    ]
    chosen = Slots.joined(slots.first(_OF_EACH_REASON) for slots in failed)
    return chosen | (Slots.joined(failed) - chosen).first(_FAILURES - len(chosen))


async def result_of(
    logs: StageLogs,
    folder: SharedFolder | None,
    unsettled: Sequence[Result] = (),
    cause: str | None = None,
) -> StageExecutionResult:
    """A stage that was stopped for a ``cause`` needs the ``unsettled`` ones among its ``shown_slots``."""
    ledger, shown, location = logs.ledger, shown_slots(logs.ledger), None
    if ledger.is_listed:
        found, pinned = await logs.results.whole(), False
    elif folder and cause is None:
        cleans_up = ledger.rules.cleanup == "on_success" and report.counted_result(ledger, [], None, None).success
        location, found, pinned = await export.write(logs, folder, shown, cleans_up=cleans_up and not ledger.is_taken)
    else:
        found, pinned = await export.pick(logs, shown & ledger.settled), True
    by_slot = {each.slot: each for each in (*found, *unsettled) if each.slot in shown}
    order = logs.jobs if ledger.is_listed else sorted(by_slot, key=lambda slot: by_slot[slot].index)
    fitted = within_limits([by_slot[slot] for slot in order])
    pinned = pinned or (ledger.is_taken and not ledger.archived) or any(each.pinned for each in fitted)
    ledger.pinned = pinned and ledger.rules.cleanup != "never"
    statuses = [each.status for each in fitted]
    if not ledger.is_listed:
        return report.counted_result(ledger, statuses, location, cause)
    dropped = {logs.jobs[slot].name for slot in ledger.search.dropped & shown}
    result = report.stage_result(ledger, statuses, cause, dropped)
    if cause is None and ledger.slots and not is_removed(ledger, result):
        if folder and not ledger.archived and not export.written(logs):
            # The result has every job anyway, and must not be lost to a full disk.
            with contextlib.suppress(HpcError):
                await export.write(logs, folder, Slots())
        result.results_location = export.written(logs)
    elif is_removed(ledger, result):
        result.job_statuses = list(map(whereabouts.status_after_cleanup, statuses))
    return result


def is_removed(ledger: Ledger, result: StageExecutionResult) -> bool:
    """Whether the stage's files are to go, now that it has this result."""
    return ledger.rules.cleanup == "on_success" and result.success and not ledger.pinned


def has_been_removed(ledger: Ledger) -> bool:
    return ledger.archived and is_removed(ledger, report.counted_result(ledger, [], None, None))


def within_limits(results: Collection[Result]) -> list[Result]:
    """Each batch of results kept to the limits of a stage. What all of them exceed goes by location, or is cut."""
    sizes = [((each.slot, key), at.get("parsed", at["size"])) for each in results for key, at in each.origins.items()]
    fitting = budget.fitting((e for e in sizes if not e[0][1]), budget.OBJECTIVES_EACH, budget.OBJECTIVES_IN_ALL)
    fitting |= budget.fitting((e for e in sizes if e[0][1]), budget.INLINE_EACH, budget.INLINE_IN_ALL)
    tails = sum(len(each.status.stdout or "") + len(each.status.stderr or "") for each in results)
    if len(fitting) == len(sizes) and tails <= budget.TAILS_IN_ALL:
        return list(results)
    limits = budget.shared_tails(
        [each.slot for each in results if each.status.status == "failed"],
        [each.slot for each in results if each.status.status != "failed"],
    )

    def fitted(each: Result) -> Result:
        status, limit = each.status, limits.get(each.slot)
        excess = {
            key: {"location": at["location"], "size": at["size"]}
            for key, at in each.origins.items()
            if (each.slot, key) not in fitting
        }
        changes = {
            "objectives": excess.get("", status.objectives),
            "message": status.message or (f"the objectives file {budget.BEYOND_THE_STAGE}" if "" in excess else None),
            "outputs": {path: excess.get(path, value) for path, value in status.outputs.items()},
            "stdout": status.stdout and (status.stdout[-limit:] if limit else None),
            "stderr": status.stderr and (status.stderr[-limit:] if limit else None),
        }
        return Result(slot=each.slot, status=status.model_copy(update=changes), pinned=each.pinned or bool(excess))

    return list(map(fitted, results))
