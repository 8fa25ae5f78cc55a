"""Chooses which of the board's changes the task's log tells. ``narration`` has the words."""

from collections.abc import Sequence

from airflow_hpc_provider._airflow.display import narration, summary
from airflow_hpc_provider._airflow.display.stage_view import Change, StageView
from airflow_hpc_provider._airflow.display.wording import log_fold
from airflow_hpc_provider._core.engine.decide.progress import progress_of, stage_status
from airflow_hpc_provider._core.engine.watch.tracker import Log
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import status_of
from airflow_hpc_provider._core.model.slots import Slots


def tell(log: Log, board: StageView, ledger: Ledger, changes: Sequence[Change], *, on_worker: bool) -> None:
    sliced = progress_of(ledger).continuing if changes and ledger.rules.continue_on else Slots()
    for change in changes if ledger.single else ():
        goes_on = change.ends and change.slot in sliced
        log.info("%s", (narration.slice_line if goes_on else narration.change_line)(board, change))
    for change in failures_among([each for each in changes if each.slot not in sliced] if sliced else changes):
        board.failures += 1
        if ledger.single or board.failures <= summary.FAILURES_IN_LOG:
            if not ledger.single:
                _fold_failure(log, board, change.row.token, change.slot)
            if not on_worker:
                board.untold.append((change.row.token, change.slot))
        elif board.failures == summary.FAILURES_IN_LOG + 1:
            log.info("More jobs have failed. They are only counted here; the HPC tab lists them all.")
    if (changes or not ledger.is_listed) and not ledger.single:
        line = narration.progress_line(board, stage_status(ledger))
        if line != board.progress:
            board.progress = line
            log.info("%s", line)


def retell_failures(log: Log, board: StageView) -> None:
    """The next trigger's log may replace the last one's, and with it the cause of a retry."""
    untold, board.untold = board.untold, []
    for token, slot in untold:
        _fold_failure(log, board, token, slot, "Earlier: ")


def _fold_failure(log: Log, board: StageView, token: str, slot: int, lead: str = "") -> None:
    row, output = board.rows[token], board.output_of(token, slot)
    title = lead + narration.ending_line(board, row, row.slots.index(slot))
    log_fold(log, title, output.tails if output else {}, summary.LINES_OF_A_FAILURE)


def failures_among(changes: Sequence[Change]) -> list[Change]:
    return [each for each in changes if each.ends and status_of(each.state) == "failed"]
