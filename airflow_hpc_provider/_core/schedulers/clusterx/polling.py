"""Looks at all jobs in one call of the bridge, and weighs the platform's word against their exit records."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.ledger import Ledger, Submission
from airflow_hpc_provider._core.model.observations import LIVE_STATES, Observation
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.base import Look
from airflow_hpc_provider._core.schedulers.batch.cluster import root_of
from airflow_hpc_provider._core.schedulers.batch.dialect import Row
from airflow_hpc_provider._core.schedulers.batch.verdict import judge
from airflow_hpc_provider._core.schedulers.clusterx import launching
from airflow_hpc_provider._core.schedulers.clusterx.bridge import Bridge
from airflow_hpc_provider._core.staging import layout, parcel, records
from airflow_hpc_provider._core.staging.files import Read, RemoteFiles
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_STATES = {
    "Queuing": "queued",
    "Running": "running",
    "Succeeded": COMPLETED,
    "Failed": "exit_code",
    "Stopped": "cancelled",
}
# A platform can call a job running while it still pulls the image, which can take many minutes.
_GRACES_TO_START = 10
# A folder whose work_dir's parent is missing too has not been deleted: its file system is away.
_CHECK_FOLDERS = f"""
for root; do
    if [ -e "$root/{layout.MARKER}" ]; then echo here; elif [ -d "${{root%/*/*}}/" ]; then echo gone; else echo away; fi
done
"""


class Poller:
    def __init__(self, bridge: Bridge, grace: float) -> None:
        self._bridge = bridge
        self._grace = grace
        self._live: set[str] = set()
        self._stopping: set[str] = set()

    async def poll(self, ledgers: Sequence[Ledger]) -> list[Look]:
        watched = [(at, sub) for at, ledger in enumerate(ledgers) for sub in ledger.watched()]
        ids = [str(sub.native_id) for _, sub in watched]
        answer = await self._bridge.ask(
            "poll",
            ids=ids,
            twins=[sub.label for _, sub in watched if sub.sends > 1],
            marks={sub.native_id: launching.mark(sub) for _, sub in watched if not sub.handle.get("shared")},
        )
        jobs = answer["jobs"]
        self._live = {job_id for job_id, job in jobs.items() if job and _observation(job).state in LIVE_STATES}
        self._stopping &= self._live
        looks = await self._check_folders(ledgers)
        # After the platform's word, so that a job which has ended has written its record.
        reads = [
            Read(f"{root_of(ledgers[at])}/{layout.ends_dir(sub.token)}/", records.HEAD)
            for at, sub in watched
            if sub.handle.get("shared") and sub.native_id in jobs and sub.native_id not in self._live
        ]
        written = records.parse_all(await RemoteFiles(self._bridge.transport).read(reads))

        unwanted = [job["id"] for job in answer["twins"] if job["id"] not in ids and job["status"] == "Queuing"]
        for at, sub in watched:
            if isinstance(look := looks[at], dict) and sub.native_id in jobs:
                seen = self._timed(sub, _weigh(sub, jobs[sub.native_id], written))
                look[min(sub.slots)] = seen
                if seen.state in LIVE_STATES and sub.handle.get("overdue"):
                    unwanted.append(sub.native_id)
        if unwanted:
            # Whatever this fails to stop is seen again at the next poll.
            await self._bridge.ask("stop", ids=unwanted)
        return looks

    async def cancel(self, ledgers: Sequence[Ledger]) -> None:
        ids = self._live & {sub.native_id for ledger in ledgers for sub in ledger.watched() if sub.cancelling}
        if not ids:
            return
        errors = await self._bridge.ask("stop", ids=sorted(ids))
        # A job that is already stopping may refuse to be stopped again.
        self._stopping |= ids - errors.keys()
        if failed := sorted(ids - self._stopping):
            raise ClusterUnreachable(f"{self._bridge.title} did not stop {failed[0]}: {errors[failed[0]]}")

    async def _check_folders(self, ledgers: Sequence[Ledger]) -> list[Look]:
        looks: list[Look] = [{} for _ in ledgers]
        roots = {at: root_of(ledger) for at, ledger in enumerate(ledgers) if "folder" in ledger.handle}
        if roots:
            reply = await self._bridge.transport.run(f"set -- {join(roots.values())}{_CHECK_FOLDERS}")
            for (at, root), place in zip(roots.items(), reply.text.split(), strict=True):
                trouble: HpcError | None = None
                if place == "away":
                    trouble = ClusterUnreachable(f"The file system of {root} is not there.")
                # Jobs outlive their folder, and cancelling them needs looks to confirm it.
                elif place == "gone" and not any(sub.cancelling for sub in ledgers[at].watched()):
                    trouble = StageGone(f"The stage folder {self._bridge.transport.where}:{root} has been deleted.")
                looks[at] = trouble or {}
        return looks

    def _timed(self, submission: Submission, seen: Observation) -> Observation:
        """The wrapper keeps the time limit. This is for a job whose wrapper hangs, or whose node does."""
        notes = submission.handle
        if seen.state == "queued":
            notes.pop("running_since", None)
        elif seen.state in LIVE_STATES and "limit" in notes:
            if seen.state == "running":
                notes.setdefault("running_since", round(time.time()))
            slack = _GRACES_TO_START * self._grace
            if time.time() > notes.get("running_since", float("inf")) + notes["limit"] + slack:
                notes["overdue"] = True
        elif seen.state == "cancelled" and notes.get("overdue"):
            return replace(seen, state="timeout")
        return seen


def _weigh(submission: Submission, job: dict[str, Any] | None, written: dict[tuple[str, int], Record]) -> Observation:
    said = _observation(job) if job else None
    if said and said.state in LIVE_STATES:
        return said
    if submission.handle.get("shared"):
        nodes = [written.get((submission.token, node + 1)) for node in range(submission.handle.get("nodes", 1))]
        # The outputs are the first node's business.
        failures = (each for each in nodes if each and each.outcome not in (COMPLETED, "missing_output"))
        record = next(failures, nodes[0] if all(nodes) else None)
    elif said and said.state == COMPLETED:
        # Its command succeeds only after it has read a record that says so.
        return said
    else:
        marked = job.get("marked") if job else None
        record = parcel.parse_verdict(f"{marked[0]}\n".encode()) if marked else None
    seen = judge(Row(str(submission.native_id), submission.label, said) if said else None, record, None)
    if job is None:
        # That the platform does not know a job is only inferred.
        return replace(seen, provisional=True, note=None if record else "is no longer known to the platform")
    # The platform's failure is final, whatever record may yet appear, and its log says more than a note can.
    return (
        replace(seen, provisional=False, note=None)
        if seen.state == "exit_code" and "limit" not in submission.handle
        else seen
    )


def _observation(job: dict[str, Any]) -> Observation:
    state = _STATES.get(job["status"], "unknown")
    note = f"is in the state {job['status']}, which this provider does not know" if state == "unknown" else None
    return Observation(state, False, note, _moment(job["start_time"]), _moment(job["end_time"]))


def _moment(text: str) -> float | None:
    """None unless the time zone is given."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.timestamp() if moment.tzinfo else None
