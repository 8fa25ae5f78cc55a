"""Looks at all jobs in one call of the bridge, and weighs the platform's word against their exit records."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow_hpc_provider._core.model.observations import Look, Observation, unknown_state
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.schedulers.base import Cancel
from airflow_hpc_provider._core.schedulers.clusterx import launching
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.schedulers.clusterx.parameters import JobNotes
from airflow_hpc_provider._core.staging import layout, records
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict
from airflow_hpc_provider.exceptions import ClusterUnreachable

_STATES = {
    "Queuing": "queued",
    "Running": "running",
    "Succeeded": COMPLETED,
    "Failed": "exit_code",
    "Stopped": "cancelled",
}
# A platform can call a job running while it still pulls the image, which can take many minutes.
_GRACES_TO_START = 10
_FORGOTTEN = Observation("lost", note="is no longer known to the platform")


class Poller:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._folder = bridge, bridge.folder
        self._stopping: set[str] = set()

    async def poll(self, stages: Sequence[StageRef]) -> list[Look]:
        watched = [(at, sub, JobNotes.of(sub)) for at, stage in enumerate(stages) for sub in stage.watched()]
        ids = [str(sub.native_id) for _, sub, _ in watched]
        answer = await self._bridge.ask(
            "poll",
            ids=ids,
            twins=[sub.label for _, sub, _ in watched if sub.sends > 1],
            marks={sub.native_id: launching.mark(sub) for _, sub, notes in watched if not notes.shared},
        )
        jobs = answer["jobs"]
        live = {job_id for job_id, job in jobs.items() if job and observation_of(job).is_live}
        self._stopping &= live
        looks: list[Look] = [{} for _ in stages]
        if any(map(root_of, stages)):
            reply = await self._bridge.transport.run(self._folder.check(stages))
            looks = [trouble or {} for trouble in self._folder.troubles(stages, reply)]
        # After the platform's word, so that a job which has ended has written its record.
        reads = [
            Read(f"{root_of(stages[at])}/{layout.ends_dir(sub.token)}/", records.HEAD)
            for at, sub, notes in watched
            if notes.shared and sub.native_id in jobs and sub.native_id not in live
        ]
        written = records.parse_all(await RemoteFiles(self._bridge.transport).read(reads))

        unwanted = [job["id"] for job in answer["twins"] if job["id"] not in ids and job["status"] == "Queuing"]
        for at, sub, notes in watched:
            if isinstance(look := looks[at], dict) and sub.native_id in jobs:
                seen = look[min(sub.slots)] = self._timed(
                    notes, _observe(sub.token, notes, jobs[sub.native_id], written)
                )
                notes.put(sub)
                if seen.is_live and notes.overdue:
                    unwanted.append(sub.native_id)
        if unwanted:
            # Whatever this fails to stop is seen again at the next poll.
            await self._bridge.ask("stop", ids=unwanted)
        return looks

    async def cancel(self, cancels: Sequence[Cancel]) -> None:
        if ids := {str(each.submission.native_id) for each in cancels if each.seen}:
            errors = await self._bridge.ask("stop", ids=sorted(ids))
            # A job that is already stopping may refuse to be stopped again.
            self._stopping |= ids - errors.keys()
            if failed := sorted(ids - self._stopping):
                raise ClusterUnreachable(f"{self._bridge.title} did not stop {failed[0]}: {errors[failed[0]]}")

    def _timed(self, notes: JobNotes, seen: Observation) -> Observation:
        """The wrapper keeps the time limit. This is for a job whose wrapper hangs, or whose node does."""
        if seen.state == "queued":
            notes.running_since = None
        elif seen.is_live and notes.limit:
            if seen.state == "running":
                notes.running_since = notes.running_since or round(time.time())
            slack = _GRACES_TO_START * self._folder.grace
            notes.overdue |= time.time() > (notes.running_since or math.inf) + notes.limit + slack
        elif seen.state == "cancelled" and notes.overdue:
            return replace(seen, state="timeout")
        return seen


def _observe(
    token: str, notes: JobNotes, job: dict[str, Any] | None, written: dict[tuple[str, int], Record]
) -> Observation:
    said = observation_of(job) if job else None
    # Without a folder, the job's command succeeds only after it has read a record that says so.
    if said and (said.is_live or (said.state == COMPLETED and not notes.shared)):
        return said
    if notes.shared:
        nodes = [written.get((token, node + 1)) for node in range(notes.nodes or 1)]
        # The outputs are the first node's business.
        failures = (each for each in nodes if each and each.outcome not in (COMPLETED, "missing_output"))
        record = next(failures, nodes[0] if all(nodes) else None)
    else:
        record = launching.record_in(job or {})
    if said is None:
        # That the platform does not know a job is only inferred.
        return replace(verdict(Evidence(None, record, unrecorded=_FORGOTTEN)), provisional=True)
    # The platform's failure is final, unless a record may yet say that time ran out. Its log says more than a note can.
    return verdict(Evidence(said, record, unrecorded=said if said.state == "exit_code" and not notes.limit else None))


def observation_of(job: dict[str, Any]) -> Observation:
    if job["status"] not in _STATES:
        return unknown_state(job["status"])
    return Observation(_STATES[job["status"]], False, None, _moment(job["start_time"]), _moment(job["end_time"]))


def _moment(text: str) -> float | None:
    """None unless the time zone is given."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.timestamp() if moment.tzinfo else None
