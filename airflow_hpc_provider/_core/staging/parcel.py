"""Staging where no file system is shared: a stage folder for one job goes out with it, and its results come back.

``bash run.sh`` runs the job, from anywhere, and exits with its code. Of the folder, only ``homeward`` need come
back. ``ReturnedFiles`` puts those files together as a stage folder that ``collect`` can read.
"""

import asyncio
import contextlib
import io
import os
import time
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef, revision_of
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging import contents, layout, records
from airflow_hpc_provider._core.staging.bundles import LARGE, Entry
from airflow_hpc_provider._core.staging.files import Read, Status
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.storage import CHUNK, Storage
from airflow_hpc_provider._core.transports.base import Sink
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import HpcError

LAUNCHER = "run.sh"
#: One line, written once the results are whole: all that is needed to tell how the job ended.
VERDICT = "verdict.txt"
RESULTS = "results"


def entries(
    stage: StageRef, submission: SubmissionRef, job: FrozenJob, timeout: float | None, header: str = ""
) -> list[Entry]:
    """For a submission of this one job. ``header`` is shell text to run first. Images are the service's business."""
    revision = revision_of(stage, submission)
    script = f"{layout.revision_dir(revision)}/sealed.sh"
    files = list(contents.revision_entries(revision, [job], containers=False))
    words = [script, submission.token, str(job.slot), str(submission.attempt)]
    lines = header.strip().splitlines()
    launcher = [
        lines.pop(0) if lines and lines[0].startswith("#!") else "#!/bin/bash",
        'hpc_sealed=$(cd "$(dirname "$0")" && pwd) || exit 1',
        *lines,
        f'exec bash "$hpc_sealed"/{join(words)}',
    ]
    return [
        Entry(LAUNCHER, "".join(f"{line}\n" for line in launcher).encode()),
        Entry(script, contents.remote_file("sealed.sh")),
        Entry(layout.plan(submission.token), contents.plan([job.slot], submission, timeout)),
        *files,
    ]


async def write_zip(target: IO[bytes], files: Iterable[Entry], storage: Storage) -> None:
    """Inputs are streamed, so ``target`` should be a file on disk."""
    with zipfile.ZipFile(target, "w") as archive:
        for entry in files:
            member = zipfile.ZipInfo(entry.path, time.localtime()[:6])
            member.file_size, member.external_attr = entry.size, 0o100644 << 16
            member.compress_type = zipfile.ZIP_DEFLATED if entry.size < LARGE else zipfile.ZIP_STORED
            with archive.open(member, "w") as writer:
                async for chunk in entry.chunks(storage):
                    if len(chunk) < CHUNK:
                        writer.write(chunk)
                    else:
                        await asyncio.to_thread(writer.write, chunk)


def logs(slot: int, attempt: int) -> list[str]:
    """Standard output and error. They grow while the job runs."""
    return [layout.log(slot, attempt, stream) for stream in ("stdout", "stderr")]


def homeward(slot: int, attempt: int) -> list[str]:
    """The folder and the files that must come back."""
    return [RESULTS, VERDICT, *logs(slot, attempt)]


def parse_verdict(data: bytes) -> Record | None:
    """The record that ``VERDICT``, or the record itself, begins with."""
    return records.parse_all({layout.record("token", 1): data}).get(("token", 1))


class BadParcel(HpcError):
    """The text completes a sentence that begins with "its result archive"."""


class ReturnedFiles:
    """A stage folder that came back: on this machine, or else in memory. Nothing outside it is read or written."""

    def __init__(self, root: Path | str) -> None:
        """A ``root`` that is text only tells users where the files are."""
        self._root = root
        self.held: dict[str, bytes] | None = None if isinstance(root, Path) else {}

    def unpack(self, attempt: Attempt, members: Iterable[tuple[str, IO[bytes]]], limit: int) -> None:
        """Take in, as plain files, those that are the job's to write. They are from outside. It blocks."""
        slot, token, room = attempt.job.slot, attempt.submission.token, limit
        own = (PurePosixPath(layout.work_dir(slot)).parent, PurePosixPath(layout.ends_dir(token)))
        for name, source in members:
            home = PurePosixPath(name.removeprefix(f"{RESULTS}/"))
            if ".." in home.parts or not any(folder in home.parents for folder in own):
                continue
            # On its node, each job is its submission's only element.
            path = layout.record(token, attempt.element) if str(home) == layout.record(token, 1) else str(home)
            with self._writing(path) as target:
                while chunk := source.read(CHUNK):
                    if (room := room - len(chunk)) < 0:
                        raise BadParcel(f"unpacks to more than {show_size(limit)}")
                    target.write(chunk)

    def has_record(self, attempt: Attempt) -> bool:
        return layout.record(attempt.submission.token, attempt.element) in (self.held or ())

    def locate(self, path: str) -> str:
        return f"{self._root}/{path}"

    async def read(self, reads: Iterable[Read]) -> dict[str, bytes]:
        return await asyncio.to_thread(self._read, list(reads))

    async def stat(self, paths: Iterable[str]) -> dict[str, Status]:
        return {}

    def settle(self, path: str, mode: int, mtime_ns: int, *, is_folder: bool) -> None:
        if self.held is None and not path.startswith("/"):
            with contextlib.suppress(OSError):
                target = Path(self._root, path)
                if is_folder:
                    target.mkdir(parents=True, exist_ok=True)
                target.chmod(mode | (0o700 if is_folder else 0o600))
                os.utime(target, ns=(mtime_ns, mtime_ns))

    async def copy(self, path: str, size: int, sink: Sink) -> None:
        with await asyncio.to_thread(self._open, path) as file:
            while size:
                if not (chunk := await asyncio.to_thread(file.read, min(size, CHUNK))):
                    raise HpcError(f"its last {size} bytes did not come back")
                await sink(chunk)
                size -= len(chunk)

    def _read(self, reads: list[Read]) -> dict[str, bytes]:
        folders: dict[str, list[str]] = {}
        for path in self.held or ():
            folders.setdefault(f"{path.rpartition('/')[0]}/", []).append(path)
        found = {}
        for read in reads:
            paths = [read.path]
            if read.path.endswith("/"):
                paths = self._listed(read.path) if self.held is None else folders.get(read.path, [])
            for path in paths:
                with contextlib.suppress(OSError), self._open(path) as file:
                    file.seek(max(file.seek(0, os.SEEK_END) - read.limit, 0) if read.tail else 0)
                    found[path] = file.read(read.limit)
        return found

    @contextlib.contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        if self.held is None:
            Path(self._root, path).parent.mkdir(parents=True, exist_ok=True)
            with Path(self._root, path).open("wb") as file:
                yield file
        else:
            yield (buffer := io.BytesIO())
            self.held[path] = buffer.getvalue()

    def _listed(self, folder: str) -> list[str]:
        return [folder + each.name for each in Path(self._root, folder).glob("*")]

    def _open(self, path: str) -> IO[bytes]:
        # Paths come from exit records, which a job can write as it likes.
        if path.startswith("/") or ".." in path.split("/") or (self.held is not None and path not in self.held):
            raise FileNotFoundError(path)
        return Path(self._root, path).open("rb") if self.held is None else io.BytesIO(self.held[path])
