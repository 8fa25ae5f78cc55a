"""Puts jobs' outputs into a ``download_to`` or a ``publish_to``, and damages nothing that is there.

The target has records of who delivered what, each kept under a path that holds its files. A job writes its own, then
reads those at and above its files, and goes on only if none has them. That needs no lock, which an object store could
not give. Each step is taken for all jobs at once, since it may cost a round trip.
"""

import asyncio
import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, Field, ValidationError

from airflow_hpc_provider._core.model import globs
from airflow_hpc_provider._core.model.manifest import digest_of
from airflow_hpc_provider._core.staging.destinations import Destination

_TRIES = 8

#: A file's size and time, which change if somebody edits it.
Stamp = tuple[int, int | None]
#: The path under which a record is kept, and its name.
Key = tuple[str, str]


class Record(BaseModel):
    #: The DAG, task and job; for a hook, the stage's name and the job's.
    owner: list[str]
    run_id: str | None = None
    map_index: int | None = None
    #: The submission that made the files, and how each was when it arrived.
    token: str = ""
    files: dict[str, Stamp] = Field(default_factory=dict)
    folders: list[str] = Field(default_factory=list)
    #: Those that it is about to put in place.
    coming: list[str] = Field(default_factory=list)

    def is_same_job(self, other: "Record") -> bool:
        return self.owner == other.owner and (self.run_id != other.run_id or self.map_index == other.map_index)

    @property
    def title(self) -> str:
        *where, job = self.owner
        index = f" (map index {self.map_index})" if (self.map_index or 0) >= 0 and self.map_index is not None else ""
        return f"job {job!r} of {'task' if len(where) > 1 else 'stage'} {'.'.join(where)!r}{index}"


class Arrival(NamedTuple):
    place: Destination
    overwrites: bool
    #: The whole file, out of sight in the target. None if it is in its place already.
    draft: Any = None


class Folder(NamedTuple):
    place: Destination
    mode: int
    mtime_ns: int


class Changes(NamedTuple):
    """What one job's delivery does to the target, in this order. A file where a folder must be is backed up."""

    removed: list[str]
    #: Folders, the innermost first, that go if they are empty.
    emptied: list[str]
    #: Files that get a backup before they are replaced, unless the draft is the same.
    backed_up: set[str]
    drafts: dict[str, Any]
    folders: list[Folder]


class Target(Protocol):
    """Paths are relative to it."""

    #: What an output calls it.
    setting: str

    def locate(self, path: str) -> str: ...

    async def read(self, anchors: Collection[str]) -> Mapping[Key, bytes]:
        """The records that are kept under these paths, among which are all the folders above each."""

    async def write(self, records: Mapping[Key, bytes | None]) -> None:
        """Each appears whole. None removes one."""

    async def stamps(self, paths: Collection[str]) -> Mapping[str, Stamp]:
        """Of those that are there."""

    async def apply(self, changes: Sequence[Changes]) -> Sequence[str | None]:
        """For each, why it could not be done."""


class Delivery:
    """Of one job's files to one target."""

    def __init__(self, sender: Mapping[str, Any], job: str, token: str) -> None:
        where = [sender["dag_id"], sender["task_id"]] if "dag_id" in sender else [sender.get("stage_name", "")]
        self.own = Record(
            owner=[*where, job], run_id=sender.get("run_id"), map_index=sender.get("map_index"), token=token
        )
        self.name = f"by-{digest_of(self.own.owner, self.own.run_id, self.own.map_index)}.json"
        self.files: dict[str, Arrival] = {}
        self.folders: dict[str, Folder] = {}
        #: Why its files have not arrived.
        self.problem: str | None = None

    def places(self) -> Iterator[Destination]:
        yield from (each.place for each in self.files.values())
        yield from (each.place for each in self.folders.values())

    def surroundings(self) -> set[str]:
        return {each for place in self.places() for each in (place.path, *globs.above(place.path))}


