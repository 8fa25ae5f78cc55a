"""The adapter through which the engine meets the simulated cluster. It answers as `schedulers/batch` does."""

import asyncio
import contextlib
import json
import re
from unittest import mock

from airflow_hpc_provider._core.engine.backends import collecting, preassigned
from airflow_hpc_provider._core.model.answers import Accepted, Full, NotSent, Rejected, Unknown
from airflow_hpc_provider._core.model.references import revision_of
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Staging
from tests.engine.simulation.clock import now
from tests.engine.simulation.cluster import Plain, Terms
from tests.engine.simulation.folder import Folder, version_in
from tests.engine.simulation.runners import Allocation
from tests.engine.simulation.truth import Work

_VOID = "void"


@contextlib.contextmanager
def archives_in_memory():
    """The engine unpacks a returned archive on the worker's disk, and reads it there with a shell."""

    async def bring_home(scheduler, workspace, ledger, submission):
        return await scheduler.folder.bring_home(ledger.stage_id, min(submission.slots))

    with (
        mock.patch.object(preassigned, "bring_home", bring_home),
        mock.patch.multiple(collecting, bring_home=bring_home, _at_home=lambda own, ledger: (own.folder, ledger)),
    ):
        yield


class SimulatedScheduler(Scheduler, Staging):
    title = "the simulation"
    keeps_payloads = True

    def __init__(self, process, *, throttles, dependencies, shares_files):
        super().__init__(Endpoint())
        self._process, self._cluster, self._disk = process, process.cluster, process.disk
        self.staging, self.folder = self, Folder(process)
        self.throttles, self.dependencies, self.shares_files = throttles, dependencies, shares_files
        self.on_each_node = "srun" if shares_files else None
        self.avoids_nodes = shares_files

    @property
    def shared_folder(self):
        return self.folder if self.shares_files else None

    def admit(self, job):
        pass

    async def prepare(self, workspace, revision, jobs):
        async with self._process.reaching():
            for job in jobs:
                text = job.definition.text.decode()
                if settings := re.search(r"hpc_settings=.'(.*)'", text):
                    self._disk.definitions[revision][job.slot] = json.loads(f"{{{settings[1]}}}")
                else:
                    self._disk.definitions[revision][job.slot] = job.name, version_in(text)
                    self._cluster.truth.names[workspace.stage.stage_id, job.slot] = job.name
            return self._cluster.batch_limit

    async def submit(self, workspace, batches):
        answers = {}
        for batch in batches:
            async with self._process.reaching():
                answer = answers[batch.submission.token] = self._submit(workspace.stage, batch)
            if not isinstance(answer, Accepted):
                break
        return answers

    def _submit(self, stage, batch):
        cluster, dice, submission = self._cluster, self._cluster.dice, batch.submission
        if owner := cluster.owners.get(token := submission.token):
            return NotSent() if owner == _VOID else Accepted(owner)
        if cluster.cap and len(cluster.live) + len(batch.jobs) > cluster.cap:
            cluster.owners[token] = _VOID
            return Full("The queue is full")
        if not (nodes := [each for each in cluster.nodes if each not in submission.avoid]):
            cluster.owners[token] = _VOID
            dice.faults["every node avoided"] += 1
            return Rejected("No node is left")
        asked = batch.request
        terms = Terms(stage.stage_id, (asked.nodes or 1) * (asked.cpus or 1), asked.walltime or 0, nodes)
        after = {parent: sorted(elements) for parent, elements in submission.after.items()}

        def parents(number):
            return [(parent, each) for parent, elements in after.items() for each in elements or [number]]

        payloads = [(job.slot, self._payload(stage, submission, job)) for job in batch.jobs]
        if dice.strikes("late twin", 0.06):
            cluster.late.append((now() + dice.uniform(0, 60), token, payloads, parents, submission.throttle, terms))
            return Unknown("timed out")
        id_ = cluster.accept(token, payloads, parents, submission.throttle, terms)
        if dice.strikes("reply lost", 0.06):
            return Unknown("timed out")
        return Accepted(cluster.owners.setdefault(token, id_))

    def _payload(self, stage, submission, job):
        definition = self._disk.definitions[revision_of(stage, submission)][job.slot]
        if not submission.allocation:
            numbers = submission.attempt, submission.slice, submission.try_number, submission.stall_after
            return Plain(self._cluster.truth, Work(stage.stage_id, submission.token, job.slot, *definition, *numbers))
        if self.shares_files:
            return Allocation(self._cluster, self._disk.packs[stage.stage_id], job.slot, definition)
        if (stage.stage_id, job.slot) not in self._disk.parcels:
            self._disk.unpack(stage.stage_id, job, submission.try_number)
        return Allocation(self._cluster, self._disk.parcels[stage.stage_id, job.slot], job.slot, definition)

    async def find(self, stage, submission, *, abandon):
        async with self._process.reaching():
            owners, token = self._cluster.owners, submission.token
            twin = next((each.id for each in self._cluster.live if each.token == token), _VOID if abandon else None)
            owner = owners.setdefault(token, twin) if twin else owners.get(token)
            return Accepted(owner) if owner not in (None, _VOID) else None

    async def poll(self, stages):
        async with self._process.reaching():
            cluster = self._cluster
            for twin in [each for each in cluster.live if cluster.owners.get(each.token, each.id) != each.id]:
                if twin.state == "queued":
                    cluster.stop(twin, "cancelled")
            return [
                {each.slot: cluster.sight(each) for sub in stage.watched() for each in self._elements(sub, sub.live)}
                for stage in stages
            ]

    def _elements(self, submission, slots):
        return [each for each in self._cluster.arrays[submission.native_id] if each.slot in slots]

    async def cancel(self, cancels):
        async with self._process.reaching():
            for each in (e for c in cancels for e in self._elements(c.submission, c.submission.cancelling)):
                # Its record has yet to show, so to the engine it is cancelled just as it ends.
                for run in each.payload.runs() if isinstance(each.payload, Plain) else ():
                    run.obscured |= now() < each.record_shows_at
            for each in (each for cancel in cancels for each in self._elements(cancel.submission, cancel.seen)):
                self._cluster.dice.info("job %s, slot %d, is cancelled", each.id, each.slot)
                self._cluster.cancelled.add((each.token, each.slot))
                for run in each.payload.runs():
                    if run.state == "running" or isinstance(each.payload, Plain):
                        self._cluster.truth.asked_to_stop(run)
                self._cluster.stop(each, "cancelled")

    async def throttle(self, changes):
        async with self._process.reaching():
            if self._cluster.forbids_updates:
                return ["Forbidden."]
            self._cluster.throttles.update((submission.native_id, limit) for _, submission, limit in changes)
            return [None] * len(changes)

    async def hints_at_ending(self, stages):
        await asyncio.sleep(self._cluster.dice.uniform(0, 60))
        return True

    async def collect(self, workspace, attempts):
        return await self.folder.collect(workspace, attempts)

    async def identify(self):
        return self.title

    async def close(self):
        pass
