"""Submits what is due. Each token is stored before it is sent, and looked up before it is sent again."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.engine.backends import secret_files
from airflow_hpc_provider._core.engine.backends.choice import backend_for
from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.planning import postpone, wait_for_room
from airflow_hpc_provider._core.engine.decide.progress import accept, progress_of
from airflow_hpc_provider._core.engine.steps import building, leaving_out, setting_aside
from airflow_hpc_provider._core.engine.views.report import defused
from airflow_hpc_provider._core.engine.watch.tracker import Tracker, sentence
from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.outcomes import RECALLED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider.exceptions import OutcomeUnknown

_MOST_SENDS = 8


class Sender:
    def __init__(self, tracker: Tracker, workspace: Workspace, jobs: Mapping[int, FrozenJob]) -> None:
        self._tracker = tracker
        self._scheduler = tracker.watcher.scheduler
        self._workspace = workspace
        self._ledger = tracker.ledger
        self._jobs = jobs
        self._backend = backend_for(self._scheduler, self._ledger)
        self._secrets = b""

    async def send_due(self) -> None:
        """Returns when all is sent that can be, or with the ledger postponed."""
        ledger, backend = self._ledger, self._backend
        self._secrets = secret_files.resolve(ledger.secrets, self._workspace.storage, busy=any(ledger.watched()))
        # A reply that was lost is looked up at once, but a resend waits: its twin may be on the way.
        submissions = await self._reconcile()
        for submission in submissions:
            submission.sends += 1
        may_build = ledger.has_unbuilt
        while True:
            if submissions:
                await self._send(submissions)
            if ledger.unconfirmed():
                return postpone(ledger, self._scheduler.site.min_poll_interval, ledger.rules.poll_interval, time.time())
            self._tracker.draw_conclusions()
            if may_build:
                may_build = False
                if submissions := await building.Builder(self._tracker, self._workspace, self._secrets).advance(
                    self._jobs
                ):
                    continue
            progress = progress_of(ledger)
            if ledger.current.building:
                progress = replace(progress, due=Slots(), waiting=Slots())
            submissions = backend.add_round(progress, self._jobs, backend.offer(progress), time.time())
            if not submissions:
                return None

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
            await secret_files.write(self._scheduler, self._workspace, self._ledger, submissions, self._secrets)
            await setting_aside.old_folders(self._scheduler, self._ledger, submissions)
            await leaving_out.tell(self._scheduler, self._ledger, submissions)
            if submissions[0].builds:
                answers = await building.submit(self._scheduler, self._workspace, self._ledger, submissions)
            else:
                answers = await self._backend.submit(self._workspace, self._jobs, submissions)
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
                if submission.builds:
                    wait_for_room(self._ledger, time.time())
                elif news := self._backend.learn_room(len(submission.slots), answer):
                    self._tracker.log.info("%s %s", sentence(answer.reason), news)
                break

    def _note(self, submission: Submission, answer: Answer | None) -> None:
        ledger = self._ledger
        match answer:
            case Accepted():
                accept(submission, answer)
                ledger.current.backoff_count = 0
            case Rejected() if submission.avoid:
                # Perhaps only the avoided nodes will do, so it is sent again without that list.
                ledger.current.unavoidable.append(submission.avoid)
                ledger.submissions.remove(submission)
            case Rejected() if submission.after:
                # Perhaps only the dependency was refused, so it is sent again when its parents have completed.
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

    def _report(self, sent: Sequence[Submission]) -> None:
        if not sent:
            return
        log, title, ids = self._tracker.log, self._scheduler.title, ", ".join(str(each.native_id) for each in sent)
        if sent[0].builds:
            log.info("Submitted the build to %s as %s.", title, ids)
            return
        if avoided := sorted({node for each in sent for node in each.avoid}):
            log.info("Avoiding %s, where jobs have failed.", ", ".join(avoided))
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
