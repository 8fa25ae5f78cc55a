"""The files that exit records speak of, and how they are read."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.model.whereabouts import Place, Written
from airflow_hpc_provider._core.staging import budget
from airflow_hpc_provider._core.staging.files import Files, Read, RemoteFiles
from airflow_hpc_provider._core.staging.records import OutputFile

_READ_AT_ONCE = 16 * budget.MIB
_MOST_REMARKS = 5


@dataclass(eq=False, slots=True)
class Wanted:
    """An output if it has a ``spec``, and otherwise objectives."""

    attempt: Attempt
    left: JobFiles
    #: Where it is read.
    path: str
    size: int
    key: str | None
    spec: OutputSpec | None = None
    listed: OutputFile | None = None
    #: Where a user is sent for it, if that is elsewhere; and whether that leads into the stage folder.
    place: str | None = None
    is_inside: bool = False

    @property
    def destination(self) -> str | None:
        return self.spec.download_to if self.spec else None

    @property
    def format(self) -> str | None:
        return self.spec.format if self.spec else "json"

    @property
    def title(self) -> str:
        return f"output {self.key!r}" if self.spec else "the objectives file"

    @property
    def is_folder(self) -> bool:
        return bool(self.listed and self.listed.is_folder)

    def note_place(self, files: Files) -> None:
        """Say where an output is, and where its job's own copy is."""
        if self.listed:
            found, is_remote = self.place or self.path, isinstance(files, RemoteFiles)
            place = Place(shown(files.locate(found)), is_remote, found.startswith("/") and not self.is_inside)
            copy = None if found == self.path else Place(shown(files.locate(self.path)), is_remote, False)
            self.left.written[str(self.key)] = Written(self.size, self.listed.mode, self.listed.mtime_ns, place, copy)

    def arrived_at(self, location: str, *, is_on_cluster: bool) -> None:
        """It has been delivered there, and is given by that location."""
        self.left.outputs[str(self.key)] = {"location": location, "size": self.size}
        self.left.written[str(self.key)].move_to(Place(location, is_on_cluster, True))

    def fail(self, reason: str, problem: str) -> None:
        # What a failed job wrote is a bonus, and must not hide why it failed.
        if self.attempt.outcome == COMPLETED and self.left.fault is None:
            self.left.fault, self.left.message = reason, f"{self.title} {problem}"

    def fail_as_changed(self, *, gone: bool) -> None:
        self.left.may_be_late |= self.left.fault is None
        if not gone:
            self.fail("bad_output", "changed after the job had ended; do other jobs write the same file?")
        elif not self.spec or self.spec.required:
            self.fail("missing_output", "was written, but cannot be read any more")

    def leave_undelivered(self, action: str, target: str | None, problem: str) -> None:
        self.left.undelivered = (
            f"Could not {action} to {target}: {problem.rstrip('.')}. The job's files stay in {self.left.work_dir}."
        )

    def remark(self, fact: str) -> None:
        if len(self.left.remarks) < _MOST_REMARKS:
            self.left.remarks.append(f"{self.title} {fact}")


class Reader:
    """What a shared file system shows late is awaited for ``patience`` seconds in all."""

    def __init__(self, files: Files, patience: float) -> None:
        self.files, self._patience = files, patience

    async def wait(self) -> bool:
        if self._patience <= 0:
            return False
        began = time.monotonic()
        await asyncio.sleep(min(2, self._patience))
        self._patience -= time.monotonic() - began
        return True

    async def read(self, group: list[Wanted]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        unread = group
        while unread:
            found |= await self.files.read({Read(each.path, read_limit(each.size)) for each in unread})
            late = [each for each in unread if len(found.get(each.path, b"")) < each.size]
            unread = late if any(each.attempt.outcome == COMPLETED for each in late) and await self.wait() else []
        return found


def read_limit(size: int) -> int:
    """Rounded up so that few commands cover all sizes, and bounded in case a file has grown."""
    return max(4096, 1 << size.bit_length())


def groups(wanted: list[Wanted]) -> Iterator[list[Wanted]]:
    """As many as are read at once."""
    group: list[Wanted] = []
    size = 0
    for each in wanted:
        group.append(each)
        size += each.size
        if size >= _READ_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def shown(path: str) -> str:
    """A file's name need not be UTF-8, but XCom's text must."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")
