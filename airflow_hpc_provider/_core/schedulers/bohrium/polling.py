"""Looks at jobs by group, judges those that have ended, and stops those that are to be cancelled."""

import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.observations import Look, Observation
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.schedulers.base import Cancel, require_an_answer
from airflow_hpc_provider._core.schedulers.bohrium import states
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Json, Refused, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.results import Results
from airflow_hpc_provider._core.schedulers.bohrium.states import JobNotes
from airflow_hpc_provider._core.staging.verdict import verdict
from airflow_hpc_provider.exceptions import HpcError

# For one stage in one look, so that thousands of endings do not hold up the other stages.
_MOST_DETAILS = 500
_GENTLE_TRIES = 2
_UNKNOWN_JOB = Observation(
    "lost", provisional=True, note="is no longer known to Bohrium; it may have been deleted there"
)


class Poller:
    def __init__(self, api: Api, lister: Lister, results: Results, width: int, grace: float) -> None:
        self._api, self._lister, self._results, self._width, self._grace = api, lister, results, width, grace

    async def poll(self, stages: Sequence[StageRef]) -> list[Look]:
        looks = await together(map(self._look, stages), self._width)
        require_an_answer(looks, len(looks))
        return looks + [look for look in looks if isinstance(look, HpcError)][-1:] * (len(stages) - len(looks))

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        """Fails only if it gets nowhere: the engine gives a cancel up after a few failures."""
        now = time.time()
        due = [
            (each.submission, seen)
            for each in cancels
            for seen in each.seen.values()
            if now >= JobNotes.of(each.submission).stopped_at + self._grace / 2
        ]
        # Several failures in a row end a round, and must not always keep the same jobs from their turn.
        random.shuffle(due)
        outcomes = await together((self._stop(*each) for each in due), self._width)
        # A job that was asked to stop a moment ago counts as progress, since its kill is still to come.
        progress = None in outcomes or len(due) < sum(len(each.seen) for each in cancels)
        for error in outcomes:
            if error and (isinstance(error, AccessDenied) or not progress):
                raise error

    async def _look(self, stage: StageRef) -> dict[int, Observation]:
        seen: dict[int, Observation] = {}
        rows, unsettled = await self._rows(stage), []
        for submission in stage.watched():
            row = rows.get(submission.label, {})
            known = str(row.get("id")) == submission.native_id and states.status_of(row) is not None
            if known and (live := states.while_live(row)):
                seen[min(submission.slots)] = live
            else:
                unsettled.append(submission)
        # Shuffled, so that jobs which cannot be described do not keep the same others waiting.
        unsettled.sort(key=lambda sub: (not sub.cancelling, random.random()))
        answers = await together(
            (self._examine(sub, rows.get(sub.label)) for sub in unsettled[:_MOST_DETAILS]), self._width
        )
        for submission, answer in zip(unsettled, answers, strict=False):
            if isinstance(answer, Observation):
                seen[min(submission.slots)] = answer
        for answer in answers:
            if isinstance(answer, AccessDenied) or (isinstance(answer, HpcError) and not seen):
                raise answer
        return seen

    async def _rows(self, stage: StageRef) -> dict[str, Json]:
        groups: dict[int, dict[str, list[int]]] = defaultdict(dict)
        for submission in stage.watched():
            if ids := JobNotes.of(submission).group:
                groups[ids[0]][submission.label] = ids
        rows: dict[str, Json] = {}
        for members in groups.values():
            rows |= await self._lister.rows(max(members.values(), key=len), members, len(stage.submissions))
        return rows

    async def _examine(self, submission: SubmissionRef, row: Json | None) -> Observation:
        detail = await self._lister.describe(submission, submission.native_id, row)
        if detail is None or not states.is_ours(detail, submission):
            return _UNKNOWN_JOB
        if live := states.while_live(detail):
            return live
        record = await self._results.record(submission, detail)
        with JobNotes.editing(submission) as notes:
            notes.code = None if record else states.exit_code(detail)
            if detail.get("errorInfo") and (record is None or record.terminated or not record.code):
                notes.has_error_info = True
        return verdict(states.evidence(detail, record, submission))

    async def _stop(self, submission: SubmissionRef, seen: Observation) -> None:
        """Terminate keeps a running job's logs, and kill does not, so it comes second."""
        with JobNotes.editing(submission) as notes:
            gently = not notes.stopped_at and notes.gentle_tries < _GENTLE_TRIES and seen == Observation("running")
            notes.gentle_tries += gently
        for stop in (self._api.terminate, self._api.kill) if gently else (self._api.kill,):
            # It may have just ended. If not, a later look finds it live, and it is asked again.
            with contextlib.suppress(Refused):
                await stop(submission.native_id)
                with JobNotes.editing(submission) as notes:
                    notes.stopped_at = time.time()
                return
