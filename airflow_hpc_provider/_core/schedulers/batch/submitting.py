"""Submits to a command-line scheduler, so that a token has one owner whatever happens to the reply."""

import secrets
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import QueueFull, StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.observations import LIVE_STATES
from airflow_hpc_provider._core.model.site import Site
from airflow_hpc_provider._core.schedulers.base import Batch, Workspace
from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster, root_of, ticket_of
from airflow_hpc_provider._core.schedulers.batch.dialect import ArrayTooLarge, Cap, OwnQueueFull
from airflow_hpc_provider._core.schedulers.batch.launching import SEND, UNWRITABLE, send
from airflow_hpc_provider._core.schedulers.batch.queue import by_cluster, by_token, read_queue
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.upload import require_written
from airflow_hpc_provider._core.transports.shell import quote
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, OutcomeUnknown

_VOID = "void"
_NOT_FOUND = 127


class Submitter:
    def __init__(self, cluster: Cluster, site: Site) -> None:
        self._cluster = cluster
        self._dialect = cluster.dialect
        self._site = site

    def goes_elsewhere(self, job: FrozenJob) -> bool:
        """It names another cluster than the connection does."""
        return self._dialect.clusters(job, "") != self._dialect.clusters(FrozenJob("", 0, 0, "", Request()), "")

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> dict[str, str | HpcError]:
        ledger = workspace.ledger
        for batch in batches:
            if clusters := self._dialect.clusters(batch.jobs[0], ledger.handle.get("clusters", "")):
                batch.submission.handle.setdefault("clusters", clusters)
        if any("clusters" in batch.submission.handle for batch in batches):
            workspace.save()
        # One that has been sent before may exist, and so must not be called refused.
        if (limit := self._site.max_submitted) and all(batch.submission.sends == 1 for batch in batches):
            room = max(limit - await self._jobs_in_queue(ledger, batches[0].submission), 0)
            for at, batch in enumerate(batches):
                if len(batch.jobs) > room:
                    full = QueueFull(f"The connection's max_submitted of {limit} has been reached", room, limit)
                    return (await self._send(ledger, batches[:at]) if at else {}) | {batch.submission.token: full}
                room -= len(batch.jobs)
        return await self._send(ledger, batches)

    async def _send(
        self, ledger: Ledger, batches: Sequence[Batch], *, again: bool = False
    ) -> dict[str, str | HpcError]:
        """All in one round trip, up to the first that is not accepted."""
        marker = secrets.token_hex(8)
        sends = " &&\n".join(send(self._dialect, ledger, batch, self._site.grace_period) for batch in batches)
        reply = await self._cluster.run_in(
            ledger, f"hpc_marker={marker} hpc_accepted={quote(self._dialect.accepted)}{SEND}{sends}\nexit 0"
        )
        answers: dict[str, str | HpcError] = {}
        for batch, piece in zip(batches, reply.text.split(f"{marker} ")[1:], strict=False):
            head, _, text = piece.partition("\n")
            code, _, owner = head.partition(" ")
            answer = owner or await self._failure(ledger, batch, code, text, again)
            if owner and (name := self._dialect.cluster_in_reply(text)):
                batch.submission.handle["clusters"] = [name]
            # A refusal whose own reply was lost has left the token void, so the jobs need a new one.
            if answer:
                answers[batch.submission.token] = QueueFull("A submission was refused") if answer == _VOID else answer
        if reply.code or marker not in reply.text:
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
            rows = by_token(await read_queue(self._cluster, [ticket])).get(submission.token, ())
            # One that has ended without claiming the token never ran its payload.
            twins = [row.id for row in rows if row.observation.state in LIVE_STATES]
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

    async def _failure(self, ledger: Ledger, batch: Batch, code: str, text: str, again: bool) -> str | HpcError | None:
        """None for a batch that should be planned anew."""
        said = " ".join(text.split())[-600:]
        title, token = self._cluster.title, batch.submission.token
        if code == UNWRITABLE:
            raise HpcError(f"Could not write to {root_of(ledger)} for {title}: {said}. Check the space and quota.")
        if code == "0" or int(code) > 128:
            return OutcomeUnknown(f"{title} gave no job id: {said or 'it printed nothing'}")
        error = self._dialect.refusal(text)
        if isinstance(error, OutcomeUnknown):
            return OutcomeUnknown(f"{title} gave no clear answer: {said}")
        if isinstance(error, QueueFull):
            error = await self._measure(ledger, batch, error)
            if isinstance(error, InvalidStage) and not again:
                # The jobs that filled the queue may have ended just after the refusal.
                return (await self._send(ledger, [batch], again=True)).get(token)
            if isinstance(error, InvalidStage) and self._dialect.parts(batch.jobs[0]) == 1:
                raise InvalidStage(f"{title} refuses even one job: {error}")
        # An earlier send may yet arrive, and a site's wrapper may report a failure after submitting.
        owner = await self._claim(ledger, batch.submission, _VOID)
        if owner and owner != _VOID:
            return owner
        if isinstance(error, QueueFull):
            return QueueFull(f"{title} takes no more jobs for now: {error}", error.room, error.limit)
        if isinstance(error, ArrayTooLarge) and len(batch.jobs) > 1:
            ledger.batch_limit = len(batch.jobs) // 2
            return None
        return InvalidStage(
            f"{title} refused it: {str(error).rstrip('.')}. {await self._remedy(batch, code, error)}".strip()
        )

    async def _remedy(self, batch: Batch, code: str, error: HpcError) -> str:
        if int(code) == _NOT_FOUND:
            return "Put it on the PATH with the connection's login_setup, or give its path in commands."
        if isinstance(error, ArrayTooLarge):
            limit = self._dialect.array_limit((await self._cluster.run(self._dialect.limits_command())).text)
            return f"Keep the script's array within the site's limit on arrays (MaxArraySize): indexes up to {limit}."
        if len(batch.jobs) > 1 and "array" in str(error).lower():
            return "If the site forbids arrays, set arrays to false in the connection."
        elsewhere = self.goes_elsewhere(batch.jobs[0])
        return await self._cluster.queue_advice([] if elsewhere else [batch.request.queue]) or ""

    async def _measure(self, ledger: Ledger, batch: Batch, full: QueueFull) -> HpcError:
        """Add how much room the cap leaves, or give ``InvalidStage`` if it seems that it can never clear."""
        least = self._dialect.parts(batch.jobs[0])
        never = (
            f"this limit cannot clear. {str(full).rstrip('.')}. Ask the site about it, or use another account or queue."
        )
        caps = await self._caps(ledger, batch.submission, str(full))
        # Which of the user's accounts the refusal is about is not said, so it is any whose cap explains it.
        if reached := [cap for cap in caps if cap.used + least * len(batch.jobs) > cap.limit]:
            cap = max(reached, key=lambda cap: (cap.limit >= least, cap.limit - cap.used))
            if cap.limit < least and (caps == reached or not any(ledger.watched())):
                return InvalidStage(
                    f"{cap.name} is {cap.limit}{f', and its array has {least} jobs' * (least > 1)}, so {never}"
                )
            return QueueFull(f"{cap.name} is {cap.limit}", max(cap.limit - cap.used, 0), cap.limit or None)
        alone = isinstance(full, OwnQueueFull) and len(batch.jobs) == 1
        if alone and not await self._jobs_in_queue(ledger, batch.submission):
            return InvalidStage(f"you have no jobs there, so {never}")
        return full

    async def _caps(self, ledger: Ledger, submission: Submission, refusal: str) -> list[Cap]:
        caps = []
        for (ticket,) in by_cluster([ticket_of(ledger, submission)]).values():
            if command := self._dialect.caps_command(ticket):
                caps += self._dialect.parse_caps((await self._cluster.run(command)).text, refusal)
        return caps

    async def _jobs_in_queue(self, ledger: Ledger, submission: Submission) -> int:
        """The user's, whoever sent them. A row that stands for an unknown number of elements counts as one."""
        rows = await read_queue(self._cluster, [ticket_of(ledger, submission)])
        live = (row for row in rows if row.observation.state in LIVE_STATES)
        return sum(len(row.elements) if isinstance(row.elements, list) else 1 for row in live)
