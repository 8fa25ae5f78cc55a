"""Writes the files that define packed jobs. They go to disk as they come, since there may be a million."""

import contextlib
import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from airflow_hpc_provider._core.model.manifest import FrozenJob, InputFile
from airflow_hpc_provider._core.staging import bundles, contents, layout
from airflow_hpc_provider._core.staging.bundles import Entry

PER_FILE = 5000
_RUNNER = ("__init__", "__main__", "chores", "jobs", "journal", "listings", "node", "processes", "queues")
_HELD = 16 * 1024**2


def definition(job: FrozenJob) -> bytes:
    """One line."""
    fields: dict[str, object] = {"name": job.name, "spec": contents.spec(job, containers=True)}
    if job.working_dir:
        fields["dir"] = job.working_dir
    if job.outputs:
        fields["outputs"] = [(each.path, each.required) for each in job.outputs]
    payload = job.definition
    if job.taken or job.scratch or (job.working_dir and (job.outputs or payload.inputs or payload.links)):
        fields["finish"] = True
    elif job.environment or payload.inputs or payload.links or payload.source_dir:
        fields["finish"] = "if noted"
    return json.dumps(fields).encode() + b"\n"


class Definitions(contextlib.ExitStack):
    """One revision's files, which last as long as the block."""

    def __init__(self, revision: str) -> None:
        super().__init__()
        self.revision = revision
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="airflow-hpc-")))
        (self.folder / "packed").mkdir()
        self._inputs: dict[str, Entry] = {}

    def add(self, jobs: Sequence[FrozenJob]) -> None:
        self.add_inputs(jobs)
        (self.folder / layout.INDEX).write_bytes(layout.index_lines(jobs))
        self.add_lines((job.slot, definition(job)) for job in jobs)

    def add_inputs(self, jobs: Sequence[FrozenJob]) -> None:
        self._inputs |= {entry.path: entry for entry in bundles.entries(self.revision, jobs, self._inputs)}

    def add_lines(self, lines: Iterable[tuple[int, bytes]]) -> None:
        held, size = defaultdict[int, bytearray](bytearray), 0
        for slot, line in lines:
            held[slot // PER_FILE] += b"%d %s" % (slot, line)
            if (size := size + len(line)) > _HELD:
                self._write(held)
                size = 0
        self._write(held)

    def entries(self) -> Iterator[Entry]:
        """Also of any other file that has been put in ``folder``."""
        here = layout.revision_dir(self.revision)
        for name in (
            "payload.sh",
            *contents.FILE_SCRIPTS,
            "scratch.sh",
            "ranks.sh",
            "time_limits.sh",
            "call_function.py",
            "pickles.py",
            *(f"runner/{each}.py" for each in _RUNNER),
        ):
            yield Entry(f"{here}/{name}", contents.remote_file(name))
        for file in filter(Path.is_file, self.folder.rglob("*")):
            name = str(file.relative_to(self.folder))
            yield Entry(f"{here}/{name}", InputFile(name, _digest(file), file.stat().st_size, source=str(file)))
        yield from self._inputs.values()

    def _write(self, held: dict[int, bytearray]) -> None:
        while held:
            number, text = held.popitem()
            with (self.folder / "packed" / str(number)).open("ab") as file:
                file.write(text)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
