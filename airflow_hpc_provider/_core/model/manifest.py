"""A stage's jobs, frozen: everything read, expanded and digested, so that a changing DAG cannot reach them."""

import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from airflow_hpc_provider._core.model.fingerprint import Fingerprint
from airflow_hpc_provider._core.model.specs import InputSpec, OutputSpec
from airflow_hpc_provider.exceptions import InvalidStage


def digest_of(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True, slots=True)
class Request:
    """A job's resources, with ``memory`` in bytes and ``walltime`` in seconds."""

    nodes: int | None = None
    tasks_per_node: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    memory: int | None = None
    walltime: int | None = None
    queue: str | None = None
    account: str | None = None
    image: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def cores(self) -> int:
        return (self.nodes or 1) * (self.tasks_per_node or 1) * (self.cpus or 1)

    def refuse(self, scheduler: str, *fields: str) -> None:
        """Raise if one of ``fields`` asks for anything: a request is never dropped."""
        for name in fields:
            value = getattr(self, name)
            if value and not (value == 1 and name in ("nodes", "tasks_per_node")):
                raise InvalidStage(f"{scheduler} cannot honour resources.{name}. Remove it, or set it to None.")


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file for a job's folder: inline ``content``, or a ``source`` path or URL that is read when sent."""

    path: str
    digest: str
    size: int
    executable: bool = False
    source: str | None = None
    content: bytes | None = None
    #: Where its source has them.
    mode: int | None = None
    mtime_ns: int | None = None
    #: Of a local file, for the worker that has read it.
    fingerprint: Annotated[Fingerprint | None, Field(exclude=True)] = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class InputFolder:
    path: str
    mode: int = 0o755
    mtime_ns: int | None = None


@dataclass(frozen=True, slots=True)
class Bundle:
    """The files of one input. Jobs that name the same input share the object."""

    #: Of its files' paths and content.
    digest: str
    files: tuple[InputFile, ...]
    folders: tuple[InputFolder, ...] = ()
    #: The paths of those that jobs get as links.
    linked: tuple[str, ...] = ()
    #: Tells it from another with the same content, but other modes, times or links.
    variant: str = ""
    #: The user's word on copying or linking it.
    mode: str | None = None
    #: Its files' sources are paths on the cluster, from which a job takes them itself.
    is_on_cluster: bool = False
    #: It holds a function's pickled arguments, which go beside its working folder.
    is_aside: bool = False

    @property
    def key(self) -> str:
        return self.digest + self.variant


@dataclass(frozen=True, slots=True)
class Link:
    """An input that is on the cluster: in the working folder of a ``job``, or else at an absolute path."""

    source: str
    path: str
    job: str | None = None
    #: That job's, once it has a slot; and its ``working_dir``.
    slot: int | None = None
    folder: str | None = None
    #: The folder for the matches, should ``source`` be a glob.
    into: str = "."
    mode: str | None = None
    #: How many jobs take it.
    takers: int = 1


@dataclass(frozen=True, slots=True)
class Quorum:
    """Parents that a job waits for, and how many of them must complete."""

    names: tuple[str, ...]
    needed: int


@dataclass(frozen=True, slots=True)
class Sharing:
    """How a job stands to the others in its ``working_dir``."""

    #: Names the jobs that have been checked against each other.
    group: str
    #: Its inputs that a job beside it uses too: bundles by digest, and links by number.
    inputs: tuple[str, ...] = ()
    #: How many bytes of its outputs are set aside when it ends.
    keep: int = 0


@dataclass(frozen=True, slots=True)
class Ranks:
    """How a job is run once for each of its tasks."""

    #: As ``Scheduler.launcher``.
    launcher: str = "fork"
    #: The exit codes of a rank that has saved its state. It does not stop the others.
    patient: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Packages:
    """What ``requirements`` and ``conda`` ask for. Its texts may hold an index's password, and its digest does not."""

    digest: str
    requirements: str = ""
    constraints: str = ""
    conda: str = ""
    #: An environment file's own, which jobs get.
    variables: tuple[tuple[str, str], ...] = ()
    #: Wheels and source archives, which ``requirements`` names as ``./files/<path>``.
    files: tuple[InputFile, ...] = ()
    #: Of those that are asked for by name.
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Recipe:
    """For an environment. Jobs with the same ``key`` are sure to get the same one."""

    key: str
    #: With the platform, which only the cluster can tell, it names the environment there.
    content: str
    packages: Packages
    image: str | None


