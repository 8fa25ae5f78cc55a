"""The rules for the jobs and policies that users declare, applied after rendering."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainValidator,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from airflow_hpc_provider._core.model.field_types import (
    Encoding,
    InnerPath,
    Line,
    Lines,
    Location,
    Memory,
    Seconds,
    Text,
    Walltime,
    as_list,
    as_seconds,
    inner_path,
    one_line,
    path_text,
)
from airflow_hpc_provider._core.model.outcomes import DECIDED, REASONS, RETRIED_BY_DEFAULT, UPSTREAM_FAILED
from airflow_hpc_provider._core.model.scratch import AUTO
from airflow_hpc_provider._core.model.secrets import reference
from airflow_hpc_provider._core.model.units import MIB, show_size
from airflow_hpc_provider._core.model.validation import Strict

PAYLOAD_FIELDS = ("command", "script", "remote_script", "function")
# Airflow reads a mapping with one of these keys as a serialized object.
XCOM_RESERVED_KEYS = frozenset({"__classname__", "__type", "__var"})
MAX_DEPTH = 64
# Bytes of a job's params as JSON, and of a stage's.
MAX_PARAMS, MAX_PARAMS_IN_ALL = 4 * MIB, 256 * MIB
# Linux starts no program with a longer variable, and allows 2 MiB for all of them and the arguments.
_MAX_VARIABLE, _MAX_ENV = 128 * 1024 - 1, MIB

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_OUR_VARIABLES = ("HPC_JOB_NAME", "HPC_JOB_INDEX", "HPC_ATTEMPT", "HPC_PARAMS", "HPC_OBJECTIVES", "HPC_REPORTS")
_WRAPPER_VARIABLE = re.compile(
    r"hpc_(arg(s|v|ument)|at|conda|env|environment|file|function|gpus|image|inputs|interpreter|job|kind|python|revision"
    r"|ranks|runtime|self|setup|text|warm)"
)
# Every bash sets these afresh, or hides them from the programs that it starts.
BASH_VARIABLES = frozenset(
    """_ BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND
    BASH_EXECUTION_STRING BASH_LINENO BASH_MONOSECONDS BASH_REMATCH BASH_SOURCE BASH_SUBSHELL BASH_VERSINFO BASH_VERSION
    COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD IFS LINENO OLDPWD OPTERR OPTIND
    PIPESTATUS PPID PS1 PS2 PS4 PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID""".split()  # noqa: SIM905
)


def _name(value: str) -> str:
    if value in XCOM_RESERVED_KEYS:
        raise ValueError(f"{value!r} has a meaning of its own in XCom; choose another name")
    return value


def _pattern(value: str) -> str:
    if value.startswith("!") or ".." in value.split("/") or not value.strip("./"):
        raise ValueError(f'{value!r} cannot be left out; give a name or glob within the folder, such as "*.tmp"')
    return value


def _file_name(value: str) -> str:
    if PurePosixPath(value).is_absolute() or ".." in value.split("/") or value.startswith("~/"):
        raise ValueError(f"{value!r} is outside publish_to or download_to; give a relative path")
    if re.search("[{}]", re.sub("{(job|path|name)}", "", value)):
        raise ValueError(f"{value!r} has a field that is not known; choose from {{job}}, {{path}} and {{name}}")
    if value.rpartition("/")[2] in ("", "."):
        raise ValueError(f"{value!r} names a folder, not what is saved in it; end it with {{name}} or {{path}}")
    return value


def _on_the_cluster(value: str) -> str:
    if "://" in value:
        raise ValueError(f"{value!r} is not a folder on the cluster; give a URL as download_to")
    return value


def _scratch(value: object) -> str | None:
    """A template gives a truth value as text."""
    if str(value) in ("True", "False", "None"):
        return AUTO if str(value) == "True" else None
    if not isinstance(value := path_text(value), str) or not value.startswith(("/", "$")):
        raise ValueError('must be True, or a folder on the node such as "/local" or "$LOCAL_SCRATCH"')
    return one_line(value)


def _variable(value: str) -> str:
    if not _VARIABLE.fullmatch(value):
        raise ValueError("is not a variable name; use letters, digits and underscores")
    if value in _OUR_VARIABLES:
        raise ValueError("is set for every job by the provider; choose another name")
    if value in BASH_VARIABLES or _WRAPPER_VARIABLE.fullmatch(value):
        keeper = "bash" if value in BASH_VARIABLES else "the job's wrapper"
        raise ValueError(f"is a name that {keeper} keeps for itself; choose another, such as MY_{value.upper()}")
    return value


def _env(env: dict[str, str | None]) -> dict[str, str | None]:
    sizes = {key: len(f"{key}={value}".encode(errors="replace")) for key, value in env.items()}
    if sizes and (max(sizes.values()) > _MAX_VARIABLE or sum(sizes.values()) > _MAX_ENV):
        raise ValueError(
            f"is too large, most of all {max(sizes, key=sizes.__getitem__)[:80]}: the limits are 128 kB a variable and "
            f"{show_size(_MAX_ENV)} in all. Pass the bulk as a file, in inputs"
        )
    return env


def shallow(value: object) -> object:
    """Refuses what would take long, or overflow the stack, to write as JSON."""
    level, room = [value], MAX_PARAMS
    for _ in range(MAX_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list | tuple)]
        if not holders:
            return value
        # In JSON, every item takes two bytes at least.
        if (room := room - 2 * sum(map(len, holders))) < 0:
            raise ValueError(f"is larger than {show_size(MAX_PARAMS)}; pass the bulk as a file, in inputs")
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"is nested deeper than {MAX_DEPTH} levels; flatten it, or pass it as a file, in inputs")


def _params(params: dict[str, Any], info: ValidationInfo) -> object:
    return params if info.data.get("serializer") == "pickle" else shallow(params)


def _options(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    return {one_line(key): value for key, value in options.items() if value is not None}


def _cause(value: object) -> str | int:
    """A reason, or an exit code, which a template gives as text."""
    if value == UPSTREAM_FAILED:
        raise ValueError(f"{value!r} is never retried; name the reasons for which the earlier job fails")
    if value in DECIDED:
        raise ValueError(f"{value!r} is never retried; remove it")
    if str(value).isdecimal() and 0 < int(str(value)) < 256:
        return int(str(value))
    if not isinstance(value, str) or value not in REASONS:
        reasons = ", ".join(each for each in REASONS if each not in DECIDED)
        raise ValueError(f"{value!r} is not a reason; choose from: {reasons}, or an exit code from 1 to 255")
    return value


def _no_context(value: object) -> None:
    if value is not None:
        raise ValueError("is only for a hook's jobs; a task pushes objectives and results_details to its own XCom")


def _scalar_text(value: object) -> object:
    return str(value) if isinstance(value, bool) else path_text(value)


def _words(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError('must be a list with an item for each argument, such as ["--steps", 10]')
    return value


def _short_for(field: str) -> Callable[[object], object]:
    return lambda value: {field: value} if isinstance(path_text(value), str) else value


_Causes = Annotated[
    tuple[Annotated[str | int, PlainValidator(_cause)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else as_list(value)),
]


class ResourcesSpec(Strict):
    nodes: PositiveInt | None = None
    tasks_per_node: PositiveInt | None = None
    cpus: PositiveInt | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    memory: Memory | None = None
    walltime: Walltime | None = None
    queue: Line | None = None
    account: Line | None = None
    image: Location | None = None
    options: Annotated[dict[str, JsonValue], BeforeValidator(shallow), AfterValidator(_options)] = Field(
        default_factory=dict
    )


class UpstreamSpec(Strict):
    """What ``output_file`` or, with no ``path``, ``output_files`` was given."""

    #: Jobs from ``jobs_from`` and ``propose`` are not rendered, so it may be an object whose text is the id.
    task: Annotated[str, BeforeValidator(str)]
    path: InnerPath | None = None
    job: Line | None = None
    pattern: InnerPath = "**"
    jobs: Line = "*"


class FileSpec(Strict):
    """An entry of ``JobStatus.files`` that is on a cluster."""

    location: Line
    size: int
    conn_id: str


class InputSpec(Strict):
    upstream: UpstreamSpec | None = None
    file: FileSpec | None = None
    source: Location | None = None
    text: str | None = None
    path: InnerPath | None = None
    job: Line | None = None
    jobs: Line | None = None
    min_success_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    remote: Location | None = None
    mode: Literal["copy", "link"] | None = None
    exclude: Annotated[tuple[Annotated[Location, AfterValidator(_pattern)], ...], BeforeValidator(as_list)] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_an_output(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or "location" not in value:
            return value
        rest = {key: item for key, item in value.items() if key not in FileSpec.__pydantic_fields__}
        if value["location"] is None:
            raise ValueError("that file has gone with its node or its stage folder; take it with output_file")
        if value.get("conn_id"):
            return {"file": {key: item for key, item in value.items() if key not in rest}, **rest}
        is_here = "conn_id" in value or "://" in str(value["location"])
        return {"source" if is_here else "remote": value["location"], **rest}

    @property
    def is_from_a_stage(self) -> bool:
        return bool(self.upstream or self.file)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.source, self.text, self.remote, self.upstream or self.file].count(None) != 3:
            raise ValueError("give either source or text, or remote for a file that is on the cluster")
        if self.job is not None and self.jobs is not None:
            raise ValueError("give either job, for one job's files, or jobs, for those of all that match")
        if self.jobs is None and self.min_success_ratio is not None:
            raise ValueError('min_success_ratio is for an input from many jobs; name those, as in "jobs": "align_*"')
        if (self.job or self.jobs) and inner_path(self.source or ".") == ".":
            raise ValueError("an input from a job needs a source: the name of a file or folder in its working folder")
        if self.text is not None and self.path in (None, "."):
            raise ValueError("inline text needs a path to be written to")
        if self.exclude and (self.text is not None or self.job or self.jobs or self.is_from_a_stage):
            raise ValueError("exclude is for an upload or a remote input; of a job's files, name those that you want")
        return self


class OutputSpec(Strict):
    path: InnerPath
    format: Literal["json", "yaml", "csv"] | None = None
    required: bool = True
    download_to: Location | None = None
    encoding: Encoding | None = None
    allow_existing: bool = False
    overwrite: bool = False
    temporary: bool = False
    publish_to: Annotated[Location, AfterValidator(_on_the_cluster)] | None = None
    save_as: Annotated[Location, AfterValidator(_file_name)] | None = None

    @model_validator(mode="after")
    def _saved_somewhere(self) -> Self:
        if self.save_as and not (self.publish_to or self.download_to):
            raise ValueError("save_as is a path below publish_to or download_to; give one of those too")
        given = (
            self.model_dump(exclude_defaults=True, exclude={"path", "required", "temporary"}) if self.temporary else ()
        )
        if given:
            raise ValueError(f"is temporary, so it is neither read nor kept; remove {min(given)}, or temporary")
        return self


_Inputs = tuple[Annotated[InputSpec, BeforeValidator(_short_for("source"))], ...]
_Outputs = tuple[Annotated[OutputSpec, BeforeValidator(_short_for("path"))], ...]
_Value = Annotated[Text, BeforeValidator(_scalar_text)]
_Secret = Annotated[str, AfterValidator(reference)]


class JobSpec(Strict):
    name: Annotated[Line, Field(max_length=200), AfterValidator(_name)] | None = None
    job_id: Annotated[Line, Field(max_length=400)] | None = None
    #: A hook has taken it out by now.
    job_context: Annotated[None, BeforeValidator(_no_context)] = None
    command: Text | None = None
    script: Location | None = None
    remote_script: Location | None = None
    args: Annotated[tuple[_Value, ...], BeforeValidator(_words)] = ()
    function: Any = None
    serializer: Literal["json", "pickle"] = "json"
    params: Annotated[dict[str, Any], AfterValidator(_params)] = Field(default_factory=dict)
    env: Annotated[dict[Annotated[str, AfterValidator(_variable)], _Value | None], AfterValidator(_env)] = Field(
        default_factory=dict
    )
    secrets: dict[Annotated[str, AfterValidator(_variable)], _Secret | None] = Field(default_factory=dict)
    setup: Lines = ()
    inputs: Annotated[_Inputs, BeforeValidator(as_list)] = ()
    outputs: Annotated[_Outputs, BeforeValidator(as_list)] = ()
    working_dir: Location | None = None
    scratch: Annotated[str | None, PlainValidator(_scratch)] = None
    python: Location = "python3"
    requirements: Annotated[
        tuple[_Value, ...], BeforeValidator(lambda value: () if value is None else as_list(value))
    ] = ()
    conda: Location | None = None
    source_dir: Location | None = None
    per_task: bool | None = None
    resources: ResourcesSpec = ResourcesSpec()
    after: Annotated[tuple[Line, ...], BeforeValidator(as_list)] = ()

    @model_validator(mode="after")
    def _one_payload(self) -> Self:
        given = [field for field in PAYLOAD_FIELDS if getattr(self, field) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(PAYLOAD_FIELDS)} (found {' and '.join(given) or 'none'})")
        if self.command is not None and not self.command.strip():
            raise ValueError("command is empty; write the shell text to run")
        if self.secrets and (both := [name for name, each in self.secrets.items() if each and self.env.get(name)]):
            raise ValueError(f"{both[0]} is in both env and secrets; remove one")
        if self.per_task and given[0] not in ("command", "function"):
            raise ValueError("per_task is for a command or a function; a script starts its tasks itself, as with srun")
        if self.args and given[0] in ("command", "function"):
            remedy = "write them in the command" if self.command else "give a function its arguments in params"
            raise ValueError(f"args are for a script or remote_script; {remedy}")
        return self


class PolicySpec(Strict):
    max_concurrent: PositiveInt | None = None
    retry_max: Annotated[int, Field(ge=0)] = 0
    retry_on: _Causes = RETRIED_BY_DEFAULT
    max_memory: Memory | None = None
    max_walltime: Walltime | None = None
    timeout_sec: Seconds | None = None
    stall_timeout: Seconds | None = None
    max_core_hours: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    poll_interval: Seconds = 30
    min_success_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    fail_fast: bool = False
    cleanup: Literal["never", "on_success"] = "never"
    continue_on: _Causes = ()
    max_slices: PositiveInt = 100
    warn_before: Walltime | None = None
    pack: ResourcesSpec | None = None
    max_allocations: Annotated[int, Field(gt=0, le=1000)] = 1
    idle_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(as_seconds)] = 60
