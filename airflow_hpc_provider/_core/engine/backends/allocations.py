"""Allocations as a scheduler sees them: the ordinary jobs of a stage that has no others."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from airflow_hpc_provider._core.engine.decide import autoscale
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, Payload
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.base import Workspace
from airflow_hpc_provider._core.staging.contents import remote_file
from airflow_hpc_provider._core.transports.shell import quote

#: The archive in which an allocation that was given its jobs beforehand sends back what they left.
RETURNED = "returned.tar.gz"


class _WithoutQueues:
    """A ledger with its queues hidden, since the scheduler knows nothing of them."""

    #: ``policy.timeout_sec`` is for each job, which its runner sees to.
    timeout = None
    is_eager = False

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

    @property
    def submissions(self) -> list[Submission]:
        return [each for each in self._ledger.submissions if not each.queue]

    @property
    def awaited_events(self) -> dict[int, int]:
        ledger = self._ledger
        running = [(sub, own) for sub, own in ledger.allocations() if sub.is_live and sub.native_id]
        return {
            min(sub.slots): sum(own.read.values()) for sub, own in running if ledger.is_eager and not ledger.preassigns
        }

    def watched(self) -> Iterator[SubmissionRef]:
        return (each for each in self._ledger.watched() if not each.queue)


def for_scheduler(ledger: Ledger) -> StageRef:
    return _WithoutQueues(ledger) if ledger.packs else ledger


def workspace_for_scheduler(workspace: Workspace, ledger: Ledger) -> Workspace:
    return replace(workspace, stage=for_scheduler(ledger))


def workspace_without_timeout(workspace: Workspace, ledger: Ledger) -> Workspace:
    """For a job of the stage's own, packed or not."""
    return replace(workspace, stage=_WithoutQueues(ledger))


def job_of(ledger: Ledger, submission: Submission, scheduler: Scheduler) -> FrozenJob:
    """Its working folder lies within the stage folder or, if its jobs are preassigned, stands for it."""
    pack, own, (slot,) = ledger.rules.pack, submission.allocation, submission.slots
    assert pack
    assert own
    settings = {field: getattr(pack, field) or 0 for field in ("cpus", "memory", "gpus", "walltime")}
    settings |= {"nodes": pack.nodes or 1, "lanes": own.lanes, "idle": own.waits * ledger.rules.idle_timeout}
    settings |= {"returned": ledger.preassigns and RETURNED}
    head = (
        f"hpc_top={'.' if ledger.preassigns else '../../..'} hpc_slot={slot} hpc_tools={own.tools}\n"
        f"hpc_settings={quote(json.dumps(settings)[1:-1])}\n"
        f'hpc_on_each_node="{scheduler.on_each_node if (pack.nodes or 1) > 1 else ""}"\n'
    )
    payload = Payload("command", head.encode() + remote_file("allocation.sh"))
    outputs = (OutputSpec(path=RETURNED, required=False),) if ledger.preassigns else ()
    return FrozenJob(f"allocation-{slot}", 0, slot, "", pack, outputs, payload=payload, revision=submission.revision)


async def dismiss(scheduler: Scheduler, ledger: Ledger) -> None:
    assert scheduler.shared_folder
    needless = autoscale.to_dismiss(ledger, progress_of(ledger))
    await scheduler.shared_folder.packs.dismiss(ledger, [min(each.slots) for each in needless])
    for own in filter(None, (each.allocation for each in needless)):
        own.waits = False
