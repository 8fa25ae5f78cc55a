"""Why attempts failed that later ones have replaced. It is read from the cluster, since a new try has no XCom."""

import asyncio
import contextlib
from collections.abc import Iterator

from airflow_hpc_provider._airflow.display.stage_view import StageView
from airflow_hpc_provider._core.engine.backends import collecting
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import status_of
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider.exceptions import HpcError

_MOST, _TAIL, _PATIENCE = 200, 1000, 10
# One read takes one attempt of each job.
_READS = 3


async def read(board: StageView, ledger: Ledger, scheduler: Scheduler, mask: Mask | None) -> bool:
    """True if the board has changed."""
    before = len(board.earlier)
    with contextlib.suppress(HpcError, TimeoutError):
        for _ in range(_READS):
            chosen: dict[int, Attempt] = {}
            for submission, slot in _replaced(ledger) if board.roster and ledger.is_listed else ():
                if len(board.earlier) + len(chosen) >= _MOST:
                    break
                if slot not in chosen and f"{submission.token} {slot}" not in board.earlier:
                    outcome, element = str(submission.outcome_of(slot)), submission.slots.rank(slot)
                    chosen[slot] = Attempt(board.job_of(slot, outcome), submission, element, outcome)
            if not chosen:
                break
            files = await asyncio.wait_for(collecting.preview(scheduler, ledger, [*chosen.values()], mask), _PATIENCE)
            for slot, attempt in chosen.items():
                left = files.get(slot) or JobFiles()
                board.earlier[f"{attempt.submission.token} {slot}"] = {
                    "code": left.return_code,
                    "message": left.message,
                    "tails": {"stdout": (left.stdout or "")[-_TAIL:], "stderr": (left.stderr or "")[-_TAIL:]},
                    **({"start": left.started_at, "end": left.ended_at} if left.started_at else {}),
                }
    return len(board.earlier) > before


def _replaced(ledger: Ledger) -> Iterator[tuple[Submission, int]]:
    """The latest first. A slice that was followed by another has not failed."""
    if all(submission.attempt == 1 for submission in ledger.submissions):
        return
    later = Slots()
    for submission in reversed(ledger.submissions):
        failed = Slots.joined(slots for outcome, slots in submission.ended.items() if status_of(outcome) == "failed")
        if submission.native_id:
            yield from ((submission, slot) for slot in (failed & later) - submission.ended_by(ledger.rules.continue_on))
        later |= submission.slots & ledger.slots
