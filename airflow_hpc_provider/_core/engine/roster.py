"""What is stored beside a ledger: the stage's jobs, and the reports on those whose verdict is final."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter

from airflow_hpc_provider._core.engine.journal import Journal
from airflow_hpc_provider._core.engine.store import Store, manifest_key
from airflow_hpc_provider._core.model.ledger import Growth, Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, dump_manifest, load_manifest
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.models.results import JobStatus


class Report(BaseModel):
    slot: int
    status: JobStatus
    #: As in ``JobFiles``, with the objectives' under the empty key.
    origins: dict[str, dict[str, Any]] = Field(default_factory=dict)
    pinned: bool = False


_REPORTS = TypeAdapter(list[Report])


class Spare(BaseModel):
    """A job that completed before a clear. With no report, its submission is still in the ledger."""

    slot: int
    report: Report | None = None


class Roster:
    """Reads each list when it is first asked for. Its changes to the ledger are for the caller to store."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store, self.ledger = store, ledger
        #: A large stage's jobs, once ``large_manifest.load`` has fetched them.
        self.large: Mapping[int, FrozenJob] = {}

    @property
    def jobs(self) -> Mapping[int, FrozenJob]:
        """By slot, in the order of definition."""
        return self.large if self.ledger.large else self.listed

    @functools.cached_property
    def listed(self) -> dict[int, FrozenJob]:
        revision, growth = self.ledger.revision, self.ledger.growth
        text = "[]" if revision is None else self.store.read(manifest_key(revision))
        if text is None:
            raise HpcError("The stage's manifest has been deleted from its store. Clear the task to start afresh.")
        added = self._added(growth).read() if growth else []
        return {job.slot: job for job in load_manifest(text) + load_manifest(json.dumps(added))}

    @functools.cached_property
    def named(self) -> dict[str, FrozenJob]:
        return {job.name: job for job in self.jobs.values()}

    @functools.cached_property
    def params(self) -> dict[str, dict[str, Any]]:
        return {job.name: json.loads(job.params or "{}") for job in self.jobs.values()}

    @functools.cached_property
    def reports(self) -> list[Report]:
        growth = self.ledger.growth
        if self.ledger.borrowed:
            return _REPORTS.validate_json(self.store.read(_borrowed_key(self.ledger.revision)) or "[]")
        return list(map(Report.model_validate, self._reports(growth).read())) if growth else []

    @functools.cached_property
    def spares(self) -> dict[str, Spare]:
        """By digest."""
        text = self.ledger.growth and self.store.read(_spares_key(self.ledger.growth))
        return {digest: Spare.model_validate(each) for digest, each in json.loads(text or "{}").items()}

    def add(self, jobs: Sequence[FrozenJob], *, payloads: bool) -> None:
        growth, by_slot, named, params = self._growth, self.listed, self.named, self.params
        self._added(growth).append(json.loads(dump_manifest(list(jobs), payloads=payloads)))
        growth.added += len(jobs)
        for job in jobs:
            by_slot[job.slot] = named[job.name] = job
            params[job.name] = json.loads(job.params or "{}")

    def report(self, reports: Sequence[Report]) -> None:
        growth, known = self._growth, self.reports
        self._reports(growth).append([each.model_dump(mode="json", exclude_defaults=True) for each in reports])
        growth.reported += len(reports)
        known += reports
        for each in reports:
            growth.settled.setdefault(each.status.reason or COMPLETED, Slots()).add(each.slot)

    def write_borrowed(self, revision: str, reports: list[Report]) -> None:
        self.store.write(_borrowed_key(revision), _REPORTS.dump_json(reports, exclude_defaults=True).decode())

    def write_spares(self, growth: Growth, spares: Mapping[str, Spare]) -> None:
        stored = {digest: each.model_dump(mode="json", exclude_defaults=True) for digest, each in spares.items()}
        self.store.write(_spares_key(growth), json.dumps(stored))

    def discard(self, revision: str | None, growth: Growth | None) -> None:
        """Delete what the stored ledger no longer names."""
        if revision:
            self.store.delete(manifest_key(revision))
            self.store.delete(_borrowed_key(revision))
        if growth:
            self._added(growth).delete()
            self._reports(growth).delete()
            self.store.delete(_spares_key(growth))

    @property
    def _growth(self) -> Growth:
        assert self.ledger.growth
        return self.ledger.growth

    def _added(self, growth: Growth) -> Journal:
        return Journal(self.store, f"jobs-{growth.id}", growth.added)

    def _reports(self, growth: Growth) -> Journal:
        return Journal(self.store, f"reports-{growth.id}", growth.reported)


def _borrowed_key(revision: str | None) -> str:
    return f"borrowed-{revision}"


def _spares_key(growth: Growth) -> str:
    return f"spares-{growth.id}"
