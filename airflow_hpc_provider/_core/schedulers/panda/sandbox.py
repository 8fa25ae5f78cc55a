"""The one archive that all of a try's jobs unpack: a stage folder, and the options that shape it."""

import hashlib
import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.model.manifest import Bundle, FrozenJob, InputFile, Payload
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.staging import contents, layout
from airflow_hpc_provider._core.staging.bundles import Archive, Entry
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider._core.staging.upload import archive
from airflow_hpc_provider.exceptions import InvalidStage

LIMIT = 10 * 1024**2
# The archive is unpacked over iDDS's own files, and into a folder that leads its runner's import path.
_ROOT = "airflow-hpc"
_MODULE = "panda_work"


def folder(revision: str) -> str:
    return f"{_ROOT}/{layout.revision_dir(revision)}"


def function(revision: str) -> str:
    """What every work calls, as iDDS spells it."""
    return f"{folder(revision)}/{_MODULE}.py:{_MODULE}:run"


def post_script_name(text: str | None) -> str | None:
    return f"post-{_digest(text)}.sh" if text else None


def with_implied_source(spec: JobSpec, level: int) -> JobSpec:
    """The folder that lies ``level`` above the function's own is its ``source_dir``."""
    file = inspect.isfunction(spec.function) and inspect.getsourcefile(inspect.unwrap(spec.function))
    if not file or level >= len(Path(file).resolve().parents) - 1:
        raise InvalidStage(
            f"source_dir_parent_level={level} leads to no folder above the function {spec.function!r}, which must "
            "be defined in a file and given as itself. Set source_dir instead."
        )
    return spec.model_copy(update={"source_dir": str(Path(file).resolve().parents[level])})


def without_excluded(source: Bundle, patterns: Sequence[str]) -> Bundle:
    """As in iDDS, a pattern is tried on the start of top-level names and of file names, and plain words are exact."""
    tests = [re.compile(each if re.search(r"[*?\[\]^$.()|+{}]", each) else f"{each}$") for each in patterns]

    def excluded(file: InputFile) -> bool:
        parts = file.path.split("/")
        return any(test.match(name) for test in tests for name in (parts[0], parts[-1]))

    kept = tuple(file for file in source.files if not excluded(file))
    if not kept:
        raise InvalidStage(
            "exclude_source_files leaves nothing of source_dir, so the sandbox would be empty. Narrow it."
        )
    return Bundle(_digest(repr((source.digest, patterns))), kept)


def wraps(init_env: str | None) -> bool:
    """It starts the job itself, as a container's launcher does."""
    return (init_env or "").rstrip().endswith('"$@"')


def with_init_env(payload: Payload, init_env: str) -> Payload:
    """It becomes the first setup entry. iDDS would split it at each ``;``, and could lose the job after it."""
    lines = init_env.strip().removesuffix("&&")
    if payload.source_dir:
        lines = f'hpc_back=$PWD\ncd "${{HPC_PARAMS%/*}}/source"\n{lines}\ncd "$hpc_back"'
    return replace(payload, setup=(lines, *payload.setup))


def name(stage_id: str, revision: str) -> str:
    """All users' sandboxes share one namespace."""
    return f"airflow-hpc-{stage_id}-{revision}.tar.gz"


async def pack(revision: str, jobs: Sequence[FrozenJob], storage: Storage) -> bytes:
    here = layout.revision_dir(revision)
    scripts = {job.request.options.get("post_script") for job in jobs}
    entries = [
        *contents.revision_entries(revision, jobs, containers=False),
        *(Entry(f"{here}/{name}", contents.remote_file(name)) for name in ("sealed.sh", f"{_MODULE}.py")),
        *(Entry(f"{here}/{post_script_name(text)}", text.encode()) for text in scripts if text),
        *(Entry(f"{here}/launchers/{job.slot}", _launcher(job)) for job in jobs if "init_env" in job.request.options),
    ]
    packed = bytearray()
    async for chunk in archive((replace(entry, path=f"{_ROOT}/{entry.path}") for entry in entries), storage):
        packed += chunk
        if len(packed) > LIMIT:
            raise _too_large(entries)
    return bytes(packed)


def _launcher(job: FrozenJob) -> bytes:
    source = job.definition.source_dir
    return json.dumps({"text": job.request.options["init_env"], "source": source and source.key}).encode()


def _too_large(entries: Sequence[Entry]) -> InvalidStage:
    contents = [
        each for e in entries for each in (e.content.members if isinstance(e.content, Archive) else [e.content])
    ]
    sizes = [(each.size, each.path) for each in contents if isinstance(each, InputFile)]
    sizes += [(len(each), "job definitions") for each in contents if isinstance(each, bytes)]
    largest = ", ".join(f"{name} ({show_size(size)})" for size, name in sorted(sizes, reverse=True)[:3])
    return InvalidStage(
        f"The stage's sandbox is over PanDA's limit of {show_size(LIMIT)}, compressed. The largest files: {largest}. "
        "Leave them out of inputs and source_dir (see exclude_source_files), and let the jobs fetch them."
    )


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