@dataclass(frozen=True, slots=True)
class Payload:
    """What runs. ``text`` is shell text, a script, or a function's source (empty when it is imported)."""

    kind: Literal["command", "script", "function"]
    text: bytes
    function: str = ""
    python: str = "python3"
    params: str = "{}"
    env: tuple[tuple[str, str], ...] = ()
    setup: tuple[str, ...] = ()
    inputs: tuple[Bundle, ...] = ()
    source_dir: Bundle | None = None
    args: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()
    #: Variables, each with the reference to its value.
    secrets: tuple[tuple[str, str], ...] = ()
    sharing: Sharing | None = None
    #: Its inputs from many jobs, until all names are known and they become ``links``.
    gathered: tuple[InputSpec, ...] = ()
    #: What its earlier slices wrote, where no folder outlasts a slice.
    carried: tuple[Bundle, ...] = ()
    ranks: Ranks | None = None
    recipe: Annotated[Recipe | None, Field(exclude=True)] = None


@dataclass(slots=True)
class FrozenJob:
    """One job of a manifest.

    ``slot`` is its number in the ledger and the stage folder. It equals ``index`` until a later try changes
    the stage; then an unchanged job keeps its slot wherever it moves to, and a changed one gets a new slot.
    A job with a ``header`` (its script's directives, perhaps none) is submitted alone, as that script.
    """

    name: str
    index: int
    slot: int
    digest: str
    request: Request
    outputs: tuple[OutputSpec, ...] = ()
    working_dir: str | None = None
    script_name: str | None = None
    header: tuple[str, ...] | None = None
    payload: Payload | None = None
    #: The user's own. Like the resources, it is no part of the digest.
    job_id: str | None = None
    #: The names of its parents.
    after: tuple[str, ...] = ()
    #: Groups of those parents, in each of which some may fail.
    quorums: tuple[Quorum, ...] = ()
    #: For a job that was added to its stage, the revision that it came with.
    revision: str | None = None
    #: As JSON, where ``propose`` will want them back.
    params: str | None = None
    #: The paths and globs that other jobs take from it, each with whether they all use it where it lies.
    taken: tuple[tuple[str, bool], ...] = ()
    #: The folder on its node's own disk under which it works.
    scratch: str | None = None
    #: A job that comes after it, in its ``working_dir``, has some of the same outputs.
    is_overwritten: bool = False
    #: Its recipe's key.
    environment: str | None = None
    #: Its digest by the first rules, which left out images and empty folders, if that differs.
    first_digest: str | None = None
    #: In a stage that reuses jobs, for saying what has changed.
    part_sums: str = ""
    #: Its inputs from other jobs, if they are still needed once it has no ``payload``.
    kept_links: tuple[Link, ...] = ()

    @property
    def links(self) -> tuple[Link, ...]:
        return self.payload.links if self.payload else self.kept_links

    @property
    def has_temporary_outputs(self) -> bool:
        return any(each.temporary for each in self.outputs)

    @property
    def definition(self) -> Payload:
        if self.payload is None:
            raise LookupError(f"The payload of job {self.name!r} is kept by its scheduler")
        return self.payload


_BYTES = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_JOBS = TypeAdapter(list[FrozenJob], config=_BYTES)


def dump_job(job: FrozenJob) -> bytes:
    return _JOBS.dump_json([job], exclude_defaults=True)[1:-1]


def load_jobs(text: str | bytes) -> list[FrozenJob]:
    """Neighbours share what they have in common, since there may be a million."""
    jobs = _JOBS.validate_json(text)
    for before, job in itertools.pairwise(jobs):
        if job.request == before.request:
            job.request = before.request
        if job.outputs == before.outputs:
            job.outputs = before.outputs
    return jobs
