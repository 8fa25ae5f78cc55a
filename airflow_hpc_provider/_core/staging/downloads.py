"""Brings the outputs that have a ``download_to`` from the cluster to their deliveries."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

from airflow_hpc_provider._core.model.faults import StageGone
from airflow_hpc_provider._core.model.observations import JobFiles
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider._core.staging.delivery import Survey, deliver
from airflow_hpc_provider._core.staging.download_target import DownloadTarget
from airflow_hpc_provider._core.staging.loads import Load, by_target
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.wanted import Reader, Wanted, groups, shown
from airflow_hpc_provider._core.transports.base import Sink
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# Files up to this size are fetched many at a time.
_SMALL = budget.MIB


async def not_yet_downloaded(storage: Storage, wanted: list[Wanted]) -> list[Wanted]:
    """Those that an earlier collection has brought are given by that location."""
    brought: set[Wanted] = set()
    earlier = (each for each in wanted if each.destination and each.attempt.downloaded)
    for destination, loads in by_target(earlier, DownloadTarget.setting):
        # The download reports an error.
        with contextlib.suppress(Exception):
            target, deliveries = await _target(storage, destination), [load.delivery(storage.sender) for load in loads]
            survey = await Survey.of(target, deliveries)
            for load, delivery in zip(loads, deliveries, strict=True):
                records = survey.near(delivery).values()
                known = {path for each in records if each.token == delivery.own.token for path in each.files}
                sizes = (survey.stamps.get(load.place_of(each).path, (None,))[0] == each.size for each in load.files)
                # The first releases kept no records.
                if all(sizes) and (not records or delivery.files.keys() <= known):
                    _point_to(target, load)
                    brought.update(load.members)
    return [each for each in wanted if each not in brought]


async def download(reader: Reader, storage: Storage, wanted: list[Wanted]) -> list[Wanted]:
    """A job's files appear together, once all have come. Returns those that could not, which fails no job."""
    targets: dict[DownloadTarget, list[Load]] = {}
    for destination, loads in by_target(wanted, DownloadTarget.setting):
        with _noted(reader, (load.members[0] for load in loads)):
            targets[await _target(storage, destination)] = loads
    moved: set[object] = set()
    try:
        await _write_drafts(reader, targets)
        for target, loads in targets.items():
            loads = [load for load in loads if load.members and not load.members[0].left.undelivered]
            deliveries = [load.delivery(storage.sender) for load in loads]
            with _noted(reader, map(_first_file, loads)):
                await deliver(target, deliveries)
                for load, delivery in zip(loads, deliveries, strict=True):
                    if delivery.problem:
                        _note(reader, _first_file(load), delivery.problem)
                    else:
                        _point_to(target, load)
                        moved.update(each.draft for each in delivery.files.values())
    finally:
        for target in targets:
            target.discard(moved)
    return [
        each for each in wanted if each.left.undelivered and not each.is_folder and each.key not in each.left.outputs
    ]


class Undelivered(HpcError):
    """The task fails, and its retry delivers again. ``files`` have all the values, with those files by location."""

    def __init__(self, message: str, files: Mapping[int, JobFiles]) -> None:
        super().__init__(message)
        self.files = files


def require_delivered(files: Mapping[int, JobFiles]) -> None:
    if problems := [left.undelivered for left in files.values() if left.undelivered]:
        others = f" So it is with {len(problems) - 1:,} more job(s)." if problems[1:] else ""
        raise Undelivered(f"{problems[0]}{others}", files)


async def _target(storage: Storage, destination: str) -> DownloadTarget:
    # Airflow opens S3 by running an event loop.
    return DownloadTarget(await asyncio.to_thread(storage.path, destination))


async def _write_drafts(reader: Reader, targets: Mapping[DownloadTarget, list[Load]]) -> None:
    pending = {each: (target, load) for target, loads in targets.items() for load in loads for each in load.files}

    def writing(each: Wanted) -> contextlib.AbstractContextManager[IO[bytes]]:
        assert each.listed
        target, load = pending[each]
        load.drafts[each] = target.new_draft()
        return target.writing(load.drafts[each], each.listed.mode, each.listed.mtime_ns)

    def store(group: list[Wanted], found: dict[str, bytes]) -> None:
        for each in group:
            if len(data := found.get(each.path, b"")) < each.size or each.path not in found:
                each.fail_as_changed(gone=not data)
                pending[each][1].members.remove(each)
            elif not each.left.undelivered:
                with _noted(reader, [each]), writing(each) as file:
                    file.write(data[: each.size])

    for group in groups([each for each in pending if each.size <= _SMALL]):
        await asyncio.to_thread(store, group, await reader.read(group))
    for each in pending:
        if each.size > _SMALL and not each.left.undelivered:
            with _noted(reader, [each]), writing(each) as file:
                await reader.files.copy(each.path, each.size, _writer(file))


def _point_to(target: DownloadTarget, load: Load) -> None:
    for each in load.files:
        each.arrived_at(target.locate(load.place_of(each).path), is_on_cluster=False)


def _first_file(load: Load) -> Wanted:
    return (load.files or load.members)[0]


@contextlib.contextmanager
def _noted(reader: Reader, concerned: Iterable[Wanted]) -> Iterator[None]:
    try:
        yield
    except (ClusterUnreachable, StageGone):
        raise
    except Exception as error:
        # Each object store has errors of its own.
        for each in concerned:
            _note(reader, each, str(error))


def _note(reader: Reader, each: Wanted, problem: str) -> None:
    each.leave_undelivered(f"download {shown(reader.files.locate(each.place or each.path))}", each.destination, problem)


def _writer(file: IO[bytes]) -> Sink:
    async def write(chunk: bytes) -> None:
        await asyncio.to_thread(file.write, chunk)

    return write
