"""Submits to a command-line scheduler, so that a token has one owner whatever happens to the reply."""

import math
import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.answers import Accepted, Answer, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.schedulers.base import Batch
from airflow_hpc_provider._core.schedulers.batch.launching import UNWRITABLE, parents_of
from airflow_hpc_provider._core.schedulers.batch.login_node import LoginNode, by_cluster, by_token
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusal, meaning_of
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.shared_folder import VOID
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_NOT_FOUND = 127


class Submitter:
    def __init__(self, node: LoginNode, site: Site) -> None:
        self._node = node
        self._dialect = node.dialect
        self._site = site

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, Answer]:
        stage, from_login = workspace.stage, BatchNotes.of(workspace.stage).clusters
        for batch in batches:
            with BatchNotes.editing(batch.submission) as notes:
                notes.clusters = notes.clusters or self._dialect.site.clusters(batch.jobs[0], from_login)
        if kept := [batch for batch in batches if batch.submission.sends == 1 and not self._may_wait(stage, batch)]:
            return {batch.submission.token: Rejected("It cannot wait in the queue.") for batch in kept}
        if any(BatchNotes.of(batch.submission).clusters for batch in batches):
            workspace.save()
        # A submission that was sent before may be in the queue already, so max_submitted must not turn it away.
        if (limit := self._site.max_submitted) and all(batch.submission.sends == 1 for batch in batches):
            room = max(limit - await self._jobs_in_queue(stage, batches[0].submission), 0)
            for at, batch in enumerate(batches):
                if len(batch.jobs) > room:
                    full = Full(f"The connection's max_submitted of {limit} has been reached", room, limit)
                    return (await self._send(stage, batches[:at]) if at else {}) | {batch.submission.token: full}
                room -= len(batch.jobs)
        return await self._send(stage, batches)

    async def find(self, stage: StageRef, submission: SubmissionRef, *, abandon: bool) -> Accepted | None:
        owner = await self._node.folder.claim(stage, submission.token, None)
        if owner is None:
            rows = by_token(await self._node.read_queue([Ticket.of(stage, submission)])).get(submission.token, ())
            # One that has ended without claiming the token never ran its payload.
            twin = next((row.id for row in rows if row.observation.is_live), VOID if abandon else None)
            owner = await self._node.folder.claim(stage, submission.token, twin)
        return Accepted(owner) if owner and owner != VOID else None

    def _may_wait(self, stage: StageRef, batch: Batch) -> bool:
        """Whether it can wait for its parents in the queue. For that, all must be on one cluster."""
        if not batch.submission.after:
            return True
        places = {tuple(BatchNotes.of(each).clusters) for each in (batch.submission, *parents_of(stage, batch))}
        return (
            len(places) == 1
            and len(places.pop()) <= 1
            and self._dialect.may_wait(batch.jobs[0], batch.submission.throttle)
        )

    async def _send(self, stage: StageRef, batches: Sequence[Batch], *, again: bool = False) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        for batch, (code, owner, text) in zip(batches, await self._node.send(stage, batches), strict=False):
            if named := re.search(rf"{self._dialect.accepted} on cluster (\S+)", text):
                with BatchNotes.editing(batch.submission) as notes:
                    notes.clusters = [named[2]]
            # A refusal whose own reply was lost has left the token void, so the jobs need a new one.
            known = NotSent() if owner == VOID else Accepted(owner)
            answers[batch.submission.token] = known if owner else await self._failure(stage, batch, code, text, again)
        return answers

    async def _failure(self, stage: StageRef, batch: Batch, code: str, text: str, again: bool) -> Answer:
        said = " ".join(re.sub(r"(?m)^\w+: error: ", "", text).split())[-600:].rstrip(".")
        title, submission = self._node.title, batch.submission
        if code == UNWRITABLE:
            raise HpcError(f"Could not write to {root_of(stage)} for {title}: {said}. Check the space and quota.")
        # 255 may be from a site's wrapper whose ssh has failed. But sbatch, too, gives it for a bad directive.
        is_own_word = 0 < int(code) <= 128 or (code == "255" and re.search(f"(?m)^{self._dialect.programs[0]}: ", text))
        meaning = meaning_of(said, self._dialect.refusals) if is_own_word else Refusal.UNCLEAR
        answer: Answer
        if meaning is Refusal.UNCLEAR:
            doubt = f"{title} gave no clear answer: {said or 'it printed nothing'}"
            if submission.sends < (self._dialect.submit_tries or math.inf):
                return Unknown(doubt)
            rejected = Rejected(f"It was sent {submission.sends} time(s), and no job has appeared. {doubt}")
            return await self.find(stage, submission, abandon=True) or rejected
        if meaning in (Refusal.FULL, Refusal.OWN_CAP):
            answer = await self._measure(stage, batch, meaning, said)
            if isinstance(answer, Rejected) and not again:
                # The jobs that filled the queue may have ended just after the refusal.
                return (await self._send(stage, [batch], again=True))[submission.token]
            if isinstance(answer, Rejected) and self._dialect.site.parts(batch.jobs[0]) == 1:
                raise InvalidStage(answer.reason)
        elif meaning is Refusal.ARRAY_SIZE and len(batch.jobs) > 1:
            answer = NotSent(batch_limit=len(batch.jobs) // 2)
        else:
            answer = Rejected(
                f"{title} refused it: {said}. {await self._remedy(batch, int(code), meaning, said)}".strip()
            )
        # An earlier send may yet arrive, and a site's wrapper may report a failure after submitting.
        owner = await self._node.folder.claim(stage, submission.token, VOID)
        return Accepted(owner) if owner and owner != VOID else answer

    async def _remedy(self, batch: Batch, code: int, meaning: Refusal, said: str) -> str:
        if code == _NOT_FOUND:
            return "Put it on the PATH with the connection's login_setup, or give its path in commands."
        if meaning is Refusal.ARRAY_SIZE:
            limit = await self._node.ask(self._dialect.arrays())
            indexes = f": indexes up to {limit}" if self._dialect.knows_array_limit else ""
            return f"Keep the script's array within the site's {self._dialect.array_limit}{indexes}."
        if len(batch.jobs) > 1 and "array" in said.lower():
            return "If the site forbids arrays, set arrays to false in the connection."
        return await self._node.queue_advice(batch.jobs[:1])

    async def _measure(self, stage: StageRef, batch: Batch, meaning: Refusal, said: str) -> Full | Rejected:
        """``Full``, with the room that the cap leaves if that is known; or ``Rejected`` if it can never clear."""
        title, least = self._node.title, self._dialect.site.parts(batch.jobs[0])
        never = f"so this limit cannot clear. {said}. Ask the site about it, or use another account or queue."
        queries = (
            self._dialect.site.caps(each, said) for (each,) in by_cluster([Ticket.of(stage, batch.submission)]).values()
        )
        caps = [cap for query in queries if query for cap in await self._node.ask(query)]
        # Which of the user's accounts the refusal is about is not said, so it is any whose cap explains it.
        if reached := [cap for cap in caps if cap.used + least * len(batch.jobs) > cap.limit]:
            cap = max(reached, key=lambda cap: (cap.limit >= least, cap.limit - cap.used))
            said = f"{cap.name} is {cap.limit}"
            if cap.limit < least and (caps == reached or not any(stage.watched())):
                return Rejected(f"{title} refuses even {least} job(s): {said}, {never}")
            return Full(f"{title} takes no more jobs for now: {said}", max(cap.limit - cap.used, 0), cap.limit or None)
        if (
            meaning is Refusal.OWN_CAP
            and len(batch.jobs) == 1
            and not await self._jobs_in_queue(stage, batch.submission)
        ):
            return Rejected(f"{title} refuses even one job, though you have none there, {never}")
        return Full(f"{title} takes no more jobs for now: {said}")

    async def _jobs_in_queue(self, stage: StageRef, submission: SubmissionRef) -> int:
        """The user's, whoever sent them. A row that stands for an unknown number of elements counts as one."""
        live = (row for row in await self._node.read_queue([Ticket.of(stage, submission)]) if row.observation.is_live)
        return sum(len(row.elements) if isinstance(row.elements, list) else 1 for row in live)