@dataclass
class Survey:
    """What a target holds around some deliveries."""

    target: Target
    records: dict[str, dict[str, Record]] = field(default_factory=lambda: defaultdict(dict))
    stamps: Mapping[str, Stamp] = field(default_factory=dict)

    @classmethod
    async def of(cls, target: Target, deliveries: Sequence[Delivery], *, with_stamps: bool = True) -> "Survey":
        survey, paths = cls(target), {path for each in deliveries for path in each.surroundings()}
        for (anchor, name), text in (await target.read(paths)).items():
            # A record that cannot be read has been edited, and its files count as nobody's.
            with contextlib.suppress(ValidationError):
                survey.records[anchor][name] = Record.model_validate_json(text)
        if with_stamps:
            known = (path for each in deliveries for record in survey.own(each).values() for path in record.files)
            survey.stamps = await target.stamps(paths.union(known))
        return survey

    def near(self, delivery: Delivery) -> dict[Key, Record]:
        anchors = sorted(delivery.surroundings() & self.records.keys())
        return {(anchor, name): record for anchor in anchors for name, record in self.records[anchor].items()}

    def own(self, delivery: Delivery) -> dict[Key, Record]:
        return {key: each for key, each in self.near(delivery).items() if delivery.own.is_same_job(each)}

    def rival(self, delivery: Delivery, *, coming: bool = False) -> str | None:
        """Says which other job has one of its paths or, with ``coming``, is about to."""
        wanted = {path for path, arrival in delivery.files.items() if not arrival.overwrites}
        above = {folder for path in wanted for folder in globs.above(path)}
        for other in (each for each in self.near(delivery).values() if not delivery.own.is_same_job(each)):
            taken = wanted.intersection(other.coming) if coming else set()
            for path in other.files.keys() & wanted | other.files.keys() & above:
                if path in self.stamps and (path in wanted or self.stamps[path] == other.files[path]):
                    taken.add(path)
            if taken:
                return (
                    f"{self.target.locate(min(taken))} belongs to {other.title}. Give the jobs different names, or "
                    f'another {self.target.setting} or save_as; or, to replace that file, give the output "overwrite": '
                    "True"
                )
        return None


async def deliver(target: Target, deliveries: Sequence[Delivery]) -> None:
    """Afterwards each has arrived, or has a ``problem``. Two that come at the same moment both step back."""
    _refuse_second_comers(target, deliveries)
    waiting = [each for each in deliveries if not each.problem]
    for turn in itertools.count(1):
        if not waiting:
            return
        before = await Survey.of(target, waiting, with_stamps=False)
        await _write(target, {key: record for each in waiting for key, record in _claims(each, before).items()})
        survey = await Survey.of(target, waiting)
        for each in waiting:
            each.problem = survey.rival(each, coming=True)
        await _write(target, _withdrawn(waiting, survey))
        await _put_in_place([each for each in waiting if not each.problem], survey)
        waiting = [e for e in waiting if turn < _TRIES and survey.rival(e, coming=True) and not survey.rival(e)]
        await asyncio.sleep(random.uniform(0, 0.02 * 2**turn) if waiting else 0)


def _refuse_second_comers(target: Target, deliveries: Sequence[Delivery]) -> None:
    first: dict[str, Delivery] = {}
    for each in (each for each in deliveries if not each.problem):
        if path := min(each.files.keys() & first.keys(), default=None):
            each.problem = (
                f"{target.locate(path)} is where {first[path].own.title} has a file too. Put {{job}} in save_as"
            )
        else:
            first |= dict.fromkeys(each.files, each)


def _claims(delivery: Delivery, survey: Survey) -> dict[Key, Record]:
    claims: dict[Key, Record] = {}
    for path, arrival in delivery.files.items():
        if (key := (arrival.place.anchor, delivery.name)) not in claims:
            claims[key] = survey.records[key[0]].get(key[1], delivery.own).model_copy(update={"coming": []})
        claims[key].coming.append(path)
    return claims


