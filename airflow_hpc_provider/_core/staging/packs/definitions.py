"""Writes the files that define packed jobs. They go to disk as they come, since there may be a million."""

import contextlib
import functools
import hashlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from airflow_hpc_provider._core.model.manifest import FrozenJob, InputFile
from airflow_hpc_provider._core.remote import runner
from airflow_hpc_provider._core.staging import bundles, contents, layout
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.transports.shell import quote

PER_FILE = 5000
_RUNNER = sorted(each.name for each in resources.files(runner).iterdir() if each.name.endswith((".py", ".sh")))
# Params up to this size are in a definition twice.
_REPEATED = 16 * 1024
_HELD = 16 * 1024**2
# Glob syntax that the runner's Python would not match as the node's bash does.
_BEYOND_PYTHON = re.compile(r"[?\[\\]|\*\*")
# A line of setup that does the same for every job, and nothing but choose its software.
_WORD = r"""[-\w.,:+=@/~${}"']+"""
_COMMANDS = r"module|ml|export|spack (un)?load|(conda|mamba|micromamba|spack env) (de)?activate"
_SOURCES = rf"""(source|\.) +"?[/~$]{_WORD}/(activate|conda\.sh|modules\.sh|setup-env\.sh)"?"""
_ACTIVATES = re.compile(rf"\s*(#.*|({_COMMANDS}|{_SOURCES})( +{_WORD})*)?\s*")
_OWN_FOLDER = r"\$\{?\w*(TE?MP|JOBFS|SCRATCH_DIR|SUBMIT_DIR|O_WORKDIR|CWD)"
_DIFFERS = re.compile(rf"HPC_|PWD|RANDOM|SECONDS|EPOCH|BASHPID|\$\$|{_OWN_FOLDER}")


def definition(job: FrozenJob) -> bytes:
    """One line."""
    fields: dict[str, object] = {"name": job.name}
    if job.working_dir:
        fields["dir"] = job.working_dir
    if job.outputs:
        fields["outputs"] = [(each.path, each.required) for each in job.outputs]
    payload = job.definition
    has_inputs = payload.inputs or payload.links
    shares_folder = job.working_dir and (job.outputs or has_inputs)
    if job.taken or job.scratch or shares_folder or any(_BEYOND_PYTHON.search(each.path) for each in job.outputs):
        fields["finish"] = True
    elif job.environment or has_inputs or payload.source_dir or payload.carried:
        fields["finish"] = "if noted"
    is_plain = not (shares_folder or job.scratch or job.request.image or payload.ranks)
    if payload.kind == "function" and is_plain and _only_activates(payload.setup):
        fields |= _for_warm_start(job)
    else:
        fields["spec"] = contents.spec(job, containers=True)
    return json.dumps(fields).encode() + b"\n"


@functools.lru_cache(64)
def _only_activates(setup: tuple[str, ...]) -> bool:
    lines = (line for entry in setup for line in re.split(r"\n|&&|;", entry))
    return all(_ACTIVATES.fullmatch(line) and not _DIFFERS.search(line) for line in lines)


def _for_warm_start(job: FrozenJob) -> dict[str, object]:
    """``warm`` is the spec of what it shares with other calls, or the length of the part of its own that is that.

    ``spec`` is whole, since a runner that knows no warm start may outlive an upgrade. Without ``params``, bash readies
    the job's folder before the call.
    """
    payload, params = replace(job.definition, params="{}", sharing=None), job.definition.params
    nameless = replace(job, name="", index=0, payload=payload)
    spec = shared = contents.spec(nameless, containers=True)
    takes_files = job.taken or payload.inputs or payload.links or payload.carried
    if takes_files or job.outputs:
        bare = replace(payload, inputs=(), links=(), carried=())
        shared = contents.spec(replace(nameless, outputs=(), taken=(), quorums=(), payload=bare), containers=True)
    fields: dict[str, object] = {
        "index": job.index,
        "spec": f"{spec} hpc_name={quote(job.name)} hpc_index={job.index} hpc_params={quote(params)}",
        "warm": len(spec) if shared == spec else shared,
    }
    return fields if takes_files or payload.source_dir or len(params) > _REPEATED else fields | {"params": params}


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
            "provisions.sh",
            *contents.FILE_SCRIPTS,
            "scratch.sh",
            "gathering.sh",
            "ranks.sh",
            "time_limits.sh",
            "call_function.py",
            "warm_calls.py",
            "pickles.py",
            *(f"runner/{each}" for each in _RUNNER),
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
