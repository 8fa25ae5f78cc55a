"""Submits what is due. Each token is stored before it is sent, and looked up before it is sent again."""

import time
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.engine.planning import batch_again, may_probe, plan, sendable, shares
from airflow_hpc_provider._core.engine.progress import SlotProgress, live_slots, progress_of
from airflow_hpc_provider._core.engine.report import defused
from airflow_hpc_provider._core.engine.tracker import Tracker
from airflow_hpc_provider._core.model.faults import QueueFull
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.schedulers.base import Batch, Workspace
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

_MOST_SENDS = 8


def postpone(ledger: Ledger, first: float, longest: float) -> None:
    current = ledger.current
    current.not_before = time.time() + min(first * 2 ** min(current.setbacks, 20), longest)
    current.setbacks += 1


class Sender:
    def __init__(self, tracker: Tracker, workspace: Workspace, jobs: Mapping[int, FrozenJob]) -> None:
        self._tracker = tracker
        self._scheduler = tracker.watcher.scheduler
        self._workspace = workspace
        self._ledger = workspace.ledger
        self._jobs = jobs
        #: How many more jobs than the known room to offer next.
        self._growth = 0
        #: The room is only known to be no more than the ledger says.
        self._searching = False

    async def send_due(self) -> None:
        """Returns when all is sent, or with the ledger postponed."""
        ledger = self._ledger
        self._growth = int(may_probe(ledger, self._scheduler.site, time.time()))
        # A reply that was lost is looked up at once, but a resend waits: its twin may be on the way.
        again = await self._reconcile()
        for batch in again:
            batch.submission.sends += 1
        if not await self._send(again):
            return
        while True:
            self._tracker.stop_if_hopeless()
            progress = progress_of(ledger)
            batches = plan(ledger, progress, self._jobs, self._offer(progress), time.time())
            if not batches:
                if not progress.due:
                    ledger.current.room, ledger.current.setbacks = None, 0
                return
            ledger.submissions += [batch.submission for batch in batches]
            for submission, share in shares(ledger) if self._scheduler.throttles else ():
                if submission.native_id is None:
                    submission.throttle = share
            if not await self._send(batches):
                return

    async def _reconcile(self) -> list[Batch]:
        """Adopt the submissions that did arrive, and return those to send again."""
        ledger, site, again = self._ledger, self._scheduler.site, []
        for submission in ledger.unconfirmed():
            abandon = bool(submission.cancelling) or submission.sends >= _MOST_SENDS
            try:
                submission.native_id = await self._scheduler.find(ledger, submission, abandon=abandon)
            except OutcomeUnknown as doubt:
                if time.time() < submission.submitted_at + site.grace_period:
                    continue
                raise OutcomeUnknown(
                    f"{doubt} It was not sent again, as it might run twice. Look for a job named "
                    f"*{submission.label} on {self._scheduler.title}, cancel it, and clear the task."
                ) from None
            if submission.native_id is not None:
                self._tracker.log.info("Found %s, whose reply was lost, as %s.", submission.label, submission.native_id)
            elif not abandon:
                again.append(batch_again(ledger, submission, self._jobs))
            else:
                ledger.submissions.remove(submission)
                if not submission.cancelling:
                    raise OutcomeUnknown(
                        f"{self._scheduler.title} gave no clear answer to {_MOST_SENDS} submissions in a row, and "
                        f"has none of them. The last answer: {submission.notes.get('unanswered')}"
                    )
        return again

    async def _send(self, batches: Sequence[Batch]) -> bool:
        """True if more may be sent at once."""
        ledger = self._ledger
        if batches:
            for batch in batches:
                batch.submission.submitted_at = time.time()
            self._workspace.save()
            try:
                answers = await self._scheduler.submit(self._workspace, batches)
            except OutcomeUnknown as doubt:
                answers = {batch.submission.token: doubt for batch in batches}
            problems = [self._note(batch, answers.get(batch.submission.token)) for batch in batches]
            self._workspace.save()
            self._report(batches)
            for problem in filter(None, problems):
                if not isinstance(problem, QueueFull | OutcomeUnknown):
                    raise problem
            if ledger.unconfirmed():
                await self._reconcile()
            self._learn_room(batches, problems)
        if ledger.unconfirmed():
            postpone(ledger, self._scheduler.site.min_poll_interval, ledger.rules.poll_interval)
            return False
        return True

    def _note(self, batch: Batch, answer: str | HpcError | None) -> HpcError | None:
        submission = batch.submission
        if isinstance(answer, str):
            submission.native_id = answer
            submission.notes.pop("unanswered", None)
        elif isinstance(answer, InvalidStage):
            submission.end(submission.live, "rejected", str(answer))
        elif isinstance(answer, QueueFull) or (answer is None and submission.sends == 1):
            self._ledger.submissions.remove(submission)
            return answer
        elif answer is not None:
            if isinstance(answer, OutcomeUnknown):
                self._tracker.log.warning("%s Looking the job up by its token.", f"{str(answer).rstrip('.')}.")
            submission.notes["unanswered"] = str(answer)[:300]
            return answer
        return None

    def _offer(self, progress: SlotProgress) -> int:
        """How many jobs to send next."""
        current, ceiling = self._ledger.current, self._scheduler.site.max_submitted
        ready, live = sendable(self._ledger, progress, self._scheduler.throttles), len(progress.live)
        if ready and self._growth and current.room is not None and current.room <= live:
            current.room, self._growth = live + self._growth, 2 * self._growth
        if ceiling and live + ready > ceiling:
            current.room = ceiling if current.room is None else min(current.room, ceiling)
        if current.room is None:
            return ready
        free = max(current.room - live, 0)
        return min(ready, (free + 1) // 2 if self._searching else free)

    def _learn_room(self, batches: Sequence[Batch], problems: Sequence[HpcError | None]) -> None:
        """A site that does not say how much room it has is offered half of what is in doubt, until none is."""
        current, interval = self._ledger.current, self._ledger.rules.poll_interval
        if any(batch.submission.native_id for batch in batches):
            current.setbacks = 0
        for batch, full in zip(batches, problems, strict=True):
            if isinstance(full, QueueFull):
                if current.room is None:
                    self._tracker.log.info("%s The rest will be fed in as room appears.", f"{str(full).rstrip('.')}.")
                most = len(batch.jobs) - 1
                room = len(live_slots(self._ledger)) + min(most if full.room is None else full.room, most)
                current.room = min(room, full.limit or room)
                self._growth, self._searching = 0, full.room is None
                current.probe_at = time.time() + interval * 2 ** min(current.setbacks, 3)
                current.setbacks += not most or full.room == 0
                return

    def _report(self, batches: Sequence[Batch]) -> None:
        sent = [batch for batch in batches if batch.submission.native_id]
        if not sent:
            return
        count = sum(len(batch.jobs) for batch in sent)
        self._tracker.observer.submitted(self._ledger, count)
        what = f"job {defused(sent[0].jobs[0].name)!r}" if count == 1 else f"{count} jobs"
        attempt = max(batch.submission.attempt for batch in sent)
        self._tracker.log.info(
            "Submitted %s to %s as %s%s.",
            what,
            self._scheduler.title,
            ", ".join(str(batch.submission.native_id) for batch in sent),
            f" (attempt {attempt})" if attempt > 1 else "",
        )
