"""Brings the outputs that have a ``download_to`` from the cluster to their deliveries."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider._core.staging.delivery import Delivery
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.wanted import Reader, Wanted, groups, shown
from airflow_hpc_provider._core.transports.base import Sink
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# Files up to this size are fetched many at a time.
_SMALL = budget.MIB


@dataclass(eq=False, slots=True)
class _Load:
    """One job's files for one target."""

    delivery: Delivery
    members: list[Wanted]

    @property
    def files(self) -> list[Wanted]:
        return [each for each in self.members if not each.is_folder]

    def point_to_it(self) -> None:
        for each in self.files:
            each.arrived_at(str(self.delivery.place_of(str(each.key))), is_on_cluster=False)


async def not_yet_downloaded(storage: Storage, wanted: list[Wanted]) -> list[Wanted]:
    """Those that an earlier collection has brought are given by that location."""
    for destination in {each.destination for each in wanted if each.destination}:
        # Airflow opens a store once, and S3's by running an event loop. The download reports an error.
        with contextlib.suppress(HpcError):
            await asyncio.to_thread(storage.path, destination)
    brought: set[Wanted] = set()

    def look() -> None:
        with contextlib.suppress(Exception):
            for load in _loads(storage, earlier):
                if load.delivery.has_brought({str(each.key): each.size for each in load.files}):
                    load.point_to_it()
                    brought.update(load.members)

    if earlier := [each for each in wanted if each.destination and each.attempt.downloaded]:
        await asyncio.to_thread(look)
    return [each for each in wanted if each not in brought]


async def download(reader: Reader, storage: Storage, wanted: list[Wanted]) -> list[Wanted]:
    """A job's files appear together, once all have come. Returns those that could not, which fails no job."""
    loads: list[_Load] = []
    with _noted(reader, wanted):
        loads += _loads(storage, wanted)
    pending = {each: load for load in loads for each in load.members}

    def store(group: list[Wanted], found: dict[str, bytes]) -> None:
        for each in group:
            if len(data := found.get(each.path, b"")) < each.size or each.path not in found:
                each.fail_as_changed(gone=not data)
                pending[each].members.remove(each)
            elif not each.left.undelivered:
                with _noted(reader, [each]), _writing(pending[each].delivery, each) as file:
                    file.write(data[: each.size])

    def finish() -> None:
        for load in (load for load in loads if load.members and not load.members[0].left.undelivered):
            for each in load.members:
                load.delivery.renew(each.spec.path if each.spec else "")
                if each.listed and each.listed.is_folder:
                    load.delivery.add_folder(str(each.key), each.listed.mode or 0, each.listed.mtime_ns or 0)
            with _noted(reader, load.files[:1] or load.members[:1]):
                load.delivery.finish(failed=_has_failed(load.members[0]))
                load.point_to_it()

    try:
        files = [each for load in loads for each in load.files]
        for group in groups([each for each in files if each.size <= _SMALL]):
            await asyncio.to_thread(store, group, await reader.read(group))
        for each in files:
            if each.size > _SMALL and not each.left.undelivered:
                with _noted(reader, [each]), _writing(pending[each].delivery, each) as file:
                    await reader.files.copy(each.path, each.size, _writer(file))
        await asyncio.to_thread(finish)
    finally:
        for load in loads:
            load.delivery.discard()
    return [
        each for each in wanted if each.left.undelivered and not each.is_folder and each.key not in each.left.outputs
    ]


class Undelivered(HpcError):
    """The task fails, and its retry downloads again. ``files`` have all the values, with those files by location."""

    def __init__(self, message: str, files: Mapping[int, JobFiles]) -> None:
        super().__init__(message)
        self.files = files


def require_delivered(files: Mapping[int, JobFiles]) -> None:
    if problems := [left.undelivered for left in files.values() if left.undelivered]:
        others = f" So it is with {len(problems) - 1:,} more job(s)." if problems[1:] else ""
        raise Undelivered(f"{problems[0]}{others}", files)


def _loads(storage: Storage, wanted: list[Wanted]) -> Iterator[_Load]:
    by_job: dict[tuple[int, str], dict[str, Wanted]] = defaultdict(dict)
    for each in sorted(wanted, key=lambda each: each.path):
        by_job[each.attempt.job.slot, str(each.destination)][str(each.key)] = each
    for (_, destination), (first, *rest) in ((key, list(members.values())) for key, members in by_job.items()):
        job, token = first.attempt.job.name, first.attempt.submission.token
        delivery = Delivery(storage.path(destination), storage.sender, job, token, failed=_has_failed(first))
        yield _Load(delivery, [first, *rest])


def _has_failed(each: Wanted) -> bool:
    return each.attempt.outcome != COMPLETED or each.left.fault is not None or each.left.is_void


def _writing(delivery: Delivery, each: Wanted) -> contextlib.AbstractContextManager[IO[bytes]]:
    assert each.listed
    assert each.spec
    return delivery.writing(str(each.key), each.listed.mode, each.listed.mtime_ns, overwrites=each.spec.overwrite)


@contextlib.contextmanager
def _noted(reader: Reader, concerned: list[Wanted]) -> Iterator[None]:
    try:
        yield
    except (ClusterUnreachable, StageGone):
        raise
    except Exception as error:
        # Each object store has errors of its own.
        for each in concerned:
            source = shown(reader.files.locate(each.place or each.path))
            each.left.undelivered = (
                f"Could not download {source} to {each.destination}: {str(error).rstrip('.')}. "
                f"The job's files stay in {each.left.work_dir}."
            )


def _writer(file: IO[bytes]) -> Sink:
    async def write(chunk: bytes) -> None:
        await asyncio.to_thread(file.write, chunk)

    return write
