"""Looks at jobs by group, judges those that have ended, and stops those that are to be cancelled."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.schedulers.base import Look
from airflow_hpc_provider._core.schedulers.bohrium import verdict
from airflow_hpc_provider._core.schedulers.bohrium.api import Api, Json, Refused, together
from airflow_hpc_provider._core.schedulers.bohrium.listing import Lister
from airflow_hpc_provider._core.schedulers.bohrium.results import Results
from airflow_hpc_provider.exceptions import HpcError

# For one stage in one look, so that thousands of endings do not hold up the other stages.
_MOST_DETAILS = 500
_UNKNOWN_JOB = Observation(
    "lost", provisional=True, note="is no longer known to Bohrium; it may have been deleted there"
)


class Poller:
    def __init__(self, api: Api, lister: Lister, results: Results, width: int, grace: float) -> None:
        self._api, self._lister, self._results, self._width, self._grace = api, lister, results, width, grace
        #: The status of each job that the last poll saw live, by token.
        self._live: dict[str, int | None] = {}

    async def poll(self, ledgers: Sequence[Ledger]) -> list[Look]:
        self._live = {}
        looks = await together(map(self._look, ledgers), self._width)
        errors = [look for look in looks if isinstance(look, HpcError)]
        for error in errors:
            # Raised, so that the watcher backs off.
            if isinstance(error, AccessDenied) or len(errors) == len(looks):
                raise error
        return looks + errors[-1:] * (len(ledgers) - len(looks))

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        marked = (sub for ledger in ledgers for sub in ledger.watched() if sub.cancelling and sub.token in self._live)
        for error in await together(map(self._stop, marked), self._width):
            if error:
                raise error

    async def _look(self, ledger: Ledger) -> dict[int, Observation]:
        seen: dict[int, Observation] = {}
        rows, unsettled = await self._rows(ledger), []
        for submission in ledger.watched():
            row = rows.get(submission.label)
            if row and (live := self._note_live(submission, row)):
                seen[min(submission.slots)] = live
            else:
                unsettled.append(submission)
        # Shuffled, so that jobs which cannot be described do not keep the same others waiting.
        unsettled.sort(key=lambda sub: (not sub.cancelling, random.random()))
        answers = await together(map(self._examine, unsettled[:_MOST_DETAILS]), self._width)
        for submission, answer in zip(unsettled, answers, strict=False):
            if isinstance(answer, Observation):
                seen[min(submission.slots)] = answer
        for answer in answers:
            if isinstance(answer, AccessDenied) or (isinstance(answer, HpcError) and not seen):
                raise answer
        return seen

    async def _rows(self, ledger: Ledger) -> dict[str, Json]:
        groups: dict[int, list[Submission]] = defaultdict(list)
        for submission in ledger.watched():
            if ids := submission.handle.get("group"):
                groups[ids[0]].append(submission)
        rows: dict[str, Json] = {}
        for members in groups.values():
            ids = max((sub.handle["group"] for sub in members), key=len)
            rows |= await self._lister.rows(ids, {sub.label for sub in members}, len(ledger.submissions))
        return rows

    def _note_live(self, submission: Submission, row: Json) -> Observation | None:
        if str(row.get("id", submission.native_id)) != submission.native_id or verdict.status_of(row) is None:
            return None
        if live := verdict.while_live(row):
            self._live[submission.token] = verdict.status_of(row)
        return live

    async def _examine(self, submission: Submission) -> Observation:
        detail = await self._api.detail(submission.native_id)
        if detail is None or not verdict.is_ours(detail, submission):
            return _UNKNOWN_JOB
        if live := self._note_live(submission, {**detail, "id": submission.native_id}):
            return live
        record = await self._results.record(submission, detail)
        ending = verdict.judge(detail, record, submission)
        # Kept for the job's message, where its own record does not tell the whole story.
        if record is None and (code := verdict.exit_code(detail)):
            submission.handle["code"] = code
        if detail.get("errorInfo") and (record is None or record.terminated or not record.code):
            submission.handle["said"] = self._api.http.quoted(detail["errorInfo"])
        return ending

    async def _stop(self, submission: Submission) -> None:
        """Terminate keeps a running job's logs, and kill does not, so it comes second."""
        handle, job_id = submission.handle, submission.native_id
        if time.time() < handle.get("stopped_at", 0) + self._grace / 2:
            return
        try:
            if "stopped_at" not in handle and self._live[submission.token] == verdict.RUNNING:
                try:
                    await self._api.terminate(job_id)
                except Refused:
                    await self._api.kill(job_id)
            else:
                await self._api.kill(job_id)
        except Refused:
            # It may have just ended. If not, a later look finds it live, and it is asked again.
            return
        handle["stopped_at"] = time.time()
