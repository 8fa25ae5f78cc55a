"""A scheduler made of a dialect, a transport and a stage folder."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Attempt, JobFiles, LogPiece, LogRequest
from airflow_hpc_provider._core.model.site import Endpoint, Settings
from airflow_hpc_provider._core.schedulers.base import Batch, Look, Scheduler, Workspace
from airflow_hpc_provider._core.schedulers.batch.cluster import Cluster, root_of, stem_of, ticket_of
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect, Ticket
from airflow_hpc_provider._core.schedulers.batch.inspection import BatchInspector
from airflow_hpc_provider._core.schedulers.batch.polling import Poller
from airflow_hpc_provider._core.schedulers.batch.queue import by_cluster, by_element
from airflow_hpc_provider._core.schedulers.batch.submitting import Submitter
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.collect import collect
from airflow_hpc_provider._core.staging.files import RemoteFiles
from airflow_hpc_provider._core.staging.remote import RemoteFolder, read_logs, read_scripts
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage, OutcomeUnknown


class _Settings(Settings):
    arrays: bool = True


class BatchScheduler(Scheduler):
    dialect_class: ClassVar[type[Dialect]]
    keeps_payloads = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._dialect = self.dialect_class(endpoint)
        self._cluster = Cluster(endpoint, self._dialect)
        self._transport = self._cluster.transport
        self._submitter = Submitter(self._cluster, self.site)
        self._arrays = endpoint.settings(_Settings).arrays
        self._poller = Poller(self._cluster)

    @property
    def title(self) -> str:
        return self._cluster.title

    @property
    def throttles(self) -> bool:
        return self._dialect.throttles

    def admit(self, job: FrozenJob) -> None:
        self._dialect.admit(job)

    async def read_scripts(self, patterns: Sequence[str]) -> Mapping[str, Mapping[str, bytes]]:
        return await read_scripts(self._transport, patterns)

    async def prepare(self, workspace: Workspace, revision: str, jobs: Sequence[FrozenJob]) -> None:
        ledger = workspace.ledger
        # With one queue, the first submission is refused. With several, the others' jobs would run for nothing.
        queues = {job.request.queue for job in jobs if job.request.queue and not self._submitter.goes_elsewhere(job)}
        if any(job.request.queue != jobs[0].request.queue for job in jobs) and (
            advice := await self._cluster.queue_advice(queues)
        ):
            raise InvalidStage(f"{self.title} cannot take the stage. {advice}")
        place = ledger.handle.get("folder") or f"{self._cluster.work_dir}/{stem_of(ledger)}-{ledger.stage_id[:12]}"
        here = layout.revision_dir(revision)
        entries = [
            *contents.revision_entries(revision, jobs),
            *(contents.Entry(f"{here}/{name}", contents.remote_file(name)) for name in self._dialect.tools),
        ]
        arrays = self._arrays and len(jobs) > 1
        limits = f'echo "clusters=$({self._dialect.cluster_command()})"\n{self._dialect.limits_command() * arrays}'
        limits = await self._cluster.login.script() + limits
        root, host, said = await RemoteFolder(self._transport, place).fill(
            workspace.ledger, revision, entries, workspace.storage, then=limits
        )
        ledger.handle["folder"] = root
        if self._dialect.bound_to_host:
            ledger.handle["host"] = host
        ledger.handle.pop("clusters", None)
        if clusters := re.search(r"^clusters=(.+)", said, re.MULTILINE):
            ledger.handle["clusters"] = clusters[1]
        ledger.batch_limit = self._dialect.array_limit(said) if arrays else 1

    async def submit(self, workspace: Workspace, batches: Sequence[Batch]) -> Mapping[str, str | HpcError]:
        return await self._submitter.submit(workspace, batches)

    async def find(self, ledger: Ledger, submission: Submission, *, abandon: bool) -> str | None:
        return await self._submitter.find(ledger, submission, abandon=abandon)

    async def poll(self, ledgers: Sequence[Ledger]) -> Sequence[Look]:
        return await self._poller.poll(ledgers)

    async def glance(self, ledgers: Sequence[Ledger]) -> bool:
        return await self._poller.glance(ledgers)

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        targets: list[tuple[Ticket, str, Sequence[int] | None]] = []
        marks = ""
        for ledger in ledgers:
            for submission in ledger.watched():
                ticket = ticket_of(ledger, submission)
                rows = by_element(ticket, self._poller.rows.get(submission.token, ()))
                live = {element for element, row in rows.items() if row.observation.state in LIVE_STATES}
                asked = live & {at for slot, at in submission.elements().items() if slot in submission.cancelling}
                if asked:
                    some = None if asked == live else sorted(asked)
                    targets.append((replace(ticket, cluster=rows[min(asked)].cluster), ticket.id, some))
                    # Slurm can drop a job from the queue and still finish launching it, so its wrapper is told too.
                    path = quote(f"{root_of(ledger)}/{layout.cancelled(submission.token)}")
                    marks += f"printf '%s\\n' {join(map(str, some)) if some else 'all'} 2>/dev/null >>{path}\n"
        if targets:
            await self._cluster.run(marks + self._dialect.cancel_command(targets))

    async def throttle(self, changes: Sequence[tuple[Ledger, Submission, int | None]]) -> Sequence[str | None]:
        commands = [
            self._dialect.throttle_command(ticket, limit)
            for ledger, sub, limit in changes
            for ticket in next(iter(by_cluster([ticket_of(ledger, sub)]).values()))
        ]
        reply = await self._cluster.run("".join(f"{{ {each}; }} 2>&1; printf '\\0%s\\0' $?\n" for each in commands))
        fields, refusals = reply.text.split("\0"), []
        for said, code in zip(fields[::2], fields[1::2], strict=False):
            refusal = f"{self.title} did not release the next jobs: {' '.join(said.split())[-300:].rstrip('.')}."
            if code != "0" and isinstance(self._dialect.refusal(said), OutcomeUnknown):
                raise ClusterUnreachable(refusal)
            refusals.append(None if code == "0" else refusal)
        return refusals

    async def read_logs(self, requests: Sequence[tuple[Ledger, LogRequest]]) -> Sequence[LogPiece | None]:
        return await read_logs(self._transport, [(root_of(ledger), request) for ledger, request in requests])

    async def collect(self, workspace: Workspace, attempts: Sequence[Attempt]) -> Mapping[int, JobFiles]:
        ledger = workspace.ledger
        files = RemoteFiles(self._transport, root_of(ledger))
        remains = await collect(files, attempts, workspace.storage, self.site.grace_period)
        tickets = {each.submission.token: ticket_of(ledger, each.submission) for each in attempts}
        # The history only adds figures here, and the result does not wait for it.
        with contextlib.suppress(ClusterUnreachable):
            history = await self._poller.history(list(tickets.values()))
            rows = {token: by_element(ticket, history.get(token, ())) for token, ticket in tickets.items()}
            for each in attempts:
                if row := rows[each.submission.token].get(each.element):
                    left = remains[each.job.slot]
                    left.cpu_seconds = max(left.cpu_seconds or 0, row.cpu_seconds or 0) or left.cpu_seconds
                    left.peak_memory_bytes, left.cores = row.peak_memory_bytes, row.cores
                    if left.return_code is None and row.observation.state not in LIVE_STATES:
                        left.return_code = row.code or None
                        left.started_at, left.ended_at = row.observation.started_at, row.observation.ended_at
        return remains

    def native_id(self, submission: Submission, element: int) -> str | None:
        if submission.native_id is None or len(submission.slots) == 1:
            return submission.native_id
        return self._dialect.element_id(submission.native_id, element)

    async def remove(self, ledger: Ledger) -> None:
        if "folder" in ledger.handle:
            await RemoteFolder(self._transport, root_of(ledger)).remove(ledger)

    def inspector(self) -> BatchInspector:
        return BatchInspector(self, self._cluster)

    async def identify(self) -> str:
        reply = await self._cluster.run(self._dialect.version_command())
        if reply.code:
            raise InvalidStage(
                f"Logged in, but {self.title} does not answer: {reply.complaint}. If its commands are not on "
                "the PATH, set login_setup or commands in the connection."
            )
        return f"{self.title}: {reply.text.strip().partition(chr(10))[0]}"

    async def close(self) -> None:
        await self._transport.close()
