"""Every path inside a stage folder. The scripts in ``remote`` are the only other place that knows them.

::

    format-1                        the layout's version
    origin.json                     which stage and task it belongs to
    hidden.jsonl                    references to the secrets that its jobs were given, never their values
    jobs.tsv                        each job's name, and its folder
    revisions/<revision>/           one try's wrapper, job definitions and small inputs
    revisions/<revision>/pieces/    for an input that lies in pieces: their names, and its files' times if they differ
    blobs/                          larger inputs and their pieces, shared by all tries and with the input cache
    environments/                   links to the environments that jobs run in, and the logs of their builds
    tokens/<token>/                 one submission: plan, launch.sh, owner, cancelled, <element>.log, ends/<element>
    secrets/<token>                 the stage's secrets, while a job of that submission can start
    completed-<task>                the jobs that later stages may reuse
    jobs/<slot>/                    one job: work/, and <attempt>.out, .err, .objectives...
    jobs/<slot>/stamps/<key>        how the files were that other jobs take; ``changed`` says that some no longer are
    jobs/<slot>/kept/, given/<key>/ copies of its outputs, and of those files, out of a working_dir
    jobs/<slot>/returned/           what has come back into work/ from its node's own disk
    jobs/<slot>/left-out            the failed parents of a job that gathers
    jobs/<slot>/reused              a link to the job of another stage that stands for it
    jobs/<slot>/values/             its function's pickled arguments, or links to them
    values/<xx>/<sha256>.pickle     what functions have returned as pickles
    reused/                         where such jobs are, in a stage that may get more
    reports/<slot>.<run>            a job's $HPC_REPORTS
    pages/                          the logs of jobs and results, if they are too long for Airflow
    packs/queues/<token>/           some packed jobs: plan, cancelled, claims/
    packs/runs/<slot>/              what one allocation's runners have written; <slot>.dismissed ends its wait for more
    results/<revision>.jsonl.gz     every job's result, as of that try's end
"""

import hashlib
import re
from collections.abc import Iterable

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.references import Notes, StageRef

FORMAT = 1
MARKER = f"format-{FORMAT}"
ANY_MARKER = "format-*"
ORIGIN = "origin.json"
INDEX = "jobs.tsv"
HIDDEN = "hidden.jsonl"
LAUNCHER = "launch.sh"
#: A line for each element that must not start, or the line ``all``.
CANCELLED = "cancelled"
SECRETS = "secrets"
REUSED = "reused"
BLOBS = "blobs"


class FolderNotes(Notes):
    #: The stage folder's absolute path, once it has been made.
    folder: str = ""
    #: Set if no other host can see the stage's jobs.
    host: str | None = None


def root_of(stage: StageRef) -> str:
    return FolderNotes.of(stage).folder


def safe_name(name: str, limit: int = 32) -> str:
    """In characters that are harmless in a path, a job's name, a shell line and a URL."""
    return "-".join(re.findall(r"[A-Za-z0-9_]+", name))[:limit]


def folder_name(stage_name: str, stage_id: str) -> str:
    return f"{safe_name(stage_name) or 'stage'}-{stage_id[:12]}"


def revision_dir(revision: str) -> str:
    return f"revisions/{revision}"


def wrapper(revision: str) -> str:
    return f"{revision_dir(revision)}/wrapper.sh"


def large_blob(name: str) -> str:
    return f"{BLOBS}/{name}"


def pieces_dir(revision: str) -> str:
    return f"{revision_dir(revision)}/pieces"


def build_dir(key: str) -> str:
    return f"environments/{key}.build"


def token_dir(token: str) -> str:
    return f"tokens/{token}"


def owner(token: str) -> str:
    return f"{token_dir(token)}/owner"


def plan(token: str) -> str:
    return f"{token_dir(token)}/plan"


def launcher(token: str) -> str:
    return f"{token_dir(token)}/{LAUNCHER}"


def ends_dir(token: str) -> str:
    return f"{token_dir(token)}/ends"


def record(token: str, element: int) -> str:
    return f"{ends_dir(token)}/{element}"


def scheduler_log(token: str, element: int | str) -> str:
    return f"{token_dir(token)}/{element}.log"


def queue_dir(token: str) -> str:
    return f"packs/queues/{token}"


def run_dir(slot: int | str) -> str:
    return f"packs/runs/{slot}"


def page(key: str) -> str:
    return f"pages/{key}.json.gz"


def all_results(revision: str) -> str:
    return f"results/{revision}.jsonl.gz"


def index_lines(jobs: Iterable[FrozenJob]) -> bytes:
    """They come in a revision's folder, under the index's name."""
    return "".join(f"{job.name}\t{job_dir(job.slot)}\n" for job in jobs).encode(errors="replace")


def job_dir(slot: int) -> str:
    return f"jobs/{slot}"


def work_dir(slot: int) -> str:
    return f"jobs/{slot}/work"


def kept(slot: int) -> str:
    return f"jobs/{slot}/kept"


def is_stage_file(path: str) -> bool:
    """Whether an absolute path is that of a job's file in some stage folder."""
    return bool(re.search(r"-[0-9a-f]{12}/jobs/\d+/(work|kept)/", path))


def reports(slot: int, run: int) -> str:
    """``run`` counts the attempts that were no slices."""
    return f"reports/{slot}.{run}"


def changed_mark(slot: int) -> str:
    return f"jobs/{slot}/changed"


def given_key(source: str) -> str:
    return hashlib.blake2b(source.encode(errors="surrogateescape"), digest_size=6).hexdigest()


def given(slot: int, source: str) -> str:
    return f"jobs/{slot}/given/{given_key(source)}"


def attempt_prefix(slot: int, attempt: int) -> str:
    return f"jobs/{slot}/{attempt}"


def log(slot: int, attempt: int, stream: str) -> str:
    return f"jobs/{slot}/{attempt}.{stream.removeprefix('std')}"


def objectives(slot: int, attempt: int, run: int, part: str | None = None) -> str:
    return f"jobs/{slot}/{attempt}{f'-{part}' if part else ''}.objectives.{run}.json"
