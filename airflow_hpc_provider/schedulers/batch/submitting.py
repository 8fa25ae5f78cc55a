"""Submits to a command-line scheduler, so that a token has one owner whatever happens to the reply."""

import secrets
from collections.abc import Sequence

from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown
from airflow_hpc_provider.folder import layout
from airflow_hpc_provider.folder.upload import require_written
from airflow_hpc_provider.models.evidence import LIVE_STATES
from airflow_hpc_provider.models.faults import QueueFull, StageGone
from airflow_hpc_provider.models.ledger import Ledger, Submission
from airflow_hpc_provider.schedulers.base import Batch
from airflow_hpc_provider.schedulers.batch.cluster import Cluster, root_of, ticket_of
from airflow_hpc_provider.schedulers.batch.dialect import OwnQueueFull
from airflow_hpc_provider.schedulers.batch.launching import SEND, UNWRITABLE, send
from airflow_hpc_provider.transports.shell import quote

_VOID = "void"
_NOT_FOUND = 127


class Submitter:
    def __init__(self, cluster: Cluster, grace: float) -> None:
        self._cluster = cluster
        self._dialect = cluster.dialect
        self._grace = grace

    async def submit(
        self, ledger: Ledger, batches: Sequence[Batch], *, was_idle: bool = False
    ) -> dict[str, str | HpcError]:
        """All in one round trip, up to the first that is not accepted."""
        marker = secrets.token_hex(8)
        sends = " &&\n".join(send(self._dialect, ledger, batch, self._grace) for batch in batches)
        reply = await self._cluster.run_in(
            ledger, f"hpc_marker={marker} hpc_accepted={quote(self._dialect.accepted)}{SEND}{sends}\nexit 0"
        )
        answers: dict[str, str | HpcError] = {}
        for batch, piece in zip(batches, reply.text.split(f"{marker} ")[1:], strict=False):
            head, _, text = piece.partition("\n")
            code, _, owner = head.partition(" ")
            answer = owner or await self._failure(ledger, batch, code, text, was_idle)
            # A refusal whose own reply was lost has left the token void, so the jobs need a new one.
            answers[batch.submission.token] = QueueFull("A submission was refused") if answer == _VOID else answer
        if reply.code or not answers:
            raise OutcomeUnknown(f"The submit script for {self._cluster.title} failed: {reply.complaint}")
        return answers

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        ticket = ticket_of(ledger, submission)
        try:
            owner = await self._claim(ledger, submission, None)
        except StageGone:
            # No job can start without the folder, though one may be queued or running.
            owner, gone = None, True
        else:
            gone = False
        if owner is None:
            rows = self._dialect.parse_queue(await self._cluster.run(self._dialect.queue_command([ticket])))
            # One that has ended without claiming the token never ran its payload.
            twins = [row.id for row in rows if submission.label in row.label and row.sighting.state in LIVE_STATES]
            claimant = twins[0] if twins else _VOID if abandon else None
            owner = claimant if gone else await self._claim(ledger, submission, claimant)
        return None if owner == _VOID else owner

    async def _claim(self, ledger: Ledger, submission: Submission, claimant: str | None) -> str | None:
        """Offer the token to ``claimant``, and return whoever has it then."""
        folder, link = layout.token_dir(submission.token), layout.owner(submission.token)
        offer = f"mkdir -p {folder} && ln -sn {quote(claimant)} {link}\n" if claimant else ""
        reply = await self._cluster.run_in(ledger, f"{offer}readlink {link}")
        if claimant:
            require_written(reply, f"{self._cluster.transport.where}:{root_of(ledger)}")
        return reply.text.strip() or None

    async def _failure(self, ledger: Ledger, batch: Batch, code: str, text: str, was_idle: bool) -> str | HpcError:
        said = " ".join(text.split())[-600:]
        title = self._cluster.title
        if code == UNWRITABLE:
            raise HpcError(f"Could not write to {root_of(ledger)} for {title}: {said}. Check the space and quota.")
        if code == "0" or int(code) > 128:
            return OutcomeUnknown(f"{title} gave no job id: {said or 'it printed nothing'}")
        error = self._dialect.refusal(text)
        if isinstance(error, OutcomeUnknown):
            return OutcomeUnknown(f"{title} gave no clear answer: {said}")
        if isinstance(error, OwnQueueFull) and len(batch.jobs) == 1 and await self._is_idle(ledger, batch.submission):
            if was_idle:
                raise InvalidStage(
                    f"{title} refuses even one job, though you have none there, so this limit cannot clear: "
                    f"{error}. Ask the site about it, or use another account or queue."
                )
            # The user's last job may have ended just after the refusal.
            return (await self.submit(ledger, [batch], was_idle=True))[batch.submission.token]
        # An earlier send may yet arrive, and a site's wrapper may report a failure after submitting.
        owner = await self._claim(ledger, batch.submission, _VOID)
        if owner and owner != _VOID:
            return owner
        if not isinstance(error, InvalidStage):
            return type(error)(f"{title} takes no more jobs for now: {error}")
        if int(code) == _NOT_FOUND:
            remedy = "Put it on the PATH with the connection's login_setup, or give its path in commands."
        else:
            remedy = await self._cluster.queue_advice([batch.request.queue]) or ""
        return InvalidStage(f"{title} refused it: {str(error).rstrip('.')}. {remedy}".strip())

    async def _is_idle(self, ledger: Ledger, submission: Submission) -> bool:
        command = self._dialect.queue_command([ticket_of(ledger, submission)])
        rows = self._dialect.parse_queue(await self._cluster.run(command))
        return not any(row.sighting.state in LIVE_STATES for row in rows)
