"""Submits what is due. Each token is stored before it is sent, and looked up before it is sent again."""

import time
from collections.abc import Mapping, Sequence

from airflow_hpc_provider._core.engine.backends import secret_files, submitting
from airflow_hpc_provider._core.engine.backends.allocations import workspace_for_scheduler
from airflow_hpc_provider._core.engine.backends.file_relay import carrying
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.dependencies import ANY
from airflow_hpc_provider._core.engine.decide.planning import batch_of, may_probe, plan, plan_ahead, sendable, shares
from airflow_hpc_provider._core.engine.decide.progress import SlotProgress, accept, live_slots, progress_of
from airflow_hpc_provider._core.engine.views.report import defused
from airflow_hpc_provider._core.engine.watch.tracker import Tracker, sentence
from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import RECALLED
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import OutcomeUnknown

_MOST_SENDS = 8


def postpone(ledger: Ledger, first: float, longest: float) -> None:
    current = ledger.current
    current.not_before = time.time() + min(first * 2 ** min(current.backoff_count, 20), longest)
    current.backoff_count += 1


class Sender:
    def __init__(self, tracker: Tracker, workspace: Workspace, jobs: Mapping[int, FrozenJob]) -> None:
        self._tracker = tracker
        self._scheduler = tracker.watcher.scheduler
        self._workspace = workspace
        self._ledger = tracker.ledger
        self._jobs = jobs
        #: How many more jobs than the known room to offer next.
        self._growth = int(may_probe(self._ledger, self._scheduler.site, time.time()))
        #: The room is only known to be no more than the ledger says.
        self._searching = False
        self._found_full = False
        self._secrets = b""

    async def send_due(self) -> None:
        """Returns when all is sent that can be, or with the ledger postponed."""
        ledger = self._ledger
        self._secrets = secret_files.resolve(ledger.secrets, self._workspace.storage, busy=any(ledger.watched()))
        # A reply that was lost is looked up at once, but a resend waits: its twin may be on the way.
        submissions = await self._reconcile()
        for submission in submissions:
            submission.sends += 1
        while True:
            if submissions:
                await self._send(submissions)
            if ledger.unconfirmed():
                return postpone(ledger, self._scheduler.site.min_poll_interval, ledger.rules.poll_interval)
            self._tracker.draw_conclusions()
            progress = progress_of(ledger)
            if not progress.due and not ledger.rules.pack:
                ledger.current.submit_limit, ledger.current.backoff_count = None, 0
            submissions = plan(ledger, progress, self._jobs, self._offer(progress), time.time())
            if not submissions and progress.waiting and not progress.due and self._may_send_ahead():
                kinds = [ANY] if ledger.rules.pack else self._scheduler.dependencies
                submissions = plan_ahead(ledger, progress, self._jobs, kinds, time.time())
            if not submissions and ledger.rules.pack and not self._found_full:
                submissions = submitting.plan_allocations(ledger, time.time())
            if not submissions:
                return None
            ledger.submissions += submissions
            for submission, share in shares(ledger) if self._scheduler.throttles else ():
                if submission.native_id is None:
                    submission.throttle = share

    def _may_send_ahead(self) -> bool:
        """Not where a waiting job would take a place from one that can run, or be withdrawn at each slice."""
        ledger, scheduler = self._ledger, self._scheduler
        if ledger.rules.pack:
            return not (ledger.preassigns or ledger.rules.continue_on)
        counted = ledger.rules.max_concurrent is not None and (not scheduler.throttles or ledger.throttle_refusal)
        return bool(scheduler.dependencies) and not (counted or self._found_full or ledger.rules.continue_on)

    async def _reconcile(self) -> list[Submission]:
        """Adopt the submissions that did arrive, and return those to send again."""
        ledger, title, again = self._ledger, self._scheduler.title, []
        for submission in ledger.unconfirmed():
            abandon = bool(submission.cancelling) or submission.sends >= _MOST_SENDS
            match await self._tracker.find(submission, abandon=abandon):
                case Accepted(native_id):
                    self._tracker.log.info("Found %s, whose reply was lost, as %s.", submission.label, native_id)
                case Unknown(doubt) if time.time() >= submission.submitted_at + self._scheduler.site.grace_period:
                    raise OutcomeUnknown(
                        f"{doubt} It was not sent again, as it might run twice. Look for a job named "
                        f"*{submission.label} on {title}, cancel it, and clear the task."
                    )
                case None if not abandon:
                    again.append(submission)
                case None if not submission.cancelling:
                    raise OutcomeUnknown(
                        f"{title} gave no clear answer to {_MOST_SENDS} submissions in a row, and has none of "
                        f"them. The last answer: {submission.notes.get('unanswered')}"
                    )
        return again

    async def _send(self, submissions: Sequence[Submission]) -> None:
        try:
            answers = await self._submit(submissions)
        except OutcomeUnknown as doubt:
            answers = {submission.token: Unknown(str(doubt)) for submission in submissions}
        answered = [(submission, answers.get(submission.token)) for submission in submissions]
        for submission, answer in answered:
            self._note(submission, answer)
        self._workspace.save()
        self._report([submission for submission in submissions if submission.native_id])
        for _, answer in answered:
            if isinstance(answer, NotSent | Unknown) and answer.error:
                raise answer.error
        await self._reconcile()
        for submission, answer in answered:
            if isinstance(answer, Full):
                self._learn_room(len(submission.slots), answer)
                break

    async def _submit(self, submissions: Sequence[Submission]) -> Mapping[str, Answer]:
        ledger, scheduler, workspace = self._ledger, self._scheduler, self._workspace
        await secret_files.write(scheduler, workspace, ledger, submissions, self._secrets)
        if ledger.rules.pack:
            return await submitting.send(scheduler, workspace, ledger, self._jobs, submissions)
        batches = [batch_of(ledger, submission, self._jobs) for submission in submissions]
        async with carrying(scheduler, workspace, ledger, self._jobs, batches) as loaded:
            _store_tokens(workspace, submissions)
            return await scheduler.submit(workspace_for_scheduler(workspace, ledger), loaded)

    def _note(self, submission: Submission, answer: Answer | None) -> None:
        ledger = self._ledger
        match answer:
            case Accepted():
                accept(submission, answer)
                ledger.current.backoff_count = 0
            case Rejected() if submission.after:
                # It is sent again when its parents have completed, and a refusal then is its own.
                submission.end(submission.live, RECALLED)
            case Rejected(reason):
                submission.end(submission.live, "rejected", self._masked(reason))
                if submission.allocation:
                    submission.allocation.held, submission.allocation.released = {}, True
                    ledger.current.empty_allocations = autoscale.MOST_EMPTY_ALLOCATIONS
            case Unknown(reason, error):
                reason = self._masked(reason)
                if error is None:
                    self._tracker.log.warning("%s Looking the job up by its token.", sentence(reason))
                submission.notes["unanswered"] = reason[:300]
            case NotSent(batch_limit=int(limit)):
                ledger.submissions.remove(submission)
                ledger.batch_limit = limit
            case _ if answer or submission.sends == 1:
                ledger.submissions.remove(submission)

    def _masked(self, reason: str) -> str:
        """A scheduler quotes the options that it refuses, and a template may have put a secret in one."""
        mask = secret_files.mask_for(self._ledger, self._workspace.storage)
        return (mask.text(reason) or "The scheduler's answer may hold a secret, and is not shown") if mask else reason

    def _offer(self, progress: SlotProgress) -> int:
        """How many jobs to send next."""
        current, ceiling = self._ledger.current, self._scheduler.site.max_submitted
        ready, live = sendable(self._ledger, progress, self._scheduler.throttles), len(progress.live)
        if self._ledger.rules.pack:
            return ready
        if ready and self._growth and current.submit_limit is not None and current.submit_limit <= live:
            current.submit_limit, self._growth = live + self._growth, 2 * self._growth
        if ceiling and live + ready > ceiling:
            current.submit_limit = ceiling if current.submit_limit is None else min(current.submit_limit, ceiling)
        if current.submit_limit is None:
            return ready
        free = max(current.submit_limit - live, 0)
        return min(ready, (free + 1) // 2 if self._searching else free)

    def _learn_room(self, refused: int, full: Full) -> None:
        """A site that does not say how much room it has is offered half of what is in doubt, until none is."""
        ledger, current = self._ledger, self._ledger.current
        if ledger.rules.pack:
            self._found_full = True
            self._tracker.log.info("%s The allocation will be sent when there is room.", sentence(full.reason))
            return postpone(ledger, ledger.rules.poll_interval, 8 * ledger.rules.poll_interval)
        if current.submit_limit is None:
            self._tracker.log.info("%s The rest will be fed in as room appears.", sentence(full.reason))
        free = min(refused if full.room is None else full.room, refused - 1)
        room = len(live_slots(ledger)) + free
        current.submit_limit = min(room, full.limit or room)
        self._growth, self._searching, self._found_full = 0, full.room is None, True
        current.probe_at = time.time() + ledger.rules.poll_interval * 2 ** min(current.backoff_count, 3)
        current.backoff_count += not free
        return None

    def _report(self, sent: Sequence[Submission]) -> None:
        if not sent:
            return
        log, title, ids = self._tracker.log, self._scheduler.title, ", ".join(str(each.native_id) for each in sent)
        if sent[0].allocation:
            log.info("Asked %s for %s: %s.", title, "an allocation" if len(sent) == 1 else "allocations", ids)
            return
        count, attempt = sum(len(each.slots) for each in sent), max(each.attempt for each in sent)
        self._tracker.observer.submitted(self._ledger, count)
        what = f"job {defused(self._jobs[min(sent[0].slots)].name)!r}" if count == 1 else f"{count} jobs"
        again = f" (attempt {attempt})" if attempt > 1 else ""
        if sent[0].queue:
            log.info("Queued %s for the allocations%s.", what, again)
        else:
            log.info("Submitted %s to %s as %s%s.", what, title, ids, again)


def _store_tokens(workspace: Workspace, submissions: Sequence[Submission]) -> None:
    """Before they are sent, so that whoever takes the stage up can look for them."""
    workspace.save(*submissions)
