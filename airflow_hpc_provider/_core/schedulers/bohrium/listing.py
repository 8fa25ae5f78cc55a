"""Lists a job group, and describes a job by whichever call the host has."""

from collections.abc import Collection, Sequence

from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.sizes import MOST_JOBS
from airflow_hpc_provider._core.schedulers.bohrium.api import PAGE, Api, Json, NoRoute, Refused, job_id
from airflow_hpc_provider._core.schedulers.bohrium.states import JobNotes
from airflow_hpc_provider.exceptions import ClusterUnreachable

#: Marks a row of the list that stands in for a job's detail. It may lack the link to the results.
LISTED = "only listed"


class Lister:
    """A group has two ids, and which of them the filter wants is not documented. The one that works is remembered."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._kind: int | None = None

    async def rows(self, group: Sequence[int], labels: Collection[str], size: int) -> dict[str, Json]:
        """By label, the rows whose names end in one of ``labels``, from a group of about ``size`` jobs."""
        for kind, group_id in enumerate(group):
            if self._kind in (None, kind):
                try:
                    found = await self._search(group_id, labels, size)
                except Refused:
                    continue
                if found:
                    self._kind = kind
                    return found
        return {}

    async def describe(self, submission: SubmissionRef, job: object, row: Json | None = None) -> Json | None:
        """None if Bohrium has no such job. ``row`` spares a listing."""
        notes = JobNotes.of(submission)
        try:
            return await self._api.detail(job, notes.bohr_job)
        except NoRoute as error:
            row = row or (await self.rows(notes.group, {submission.label}, MOST_JOBS)).get(submission.label)
            if row is None:
                raise ClusterUnreachable(f"{error} Nor is the job listed in its group.") from None
        return row | {LISTED: True}

    async def _search(self, group_id: int, labels: Collection[str], size: int) -> dict[str, Json]:
        found: dict[str, Json] = {}
        page = count = 0
        # Bounded, since a filter that is ignored would lead through every job that the user ever ran.
        while len(found) < len(labels) and count < size + PAGE:
            page += 1
            items, total = await self._api.page(group_id, page)
            for row in items:
                label = "-".join(str(row.get("jobName")).split("-")[-2:])
                if label in labels and job_id(row.get("id")):
                    found[label] = row
            count += len(items)
            if not items or (total is not None and count >= total):
                break
        return found
