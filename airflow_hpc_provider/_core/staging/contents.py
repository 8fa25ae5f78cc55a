"""The files that make a stage folder ready to run jobs, whichever way they then travel."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from airflow_hpc_provider._core.model.manifest import Bundle, FrozenJob, InputFile
from airflow_hpc_provider._core.model.references import SubmissionRef
from airflow_hpc_provider._core.model.secrets import key_of
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path

# From this size on, an input is sent by itself, resumably, and is linked into jobs' folders, not copied.
LARGE = 16 * 1024**2
# A job's definition is one line of a shared file: a file a job would be slow on a parallel file system.
_SPECS_PER_FILE = 250
_LONGEST_WAIT_FOR_OUTPUTS = 10
# An input of so many files is sent as the folder that it is, which one command copies.
_TREE_FROM = 8


@dataclass(frozen=True, slots=True)
class Entry:
    """A file, by its path in the stage folder."""

    path: str
    content: bytes | InputFile

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    @property
    def mode(self) -> int:
        if isinstance(self.content, bytes):
            return 0o644
        return (0o555 if self.content.executable else 0o444) | (0 if self.size >= LARGE else 0o200)


def remote_file(name: str) -> bytes:
    return (resources.files("airflow_hpc_provider._core.remote") / name).read_bytes()


def revision_entries(
    revision: str, jobs: Sequence[FrozenJob], *, containers: bool = True, tools: Sequence[str] = ()
) -> Iterator[Entry]:
    """All that ``jobs`` need. Without ``containers``, their images are the scheduler's business."""
    here = layout.revision_dir(revision)
    functions = any(job.definition.kind == "function" for job in jobs)
    for name in ("wrapper.sh", "payload.sh", "inputs.sh", *(["call_function.py"] if functions else []), *tools):
        yield Entry(f"{here}/{name}", remote_file(name))

    by_slot = sorted(jobs, key=lambda job: job.slot)
    for number, group in itertools.groupby(by_slot, lambda job: job.slot // _SPECS_PER_FILE):
        lines = [""] * _SPECS_PER_FILE
        for job in group:
            lines[job.slot % _SPECS_PER_FILE] = spec(job, containers=containers)
        yield Entry(f"{here}/specs/{number}", ("\n".join(lines).rstrip() + "\n").encode())

    yield from input_entries(revision, jobs)


def input_entries(revision: str, jobs: Sequence[FrozenJob], known: Container[str] = ()) -> Iterator[Entry]:
    """``known`` are the paths of entries that need not be made again."""
    here, sent = layout.revision_dir(revision), set[str]()
    for bundle in _bundles(jobs):
        if f"{here}/bundles/{bundle.digest}" in known:
            continue
        tree = f"{here}/trees/{bundle.digest}"
        is_tree = len(bundle.files) >= _TREE_FROM and any(map(_goes_by_name, bundle.files))
        listing = ["tree", f"../../{tree}", "."] if is_tree else []
        for file in bundle.files:
            if is_tree and _goes_by_name(file):
                yield Entry(f"{tree}/{file.path}", file)
                continue
            large = file.size >= LARGE
            blob = layout.large_blob(file.digest) if large else f"{here}/blobs/{file.digest}"
            listing += ["link" if large else "copy", f"../../{blob}", file.path]
            if blob not in sent:
                sent.add(blob)
                yield Entry(blob, file)
        text = "".join(f"{field}\0" for field in listing)
        yield Entry(f"{here}/bundles/{bundle.digest}", text.encode(errors="surrogateescape"))


def plan(
    slots: Iterable[int], submission: SubmissionRef, timeout: float | None, grace: float = 0, *, as_script: bool = False
) -> bytes:
    """Tells the wrapper which jobs a token's elements are. The folder ``ends`` must exist beside it."""
    patience = math.ceil(min(grace, _LONGEST_WAIT_FOR_OUTPUTS))
    parents = (
        f"{token}/ends/{element}" for token, elements in submission.after.items() for element in sorted(elements) or "="
    )
    # The wrappers in older stage folders read only two lines.
    lines: list[Iterable[object]] = [
        [submission.attempt, timeout or 0, patience, int(as_script), _SPECS_PER_FILE],
        sorted(slots),
        [submission.slice, submission.warn_after or 0, math.ceil(grace)],
        parents,
    ]
    return "".join(" ".join(map(str, words)) + "\n" for words in lines).encode()


def _goes_by_name(file: InputFile) -> bool:
    """A service's archive may not keep just any name."""
    return file.size < LARGE and file.path.isascii() and file.path.isprintable() and "\\" not in file.path


def _bundles(jobs: Sequence[FrozenJob]) -> list[Bundle]:
    used = (bundle for job in jobs for bundle in (*job.definition.inputs, job.definition.source_dir))
    return list({bundle.digest: bundle for bundle in used if bundle}.values())


def spec(job: FrozenJob, *, containers: bool) -> str:
    """A job's definition, as one line of bash."""
    payload = job.definition
    words = [f"hpc_name={quote(job.name)} hpc_index={job.index} hpc_text={quote(payload.text)}"]
    if payload.kind != "command":
        words.append(f"hpc_kind={payload.kind}")
    if payload.args:
        words.append(f"hpc_args=({' '.join(map(quote, payload.args))})")
    if payload.function:
        words.append(f"hpc_function={quote(payload.function)} hpc_python={quote_path(payload.python)}")
    if payload.params != "{}":
        words.append(f"hpc_params={quote(payload.params)}")
    if payload.env:
        words.append(f"hpc_env=({' '.join(quote(f'{key}={value}') for key, value in payload.env)})")
    if payload.secrets:
        words.append(f"hpc_secrets=({' '.join(f'{name}={key_of(each)}' for name, each in payload.secrets)})")
    if payload.setup:
        words.append(f"hpc_setup=({' '.join(map(quote, payload.setup))})")
    if payload.inputs:
        words.append(f"hpc_inputs=({' '.join(bundle.digest for bundle in payload.inputs)})")
    if payload.links:
        links = (
            f"{'-' if each.slot is None else each.slot} {join([each.source, each.path])}" for each in payload.links
        )
        words.append(f"hpc_links=({' '.join(links)})")
    if payload.source_dir:
        words.append(f"hpc_source={payload.source_dir.digest}")
    if job.outputs:
        patterns = (quote(("!" if output.required else "?") + output.path) for output in job.outputs)
        words.append(f"hpc_outputs=({' '.join(patterns)})")
    if job.working_dir:
        words.append(f"hpc_dir={quote_path(job.working_dir)}")
    if job.request.cpus:
        words.append("hpc_sized=1")
    if containers and job.request.image:
        words.append(f"hpc_image={quote_path(job.request.image)} hpc_gpus={job.request.gpus or ''}")
    return " ".join(words)
