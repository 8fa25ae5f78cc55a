"""The jobs of a stage that has too many for Airflow. They are frozen piece by piece, and kept in the stage folder."""

import asyncio
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from pydantic import TypeAdapter

from airflow_hpc_provider._core.engine import secret_files
from airflow_hpc_provider._core.engine.packing import fitting
from airflow_hpc_provider._core.engine.roster import Roster
from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.defaults import MAX_JOBS, MAX_PACKED_JOBS
from airflow_hpc_provider._core.model.ledger import Ledger, Rules
from airflow_hpc_provider._core.model.manifest import FrozenJob, Request
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.sources.freeze import Part
from airflow_hpc_provider._core.sources.inputs import Inputs
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.staging.packs.definitions import Definitions, definition
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import HpcError, InvalidStage

_AT_ONCE = 10_000
_FILE = "manifest"
_KIND = TypeAdapter(tuple[Request, tuple[OutputSpec, ...]])


class LargeManifest(Mapping[int, FrozenJob]):
    """A line of text for each job, with tabs between its fields, none of which can hold one."""

    def __init__(self) -> None:
        self._lines: dict[int, bytes] = {}

    def __getitem__(self, slot: int) -> FrozenJob:
        digest, index, name, job_id, folder, kind = self._lines[slot].decode(errors="surrogateescape").split("\t")
        return FrozenJob(name, int(index), slot, digest, *_kind(kind), folder or None, job_id=job_id or None)

    def __iter__(self) -> Iterator[int]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)

    @classmethod
    async def of(cls, folder: SharedFolder, ledger: Ledger) -> Self:
        manifest = cls()
        rest, path = b"", f"{layout.root_of(ledger)}/{layout.revision_dir(str(ledger.revision))}/{_FILE}"
        async for chunk in folder.pieces_of(path):
            *lines, rest = (rest + chunk).split(b"\n")
            manifest._lines.update((int(slot), text) for slot, _, text in (line.partition(b" ") for line in lines))
        if len(manifest) != len(ledger.slots):
            raise HpcError(f"The stage's manifest, {path}, is damaged. Clear the task to start afresh.")
        return manifest


async def load(roster: Roster, scheduler: Scheduler) -> None:
    if roster.ledger.large and not roster.large and scheduler.shared_folder:
        roster.large = await LargeManifest.of(scheduler.shared_folder, roster.ledger)


async def jobs_of(declaration: Declaration, rules: Rules) -> Declaration | Iterator[object]:
    """A declaration with its jobs listed; or the jobs, if they are too many for that."""
    if declaration.jobs_from is None:
        return declaration
    given = await asyncio.to_thread(declaration.jobs_from) if callable(declaration.jobs_from) else None
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        raise InvalidStage("jobs_from must be a function that takes no arguments, and yields jobs.")
    jobs = iter(given)
    first: list[object] = await asyncio.to_thread(list, itertools.islice(jobs, MAX_JOBS + 1))
    return itertools.chain(first, jobs) if rules.pack and len(first) > MAX_JOBS else replace(declaration, jobs=first)


class Draft(Definitions):
    """Frozen jobs that wait on disk for their slots."""

    secrets: Sequence[str] = ()
    #: If it is a list, it gathers the jobs that have a ``first_digest``.
    renamed: list[FrozenJob] | None = None

    async def freeze(
        self, jobs: Iterable[object], declaration: Declaration, scheduler: Scheduler, storage: Storage, rules: Rules
    ) -> None:
        if scheduler.shared_folder is None or declaration.propose or rules.cleanup != "never":
            raise InvalidStage(
                f"A stage of over {MAX_JOBS:,} jobs keeps its manifest and results in the stage folder. So it needs "
                "one that its jobs share, and can have neither cleanup nor propose. Remove those, or split the stage."
            )
        jobs, inputs, count = iter(jobs), Inputs(storage), 0
        requests, names, ids = set[str](), set[str](), set[str]()
        with (self.folder / "draft").open("wb") as draft:
            while some := await asyncio.to_thread(list, itertools.islice(jobs, _AT_ONCE)):
                part = Part(count, MAX_PACKED_JOBS, inputs)
                frozen = await replace(declaration, jobs=some).frozen(scheduler, storage, rules, {}, part)
                if child := next((job for job in frozen if job.after), None):
                    raise InvalidStage(
                        f"Job {child.name!r} comes after another, which no job of a stage of over {MAX_JOBS:,} can. "
                        "Split the stage into tasks that come after each other."
                    )
                fitting.require_few(frozen, requests)
                _require_new(names, [job.name for job in frozen], "job name")
                _require_new(ids, [job.job_id for job in frozen if job.job_id], "job_id")
                self.secrets = secret_files.references(frozen, self.secrets)
                self.add_inputs(frozen)
                if self.renamed is not None:
                    self.renamed += (replace(job, payload=None) for job in frozen if job.first_digest)
                draft.writelines(_lines(frozen))
                count += len(frozen)

    def digests(self) -> Iterator[str]:
        with (self.folder / "draft").open("rb") as draft:
            yield from (line.partition(b"\t")[0].decode() for line in itertools.islice(draft, 0, None, 2))

    def finish(self, slots: Iterable[int]) -> LargeManifest:
        """``slots`` are those of the jobs in order."""
        manifest, path = LargeManifest(), self.folder / "draft"

        def definitions() -> Iterator[tuple[int, bytes]]:
            for slot, line, text in zip(slots, draft, draft, strict=False):
                manifest._lines[slot] = line[:-1]
                file.write(b"%d %s" % (slot, line))
                yield slot, text

        with path.open("rb") as draft, (self.folder / _FILE).open("wb") as file:
            self.add_lines(definitions())
        path.unlink()
        return manifest


def _lines(jobs: list[FrozenJob]) -> Iterator[bytes]:
    kinds: dict[object, str] = {}
    for job in jobs:
        if (key := (id(job.request), job.outputs)) not in kinds:
            kinds[key] = _KIND.dump_json((job.request, job.outputs), exclude_defaults=True).decode()
        fields = job.digest, str(job.index), job.name, job.job_id or "", job.working_dir or "", kinds[key]
        yield "\t".join(fields).encode(errors="surrogateescape") + b"\n"
        yield definition(job)


@functools.lru_cache(fitting.MOST_REQUESTS)
def _kind(text: str) -> tuple[Request, tuple[OutputSpec, ...]]:
    return _KIND.validate_json(text)


def _require_new(seen: set[str], values: list[str], what: str) -> None:
    if repeated := seen.intersection(values):
        raise InvalidStage(f"The {what} {min(repeated)!r} is used more than once. Give each job its own.")
    seen.update(values)
