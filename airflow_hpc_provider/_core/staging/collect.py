"""Gathers what a stage's jobs left in its folder, in a few reads however many they are."""

import asyncio
import functools
import posixpath
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.secrets import Blindfold, Mask
from airflow_hpc_provider._core.model.specs import XCOM_RESERVED_KEYS
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.model.whereabouts import Place, Written
from airflow_hpc_provider._core.staging import budget, downloads, formats, layout, pickled_values, provenance, records
from airflow_hpc_provider._core.staging.files import Files, Read
from airflow_hpc_provider._core.staging.publishing import Publisher
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.storage import NO_STORAGE, Storage
from airflow_hpc_provider._core.staging.text import Unusable, as_log, as_tail
from airflow_hpc_provider._core.staging.wanted import Reader, Wanted, groups, read_limit, shown
from airflow_hpc_provider._core.transports.base import Transport

_OBJECTIVES_LIMIT = (
    f"the limit is {show_size(budget.OBJECTIVES_EACH)}. Write the bulk to a file, and list that in outputs"
)
# Bytes of outputs that a preview reads, since it may run in a triggerer. YAML is slow, and counts tenfold.
_PREVIEWED = 2 * budget.MIB


async def collect(
    files: Files,
    attempts: Sequence[Attempt],
    storage: Storage,
    grace: float,
    encoding: str | None,
    mask: Mask | None = None,
    cluster: Transport | None = None,
) -> dict[int, JobFiles]:
    """By slot. What a shared file system shows late is awaited for ``grace`` seconds in all.

    Outputs are published only if the ``cluster`` is given that has the ``files``.
    """
    collector = _Collector(files, storage, grace, encoding, mask)
    return await collector.run(attempts, None if storage is NO_STORAGE else cluster)


