"""A stage's jobs, and the results of those whose verdict is final. Every stage has both, whatever its size."""

import functools
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Self

from pydantic import TypeAdapter

from airflow_hpc_provider._core.engine.state import older_logs
from airflow_hpc_provider._core.engine.state.entries import Result, Reusable
from airflow_hpc_provider._core.engine.state.pages import PagedLog, Pages
from airflow_hpc_provider._core.engine.state.store import JOBS, Store
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.defaults import without_collecting
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.log_heads import LogHead, LogHeads
from airflow_hpc_provider._core.model.manifest import FrozenJob, dump_job, load_jobs
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder

_RESULTS, _REUSABLE = TypeAdapter(list[Result]), TypeAdapter(list[Reusable])


def _dump(entry: Result | Reusable) -> bytes:
    return entry.__pydantic_serializer__.to_json(entry, exclude_defaults=True)


class StageLogs:
    """Nothing is known before it is loaded. Changes to ``heads``, which a ledger has, are for the caller to store."""

    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        folder: SharedFolder | None = None,
        *,
        heads: LogHeads | None = None,
        read_only: bool = False,
    ) -> None:
        self.store, self.ledger, self.heads = store, ledger, heads or ledger.logs
        self._pages = Pages(store, ledger, folder, read_only=read_only)
        #: By slot, in the order of definition.
        self.jobs: dict[int, FrozenJob] = {}
        self._by_digest: dict[str, Reusable] | None = None
        self._open()

    @classmethod
    def begun(cls, old: Self, ledger: Ledger, size: int, *, with_results: bool) -> Self:
        """For a new try of so many jobs. They count once the ledger has their ``heads``."""
        in_folder = size > sizes.MOST_LISTED and old._pages.folder is not None
        heads = old.heads.model_copy(deep=True) if with_results else LogHeads.new(in_folder=in_folder)
        heads.jobs = LogHead.new(in_folder=in_folder)
        return cls(old.store, ledger, old._pages.folder, heads=heads)

    @property
    def can_load(self) -> bool:
        """Not if that takes a login which it does not have."""
        return self._pages.folder is not None or not self.is_in_folder

    @property
    def is_in_folder(self) -> bool:
        return self.heads.older.in_folder if self.heads.older else self.heads.jobs.in_folder

    @property
    def is_lost(self) -> bool:
        return older_logs.are_lost(self.store, self.heads.older) if self.heads.older else self._job_log.is_lost()

    async def load_jobs(self) -> None:
        if self.heads.older:
            await self._convert()
        if len(self.jobs) < self.heads.jobs.entries:
            with without_collecting():
                self.jobs = {job.slot: job async for some in self._job_log.batches() for job in some}
            self._forget_names()

    async def load(self) -> None:
        """The jobs and all results."""
        await self.load_jobs()
        await self.results.whole()

    async def job_in(self, slot: int) -> FrozenJob | None:
        """Without loading the others."""
        return await self._job_log.find(b'"slot":%d,' % slot, lambda job: job.slot == slot, near=slot)

    async def result_in(self, slot: int) -> Result | None:
        """Likewise."""
        if slot not in Slots.joined(self.heads.verdicts.values()):
            return None
        return await self.results.find(b'{"slot":%d,' % slot, lambda each: each.slot == slot, near=slot)

    def job_batches(self) -> AsyncIterator[list[FrozenJob]]:
        return self._job_log.batches()

    @functools.cached_property
    def named(self) -> dict[str, FrozenJob]:
        return {job.name: job for job in self.jobs.values()}

    @functools.cached_property
    def params(self) -> dict[str, dict[str, Any]]:
        return {job.name: json.loads(job.params or "{}") for job in self.jobs.values()}

    async def reusable(self) -> dict[str, Reusable]:
        """By digest."""
        if self._by_digest is None:
            self._by_digest = {each.digest: each async for some in self._reusable.batches() for each in some}
        return self._by_digest

    async def add_jobs(self, jobs: Sequence[FrozenJob]) -> None:
        await self._job_log.append(jobs, keep=False)
        self.jobs.update((job.slot, job) for job in jobs)
        if "named" in vars(self):
            self.named.update((job.name, job) for job in jobs)
        if "params" in vars(self):
            self.params.update((job.name, json.loads(job.params or "{}")) for job in jobs)

    async def add_results(self, results: Sequence[Result]) -> None:
        await self.results.append(results, keep=self.ledger.is_listed or self.ledger.search.proposing)
        for each in results:
            self.heads.verdicts.setdefault(each.status.reason or COMPLETED, Slots()).add(each.slot)

    async def add_reusable(self, reusable: Iterable[Reusable]) -> None:
        await self._reusable.append(list(reusable), keep=self.ledger.is_listed)
        self._by_digest = None

    def forget_results(self) -> LogHead:
        """They can be read again. Returns what is to be deleted, once the ledger has been stored."""
        heads, old = self.heads, self.heads.results
        heads.results, heads.verdicts = LogHead.new(in_folder=old.in_folder), {}
        self._open()
        return old

    def delete_results(self, head: LogHead) -> None:
        PagedLog(self._pages, "results", head, _dump, _RESULTS.validate_json).delete()

    def delete(self, unless_in: LogHeads | None = None) -> None:
        """What the stored ledger no longer names."""
        kept = {head.id for head in (unless_in.jobs, unless_in.results, unless_in.reusable)} if unless_in else ()
        for log in (self._job_log, self.results, self._reusable):
            if log.head.id not in kept:
                log.delete()

    def _open(self) -> None:
        pages, heads = self._pages, self.heads
        self._job_log = PagedLog(pages, JOBS, heads.jobs, dump_job, load_jobs)
        self.results = PagedLog(pages, "results", heads.results, _dump, _RESULTS.validate_json)
        self._reusable = PagedLog(pages, "reusable", heads.reusable, _dump, _REUSABLE.validate_json)

    def _forget_names(self) -> None:
        vars(self).pop("named", None)
        vars(self).pop("params", None)

    async def _convert(self) -> None:
        assert self.heads.older
        jobs, results, reusable = await older_logs.read(self._pages, self.heads.older)
        heads = LogHeads.new(in_folder=self.heads.older.in_folder)
        converted = StageLogs(self.store, self.ledger, heads=heads)
        converted._pages = self._pages
        converted._open()
        await converted.add_jobs(jobs)
        await converted.add_results(results)
        await converted.add_reusable(reusable)
        heads.reused = self.heads.reused
        for field, value in heads:
            setattr(self.heads, field, value)
        self.jobs, self._by_digest = converted.jobs, None
        self._forget_names()
        self._open()
