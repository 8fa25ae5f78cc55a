"""What ``airflow hpc`` sees of stages that it does not own. It never submits or cancels."""

import re
from collections.abc import Iterator, Sequence, Set

from airflow_hpc_provider._core.model.answers import Accepted
from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.findings import Finding, Presence
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.observations import Look, Observation
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.layout import FolderNotes, folder_name, root_of
from airflow_hpc_provider._core.staging.listing import StageFolder
from airflow_hpc_provider.exceptions import HpcError


async def diagnose(scheduler: Scheduler) -> list[Finding]:
    findings: list[Finding] = []
    try:
        async for finding in scheduler.diagnose():
            findings.append(finding)
    except HpcError as error:
        findings.append(Finding.of_error("login", error))
    return findings


async def ledger_for(scheduler: Scheduler, folder: StageFolder) -> Ledger | str:
    """Enough of a folder's ledger to cancel its jobs and remove it, or why it must be left alone."""
    if folder.tokens - folder.recorded and await scheduler.census([]) is None:
        return "its ledger is gone, and nothing shows that its jobs have ended"
    stage_id, name = str(folder.origin.get("stage_id")), str(folder.origin.get("stage_name"))
    if not re.fullmatch(r"[0-9a-f]{32}", stage_id) or not folder.path.endswith(f"/{folder_name(name, stage_id)}"):
        return "it has been copied or renamed"
    ledger = Ledger(stage_id=stage_id, stage_name=name, scheduler="")
    FolderNotes(folder=folder.path).put(ledger)
    return ledger


async def census(scheduler: Scheduler, stages: Sequence[tuple[Ledger, Set[str]]]) -> list[list[Presence] | HpcError]:
    """What is live, for each ledger and the further tokens that its folder holds."""
    copies = [ledger.model_copy(deep=True) for ledger, _ in stages]
    for ledger in copies:
        ledger.submissions = [each for each in ledger.submissions if not each.queue]
    for submission in (sub for ledger in copies if root_of(ledger) for sub in ledger.submissions):
        # Of jobs so marked, a scheduler tells even if their folder has gone. Only ``cancel`` acts on the mark.
        submission.cancelling |= submission.live
    widened = [
        ledger.model_copy(update={"submissions": [*ledger.submissions, *_strays(ledger, tokens)]})
        for ledger, (_, tokens) in zip(copies, stages, strict=True)
    ]
    listed = await scheduler.census(widened)
    return await _by_polling(scheduler, copies) if listed is None else listed


def _strays(ledger: Ledger, tokens: Set[str]) -> Iterator[Submission]:
    for token in sorted(tokens - {submission.token for submission in ledger.submissions}):
        yield Submission(token=token, native_id="", slots={0}, attempt=1, try_number=1, submitted_at=0, cancelling={0})


async def _by_polling(scheduler: Scheduler, ledgers: list[Ledger]) -> list[list[Presence] | HpcError]:
    for ledger, submission in [(each, sub) for each in ledgers for sub in each.unconfirmed()]:
        found = await scheduler.find(ledger, submission, abandon=False)
        if isinstance(found, Accepted):
            submission.native_id = found.native_id
        elif found is None:
            ledger.submissions.remove(submission)
    asked = [ledger for ledger in ledgers if any(ledger.watched())]
    looks = dict(zip(map(id, asked), await scheduler.poll(asked) if asked else (), strict=True))
    return [_presences(ledger, looks.get(id(ledger), {})) for ledger in ledgers]


def _presences(ledger: Ledger, look: Look) -> list[Presence] | HpcError:
    presences = [Presence.unconfirmed(sub.token, len(sub.live)) for sub in ledger.unconfirmed()]
    if isinstance(look, HpcError):
        return presences if isinstance(look, StageGone) else look
    for sub in ledger.watched():
        seen = ((look.get(slot, Observation("unknown")), 1) for slot in sub.live)
        presences += filter(None, [Presence.of_observations(sub.token, sub.native_id, seen)])
    return presences