class _Collector:
    def __init__(self, files: Files, storage: Storage, grace: float, encoding: str | None, mask: Mask | None) -> None:
        self._files = files
        self._storage = storage
        self._reader = Reader(files, grace)
        self._encoding = encoding
        self._mask = mask
        self._read: list[tuple[Attempt, JobFiles]] = []
        self._by_location: list[Wanted] = []
        self._objectives = budget.Allowance[Wanted](budget.OBJECTIVES_EACH, budget.OBJECTIVES_IN_ALL)
        self._inline = budget.Allowance[Wanted](budget.INLINE_EACH, budget.INLINE_IN_ALL)

    async def run(self, attempts: Sequence[Attempt], cluster: Transport | None) -> dict[int, JobFiles]:
        tails = {
            (each.job.slot, stream): layout.log(each.job.slot, each.submission.attempt, stream)
            for each in attempts
            for stream in ("stdout", "stderr")
        }
        limits = budget.tail_limits(attempts)
        found = await self._files.read(
            [
                *map(_record_request, attempts),
                *(Read(layout.changed_mark(each.job.slot), 1) for each in attempts if each.job.taken),
                *(Read(path, limits[slot], tail=True) for (slot, _), path in tails.items() if slot in limits),
            ]
        )
        written = records.parse_all(found)
        while late := [each for each in attempts if each.outcome == COMPLETED and _key(each) not in written]:
            if not await self._reader.wait():
                break
            written.update(records.parse_all(await self._files.read(map(_record_request, late))))

        result = {}
        wanted: list[Wanted] = []
        for each in attempts:
            slot = each.job.slot
            left = result[slot] = JobFiles(work_dir=each.job.working_dir or self._files.locate(layout.work_dir(slot)))
            if (out := found.get(tails[slot, "stdout"])) is not None:
                left.stdout = as_tail(out, limits[slot], self._encoding, self._mask)
            if (err := found.get(tails[slot, "stderr"])) is not None:
                left.stderr = as_tail(err, limits[slot], self._encoding, self._mask)
            if record := written.get(_key(each)):
                wanted += self._take_record(each, record, left)
                if not record.code and slot in limits:
                    # Those that were empty have been removed.
                    left.stdout, left.stderr = left.stdout or "", left.stderr or ""
            elif each.outcome == COMPLETED:
                left.fault, left.message, left.may_be_late = "lost", "its exit record has been deleted", True
        self._read = [(each, result[each.job.slot]) for each in attempts]
        exposed = {e for e in wanted if e.path.startswith("/") or layout.changed_mark(e.attempt.job.slot) in found}
        publisher = Publisher(self._reader, self._storage.sender)
        if cluster:
            await publisher.look(cluster, wanted)
        wanted = await downloads.not_yet_downloaded(self._storage, wanted)
        files = [each for each in wanted if not each.is_folder]
        due = dict.fromkeys([*files, *publisher.pending])
        unread = [each for each in due if each in exposed and each not in publisher.in_place]
        changed = await provenance.drop_changed(self._reader, unread)
        for file in unread:
            file.note_place(self._files)
        await publisher.check(changed)
        await self._fetch([each for each in files if each not in changed], [each for each in wanted if each.is_folder])
        await pickled_values.locate(self._reader, self._read)
        self._point_to(await publisher.publish(self._read))
        return result

    def _point_to(self, published: dict[Wanted, str]) -> None:
        """Gives published files their new locations. A file that is given only by its old one pins the stage folder."""
        places = {(each.attempt.job.slot, each.key): location for each, location in published.items()}
        for each, location in published.items():
            each.left.written[str(each.key)].move_to(Place(location, True, True))
            if each.key in each.left.origins:
                each.left.origins[each.key]["location"] = location
        for each in self._by_location:
            if each.spec and (place := places.get((each.attempt.job.slot, each.key))):
                each.left.outputs[str(each.key)] = {"location": place, "size": each.size}
            else:
                each.left.pinned |= each.is_inside or not (each.place or each.path).startswith("/")

    def _take_record(self, attempt: Attempt, record: Record, left: JobFiles) -> Iterator[Wanted]:
        job = attempt.job
        folder = record.work_dir or layout.work_dir(job.slot)
        left.return_code, left.cpu_seconds = record.code, round(record.cpu_seconds, 3)
        left.started_at, left.ended_at, left.nodes = record.started_at, record.ended_at, record.nodes
        left.work_dir = None if folder == records.REMOVED else shown(self._files.locate(folder))
        if record.timed_out:
            left.message = "ran for longer than policy.timeout_sec"
        elif record.terminated and attempt.outcome == "cancelled":
            left.message = "was told to stop (SIGTERM) before it had finished"
        if record.notes:
            provenance.explain(attempt, record, left)
        for part, run, size in record.objectives:
            path = layout.objectives(job.slot, attempt.submission.attempt, run, part)
            yield Wanted(attempt, left, path, size, part)
        if record.outputs is None:
            if attempt.outcome == COMPLETED:
                left.fault = "bad_output"
                left.message = f"has too many output files for a list of {show_size(records.WHOLE)}; archive them"
            return
        matched = {file.spec for file in record.outputs if not file.is_folder}
        if attempt.outcome == "missing_output" and job.outputs:
            missing = [spec.path for at, spec in enumerate(job.outputs) if spec.required and at not in matched]
            left.message = f"did not write the required output {', '.join(map(repr, missing))}"
        filled = {posixpath.dirname(file.path) for file in record.outputs}
        for file in record.outputs:
            if file.spec < len(job.outputs) and not job.outputs[file.spec].temporary:
                path = posixpath.join(folder, file.path)
                each = Wanted(attempt, left, path, file.size, shown(file.path), job.outputs[file.spec], file)
                if file.mode is not None and file.mtime_ns is not None:
                    self._files.settle(path, file.mode, file.mtime_ns, is_folder=file.is_folder)
                if each.key in XCOM_RESERVED_KEYS:
                    each.fail("bad_output", "has a name that XCom keeps for itself; rename it")
                elif self._is_named_after_a_secret(each):
                    each.key = job.outputs[file.spec].path
                    each.fail("bad_output", "matches a file whose name holds a secret; rename it")
                else:
                    if not file.is_folder:
                        each.note_place(self._files)
                    elif file.path != "." and file.path not in filled:
                        left.written[f"{each.key}/"] = Written(0, file.mode, file.mtime_ns, None)
                    yield each

    def _is_named_after_a_secret(self, each: Wanted) -> bool:
        """Whether the job has put a secret in the file's name. Unknown secrets hide no name, or all would be hidden."""
        mask, name = self._mask, str(each.key)
        if not mask or isinstance(mask, Blindfold) or not each.spec:
            return False
        return mask.is_in(name) and not mask.is_in(each.spec.path)

    async def _fetch(self, wanted: list[Wanted], folders: list[Wanted]) -> None:
        def fitting(files: Iterable[Wanted], one: int, in_all: int) -> set[Wanted]:
            return budget.fitting(((each, each.size) for each in files), one, in_all)

        if self._storage is NO_STORAGE:
            costs = ((each, each.size * (10 if each.spec.format == "yaml" else 1)) for each in wanted if each.spec)
            cheap = budget.fitting(costs, _PREVIEWED, _PREVIEWED)
            wanted = [each for each in wanted if not each.spec or each in cheap]
        objectives = (each for each in wanted if not each.spec)
        inline = (each for each in wanted if each.spec and not each.destination)
        # All objectives are read, though not all may be kept, so that no verdict depends on the other jobs.
        room = budget.OBJECTIVES_IN_ALL if self._storage is NO_STORAGE else sys.maxsize
        small = fitting(objectives, budget.OBJECTIVES_EACH, room)
        small |= fitting(inline, budget.INLINE_EACH, budget.INLINE_IN_ALL)
        for group in groups([each for each in wanted if each in small]):
            await self._fetch_small(group)
        rest = [each for each in wanted if each not in small]
        for each in rest:
            if not each.spec and each.size > budget.OBJECTIVES_EACH:
                each.fail("bad_output", f"is too large for XCom at {show_size(each.size)}: {_OBJECTIVES_LIMIT}")
            elif not each.destination:
                self._give_way(each)
        await self._check([each for each in rest if each.spec and each.spec.format])
        # Every verdict on the files' content is in before one of them is downloaded.
        folders = [each for each in folders if each.destination and self._storage is not NO_STORAGE]
        if outgoing := [each for each in rest if each.destination] + folders:
            provenance.void_descendants(self._read)
            for each in await downloads.download(self._reader, self._storage, outgoing):
                self._leave(each)

    async def _check(self, files: list[Wanted]) -> None:
        """Fail the jobs whose files, which are given by location, do not keep to their formats."""
        files = [each for each in files if each.attempt.outcome == COMPLETED and not each.left.fault]
        costs = ((each, each.size * (budget.YAML_WEIGHT if each.format == "yaml" else 1)) for each in files)
        chosen = budget.fitting(costs, budget.CHECKED_EACH, budget.CHECKED_IN_ALL)
        unchecked = set(files) - chosen
        for group in groups([each for each in files if each in chosen]):
            found = await self._reader.read(group)
            for each in group:
                if len(data := found.get(each.path, b"")) != each.size:
                    each.remark("changed after the job had ended, and its format was not checked")
                    continue
                arguments = data, str(each.format), budget.CHECKED_EACH, self._encoding_of(each), self._mask
                try:
                    await asyncio.to_thread(formats.check, *arguments)
                except budget.TooLarge:
                    unchecked.add(each)
                except Unusable as problem:
                    each.fail("bad_output", str(problem))
        for each in files:
            if each in unchecked:
                each.remark(f"was not checked as {str(each.format).upper()}: it is beyond the limits on that")

    def _encoding_of(self, each: Wanted) -> str | None:
        return (each.spec and each.spec.encoding) or self._encoding

    async def _fetch_small(self, group: list[Wanted]) -> None:
        found = await self._reader.read(group)
        for each in sorted(group, key=lambda each: each.path):
            data = found.get(each.path, b"")
            if not each.size <= len(data) < read_limit(each.size):
                self._changed(each, gone=not data)
            else:
                await self._take(each, data)

    def _changed(self, each: Wanted, *, gone: bool) -> None:
        """What was read may be a part of the file, which must not pass for the whole."""
        if each.spec and not gone:
            self._leave(each)
        if gone or each.format:
            each.fail_as_changed(gone=gone)

    async def _take(self, each: Wanted, data: bytes) -> None:
        left, spec, allowance = each.left, each.spec, self._inline if each.spec else self._objectives
        if not spec and not data.strip():
            each.remark("is empty, so it gave no objectives")
            return
        try:
            # The function runner reports a value that it could not write in this way.
            if not spec and data.startswith(b"!"):
                said = as_log(data[1:])
                said = (self._mask.text(said) or "") if self._mask else said
                raise Unusable(f"was not written: {said[:1500]}")
            encoding = self._encoding_of(each)
            parse = functools.partial(formats.parse, data, each.format, allowance.each, encoding, self._mask)
            parsed = await asyncio.to_thread(parse) if each.format == "yaml" else parse()
        except formats.Withheld:
            self._withhold(each)
            return
        except budget.TooLarge:
            if spec:
                self._leave(each)
            else:
                each.fail("bad_output", f"is too large for XCom once it is parsed: {_OBJECTIVES_LIMIT}")
            return
        except Unusable as problem:
            if spec:
                self._leave(each)
            if not spec or spec.format or spec.encoding:
                each.fail("bad_output", str(problem))
            return
        if spec:
            left.outputs[str(each.key)] = parsed.value
            text = parsed.value.encode(errors="replace") if isinstance(parsed.value, str) else b""
            left.written[str(each.key)].is_recoded = len(text) == len(data) and text != data
        else:
            _set_objectives(each, parsed.value)
        grown = {"parsed": parsed.size} if parsed.size > each.size else {}
        left.origins[each.key if spec else None] = self._origin(each) | grown
        if largest := allowance.admit(each, parsed.size):
            self._give_way(largest)

    def _withhold(self, each: Wanted) -> None:
        unknown = isinstance(self._mask, Blindfold)
        why = "may hold a secret that cannot be looked up" if unknown else "holds a secret"
        each.remark(f"{why}, and is given by its location")
        self._leave(each)

    def _give_way(self, each: Wanted) -> None:
        each.left.origins.pop(each.key if each.spec else None, None)
        if not each.spec:
            each.remark(budget.BEYOND_THE_STAGE)
            each.left.gave_way = each.key is None
        self._leave(each)

    def _leave(self, each: Wanted) -> None:
        if each.spec:
            each.left.outputs[str(each.key)] = self._origin(each)
        else:
            _set_objectives(each, self._origin(each))
            each.left.withheld = True
        self._by_location.append(each)

    def _origin(self, each: Wanted) -> dict[str, Any]:
        return {"location": shown(self._files.locate(each.place or each.path)), "size": each.size}


def _set_objectives(each: Wanted, value: Any) -> None:
    each.left.objectives = value if each.key is None else {**(each.left.objectives or {}), each.key: value}


def _key(attempt: Attempt) -> tuple[str, int]:
    return attempt.submission.token, attempt.element


def _record_request(attempt: Attempt) -> Read:
    return records.request(
        layout.token_dir(attempt.submission.token), attempt.element, len(attempt.submission.slots), records.WHOLE
    )
