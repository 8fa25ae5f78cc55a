"""Delivers the outputs that have a ``publish_to``. Their bytes stay on the cluster."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.staging import provenance
from airflow_hpc_provider._core.staging.delivery import Stamp, Survey, deliver
from airflow_hpc_provider._core.staging.loads import Load, by_target, has_failed
from airflow_hpc_provider._core.staging.publish_target import PublishTarget, Source
from airflow_hpc_provider._core.staging.wanted import Reader, Wanted, shown
from airflow_hpc_provider._core.transports.base import Transport
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

_SECOND = 10**9


class Publisher:
    """For one reading of some jobs. Call ``look``, ``check`` and, once their verdicts are final, ``publish``."""

    def __init__(self, reader: Reader, sender: Mapping[str, Any]) -> None:
        self._reader, self._sender = reader, sender
        self._targets: dict[PublishTarget, list[Load]] = {}
        self.in_place: set[Wanted] = set()
        self._problems: dict[Load, str] = {}
        self._sources: dict[Wanted, Stamp] = {}

    @property
    def pending(self) -> list[Wanted]:
        """The files that have yet to be copied."""
        return [each for loads in self._targets.values() for each in self._missing(loads)]

    async def look(self, transport: Transport, wanted: Sequence[Wanted]) -> None:
        """A file that this attempt has published already is read from there, since the site may have purged its own."""
        due = (each for each in wanted if each.spec and each.spec.publish_to and not has_failed(each))
        for folder, loads in by_target(due, PublishTarget.setting):
            target = PublishTarget(transport, folder, self._sender.get("stage_id", ""))
            self._targets[target] = loads
            with self._noted(loads):
                await target.open()
                deliveries = [load.delivery(self._sender) for load in loads]
                survey = await Survey.of(target, deliveries)
                for load, delivery in zip(loads, deliveries, strict=True):
                    records = (each for each in survey.own(delivery).values() if each.token == delivery.own.token)
                    known = {path: stamp for each in records for path, stamp in each.files.items()}
                    for each in load.files:
                        stamp = survey.stamps.get(path := load.place_of(each).path)
                        if stamp and stamp == known.get(path) and _is_as_listed(each, stamp):
                            each.path = each.place = target.locate(path)
                            self.in_place.add(each)
                    if problem := delivery.problem or survey.rival(delivery):
                        self._problems[load] = problem

    async def check(self, changed: Container[Wanted]) -> None:
        """Fail the jobs whose files have gone, or changed, since they ended. Some are known to have ``changed``."""
        unseen = [each for each in self.pending if not has_failed(each) and each not in changed]
        while unseen:
            found = await self._reader.files.stat({each.path for each in unseen})
            for each in unseen:
                if (status := found.get(each.path)) and status.size == each.size:
                    self._sources[each] = status.size, status.mtime_ns
            unseen = [each for each in unseen if each not in self._sources]
            if unseen and not await self._reader.wait():
                for each in unseen:
                    each.fail_as_changed(gone=each.path not in found)
                break

    async def publish(self, read: Sequence[tuple[Attempt, JobFiles]]) -> dict[Wanted, str]:
        """Returns where the files are now. A job whose files could not be published has not failed."""
        locations: dict[Wanted, str] = {}
        provenance.void_descendants(read if self._targets else ())
        for target, loads in self._targets.items():
            for load in loads:
                load.members = [e for e in load.members if e.is_folder or e in self.in_place or e in self._sources]
            loads = [load for load in loads if load.members and not load.has_failed]
            with self._noted(loads):
                await self._bring(target, [load for load in loads if load not in self._problems])
            with contextlib.suppress(HpcError):
                await target.discard()
            for load in loads:
                # If only its record was to be renewed, the folder may since have been made read-only.
                if load in self._problems and (missing := self._missing([load])):
                    source = shown(self._reader.files.locate(missing[0].place or missing[0].path))
                    missing[0].leave_undelivered(
                        f"publish {source}", target.locate("").rstrip("/"), self._problems[load]
                    )
                else:
                    locations |= {each: target.locate(load.place_of(each).path) for each in load.files}
        return locations

    async def _bring(self, target: PublishTarget, loads: Sequence[Load]) -> None:
        files, sources = self._reader.files, dict[Wanted, Source]()
        for load in loads:
            for each in self._missing([load]):
                sources[each] = _source(each, self._sources[each])
                load.drafts[each] = target.draft_of(sources[each])
        if sources:
            await target.copy(files.locate(""), set(sources.values()))
            now = await target.stamps({files.locate(each.path) for each in sources})
            for load in loads:
                if any(now.get(files.locate(each.path)) != self._sources[each] for each in load.drafts):
                    self._problems[load] = "one of the job's files changed while it was being copied"
        loads = [load for load in loads if load not in self._problems]
        deliveries = [load.delivery(self._sender) for load in loads]
        await deliver(target, deliveries)
        self._problems |= {load: each.problem for load, each in zip(loads, deliveries, strict=True) if each.problem}

    def _missing(self, loads: Sequence[Load]) -> list[Wanted]:
        return [each for load in loads for each in load.files if each not in self.in_place]

    @contextlib.contextmanager
    def _noted(self, loads: Sequence[Load]) -> Iterator[None]:
        try:
            yield
        except ClusterUnreachable:
            raise
        except HpcError as error:
            self._problems = dict.fromkeys(loads, str(error)) | self._problems


def _is_as_listed(each: Wanted, stamp: Stamp) -> bool:
    """As far as a file system with coarse times can tell."""
    listed = each.listed.mtime_ns if each.listed else None
    return stamp[0] == each.size and (listed is None or abs((stamp[1] or 0) - listed) < 2 * _SECOND)


def _source(each: Wanted, stamp: Stamp) -> Source:
    assert each.listed
    # A scheduler that carries outputs home gives them new times.
    lost = None if _is_as_listed(each, stamp) else each.listed.mtime_ns
    return Source(each.path, each.listed.spec, each.listed.mode, lost)