def _withdrawn(deliveries: Sequence[Delivery], survey: Survey) -> dict[Key, Record]:
    """The records of those that have a problem, without their claims."""
    claims = (_claims(each, survey) for each in deliveries if each.problem)
    return {key: record.model_copy(update={"coming": []}) for some in claims for key, record in some.items()}


async def _put_in_place(deliveries: Sequence[Delivery], survey: Survey) -> None:
    if not deliveries:
        return
    target = survey.target
    for each, problem in zip(deliveries, await target.apply([_changes(e, survey) for e in deliveries]), strict=True):
        each.problem = problem
    arrived = [each for each in deliveries if not each.problem]
    stamps = await target.stamps([path for each in arrived for path in each.files])
    records = _withdrawn(deliveries, survey)
    for each in arrived:
        records |= _records_after(each, survey, stamps)
    await _write(target, records)


def _outdated(delivery: Delivery, survey: Survey) -> tuple[dict[str, Stamp], set[str]]:
    """The files and folders that it has delivered before, inside a folder output that no longer has them."""
    renewed, own = {place.root for place in delivery.places()}, survey.own(delivery).values()

    def is_gone(path: str) -> bool:
        return path not in delivery.files and not renewed.isdisjoint([path, *globs.above(path)])

    files = {path: stamp for each in own for path, stamp in each.files.items() if is_gone(path)}
    folders = {path for each in own for path in each.folders if path in delivery.files or is_gone(path)}
    return files, folders - delivery.folders.keys()


def _changes(delivery: Delivery, survey: Survey) -> Changes:
    (files, folders), own, stamps = _outdated(delivery, survey), survey.own(delivery), survey.stamps
    known = {path: stamp for each in own.values() for path, stamp in each.files.items()}
    theirs = {path for key, each in survey.near(delivery).items() if key not in own for path in each.files}
    drafts = {path: arrival.draft for path, arrival in delivery.files.items() if arrival.draft is not None}
    strange = (path for path in drafts if path in stamps and stamps[path] != known.get(path))
    return Changes(
        removed=[path for path, stamp in files.items() if stamp == stamps.get(path)],
        emptied=sorted(folders, reverse=True),
        backed_up={path for path in strange if not (path in theirs and delivery.files[path].overwrites)},
        drafts=drafts,
        folders=[delivery.folders[path] for path in sorted(delivery.folders, reverse=True) if path != "."],
    )


def _records_after(delivery: Delivery, survey: Survey, stamps: Mapping[str, Stamp]) -> dict[Key, Record]:
    """Those that change. The job's earlier ones go into its present ones, and others lose what it has replaced."""
    files, folders = _outdated(delivery, survey)
    records: dict[Key, Record] = {}

    def own(anchor: str) -> Record:
        if (key := (anchor, delivery.name)) not in records:
            records[key] = delivery.own.model_copy(update={"files": {}, "folders": []})
        return records[key]

    for (anchor, name), record in survey.near(delivery).items():
        kept = {path: stamp for path, stamp in record.files.items() if path not in delivery.files}
        if delivery.own.is_same_job(record):
            own(anchor).files |= {path: stamp for path, stamp in kept.items() if path not in files}
            own(anchor).folders += sorted(set(record.folders) - folders - delivery.folders.keys())
            records.setdefault((anchor, name), Record(owner=record.owner))
        elif len(kept) < len(record.files):
            record.files, records[anchor, name] = kept, record
    for path, arrival in delivery.files.items():
        own(arrival.place.anchor).files[path] = stamps.get(path, (0, None))
    for path, folder in delivery.folders.items():
        own(folder.place.anchor).folders.append(path)
    return records


async def _write(target: Target, records: Mapping[Key, Record]) -> None:
    def text(record: Record) -> bytes | None:
        is_needed = record.files or record.folders or record.coming
        return record.model_dump_json(exclude_defaults=True).encode() if is_needed else None

    if records:
        await target.write({key: text(record) for key, record in records.items()})
