"""The files that make a stage folder ready to run jobs, whichever way they then travel."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from airflow_hpc_provider._core.model import globs, links
from airflow_hpc_provider._core.model.manifest import FrozenJob, Link, Request
from airflow_hpc_provider._core.model.references import StageRef, SubmissionRef
from airflow_hpc_provider._core.model.secrets import key_of
from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.staging import bundles, layout
from airflow_hpc_provider._core.staging.bundles import Entry
from airflow_hpc_provider._core.transports.shell import join, quote, quote_path

# A job's definition is one line of a shared file: a file a job would be slow on a parallel file system.
_SPECS_PER_FILE = 250
_LONGEST_WAIT_FOR_OUTPUTS = 10
#: What handles a job's files on its node.
FILE_SCRIPTS = ("files.sh", "inputs.sh", "outputs.sh", "upstream.sh", "working_dir.sh")


@functools.cache
def remote_file(name: str) -> bytes:
    return (resources.files("airflow_hpc_provider._core.remote") / name).read_bytes()


def revision_entries(
    revision: str, jobs: Sequence[FrozenJob], *, containers: bool = True, tools: Sequence[str] = ()
) -> Iterator[Entry]:
    """All that ``jobs`` need. Without ``containers``, their images are the scheduler's business."""
    here = layout.revision_dir(revision)
    functions = ["call_function.py", "pickles.py"] if any(job.definition.kind == "function" for job in jobs) else []
    # Some services carry all this in a command line.
    files = FILE_SCRIPTS if any(map(_has_files, jobs)) else ()
    scratch = ["scratch.sh"] if any(job.scratch for job in jobs) else []
    gathering = ["gathering.sh"] if any(len(job.definition.links) > 1 for job in jobs) else []
    ranks = ["ranks.sh"] if any(job.definition.ranks for job in jobs) else []
    for name in (
        "wrapper.sh",
        "payload.sh",
        "provisions.sh",
        "time_limits.sh",
        *ranks,
        *files,
        *scratch,
        *gathering,
        *functions,
        *tools,
    ):
        yield Entry(f"{here}/{name}", remote_file(name))

    by_slot = sorted(jobs, key=lambda job: job.slot)
    for number, group in itertools.groupby(by_slot, lambda job: job.slot // _SPECS_PER_FILE):
        lines = [""] * _SPECS_PER_FILE
        for job in group:
            lines[job.slot % _SPECS_PER_FILE] = spec(job, containers=containers)
        yield Entry(f"{here}/specs/{number}", ("\n".join(lines).rstrip() + "\n").encode())

    yield Entry(f"{here}/{layout.INDEX}", layout.index_lines(jobs))
    yield from bundles.entries(revision, jobs)


def _has_files(job: FrozenJob) -> bool:
    """An environment that cannot be used is reported as an input is."""
    payload = job.definition
    return bool(job.environment) or any(
        (job.outputs, job.taken, job.scratch, payload.inputs, payload.links, payload.source_dir, payload.carried)
    )


def time_limit(stage: StageRef, request: Request) -> float | None:
    """For a ``plan`` where the scheduler does not end a job at its walltime, so that the wrapper must."""
    return min(filter(None, [stage.timeout, request.walltime]), default=None)


def plan(
    slots: Iterable[int], submission: SubmissionRef, timeout: float | None, grace: float = 0, *, as_script: bool = False
) -> bytes:
    """Tells the wrapper which jobs a token's elements are. The folder ``ends`` must exist beside it."""
    patience = math.ceil(min(grace, _LONGEST_WAIT_FOR_OUTPUTS))
    parents = (
        f"{token}/ends/{element}" for token, elements in submission.after.items() for element in sorted(elements) or "="
    )
    stall = [math.ceil(submission.stall_after)] if submission.stall_after else []
    # The wrappers in older stage folders read only two lines.
    lines: list[Iterable[object]] = [
        [submission.attempt, timeout or 0, patience, int(as_script), _SPECS_PER_FILE],
        sorted(slots),
        [submission.slice, submission.warn_after or 0, math.ceil(grace), *stall],
        parents,
    ]
    if scratch := submission.scratch:
        lines.append([scratch.walltime - scratch.margin, scratch.margin, int(scratch.may_repeat)])
    return "".join(" ".join(map(str, words)) + "\n" for words in lines).encode()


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
        words.append(f"hpc_inputs=({' '.join(bundle.key for bundle in payload.inputs)})")
    if payload.carried:
        words.append(f"hpc_carried=({' '.join(bundle.key for bundle in payload.carried)})")
    if payload.links:
        words.append(f"hpc_links=({' '.join(map(_link, payload.links))})")
    if job.quorums:
        words.append("hpc_gathers=1")
    if job.environment:
        words.append(f"hpc_environment={job.environment}")
    if payload.source_dir:
        words.append(f"hpc_source={payload.source_dir.key}")
    if job.outputs:
        words.append(f"hpc_outputs=({' '.join(_output(job, output) for output in job.outputs)})")
    if job.taken:
        taken = (
            f"{layout.given_key(source)} {quote(source)} {links.COPIES_UP_TO if in_place else links.NEVER}"
            for source, in_place in job.taken
        )
        words.append(f"hpc_taken=({' '.join(taken)})")
    if job.working_dir:
        words.append(f"hpc_dir={quote_path(job.working_dir)}")
    if ranks := payload.ranks:
        shape = [ranks.launcher, str(job.request.nodes or 1), str(job.request.tasks_per_node or 1)]
        words.append(f"hpc_ranks=({join([','.join(map(str, ranks.patient)), *shape])})")
    if job.scratch:
        words.append(f"hpc_scratch={quote(job.scratch)}")
    if sharing := payload.sharing:
        keys = {bundle.digest: bundle.key for bundle in payload.inputs}
        shared = " ".join(keys.get(each, each) for each in sharing.inputs)
        words.append(f"hpc_group={sharing.group} hpc_keep={sharing.keep} hpc_shared={quote(shared)}")
        words.append(f"hpc_uses={quote(_uses(job))}")
    if job.request.cpus:
        words.append("hpc_sized=1")
    if containers and job.request.image:
        words.append(f"hpc_image={quote_path(job.request.image)} hpc_gpus={job.request.gpus or ''}")
    return " ".join(words)


def given_by(link: Link, folder: str | None) -> str:
    """The words by which ``files.sh`` finds a parent's files: its slot, its working_dir, a key and the source."""
    folder = folder if not folder or folder.startswith(("/", "~")) else f"~/{folder}"
    return f"{link.slot} {quote_path(folder or '')} {layout.given_key(link.source)} {quote(link.source)}"


def _link(link: Link) -> str:
    origin = given_by(link, link.folder) if link.job else f"- - - {quote(link.source)}"
    size, files = links.limits(link.mode or (None if link.job else "link"), link.takers)
    return f"{origin} {join([link.path, link.into])} {size} {files}"


def _output(job: FrozenJob, output: OutputSpec) -> str:
    """As ``outputs.sh`` describes. A path that is named in full, or that a child takes, may even be an input."""
    takes = "n"
    if output.allow_existing:
        takes = "l" if globs.glob_of(output.path) and output.path not in dict(job.taken) else "a"
    return quote(f"{'!' if output.required else '?'}{takes}{output.path}")


def _uses(job: FrozenJob) -> str:
    """The lines of its claim on a ``working_dir``."""
    return "".join("\t".join(["out", each.path, *(globs.glob_of(each.path) or ())]) + "\n" for each in job.outputs)
