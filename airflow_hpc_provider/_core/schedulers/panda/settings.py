"""A PanDA connection's fields, and the options that it and each job can set."""

import getpass
import re
from collections.abc import Mapping
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt

from airflow_hpc_provider._core.model.field_types import Line, Lines, Seconds, Text
from airflow_hpc_provider._core.model.site import Endpoint, FromListing, Settings, shown
from airflow_hpc_provider._core.model.validation import Strict, validated
from airflow_hpc_provider._core.staging.layout import safe_name
from airflow_hpc_provider.exceptions import InvalidStage

# The AID2E runner's names for what every scheduler here spells in one way.
_RENAMED = {
    "max_walltime": "resources.walltime",
    "core_count": "resources.cpus",
    "total_memory": "resources.memory",
    "queue": "resources.queue",
    "source_dir": "the job's source_dir",
    "job_dir": "the job's working_dir",
}


def _prefix(value: str) -> str:
    if not re.fullmatch(r"user\.[A-Za-z0-9._-]{1,59}", value):
        raise ValueError("must be user. and up to 59 letters, digits, dots, dashes or underscores")
    return value


def _patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(rf"{pattern!r} is not a regular expression ({error}); for *.log write .*\.log") from None
    return patterns


def _one_text(value: object) -> object:
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else value


_Prefix = Annotated[str, AfterValidator(_prefix)]
_Script = Annotated[Text, BeforeValidator(_one_text), FromListing]


class _Shared(BaseModel):
    name: _Prefix | None = shown(None, "Name prefix", "Begins all names. Default: user.<user name>.airflow")
    cloud: Line | None = shown(None, "Cloud", "The PanDA cloud")
    site: Line | None = None
    working_group: Line | None = shown(None, "Working group", "The tasks' working group")
    task_type: Line | None = None
    processing_type: Line | None = None
    priority: PositiveInt | None = shown(None, "Priority", "The tasks' priority")
    init_env: _Script | None = shown(None, "Initial environment", "Runs before each grid job", format="multiline")
    post_script: _Script | None = None
    source_dir_parent_level: Annotated[int, Field(ge=0)] | None = shown(
        None, "Source levels", "With no source_dir, ship the folder this many levels above the function's"
    )
    exclude_source_files: Annotated[Lines, AfterValidator(_patterns)] = ()
    enable_separate_log: bool = True
    pickle_params: bool = False


class Options(_Shared, Strict):
    """A job's ``resources.options``, on top of the connection's extras of the same names."""


class PandaSettings(_Shared, Settings):
    vo: Line | None = shown(None, "VO", "What PANDA_AUTH_VO would be. Needed with a token")
    task_vo: Line | None = shown(None, "Task VO", "The tasks' own VO. Default wlcg")
    oidc_file: Line | None = shown(None, "Token file", "Instead of a token: the path of one that is kept fresh")
    x509_file: Line | None = shown(None, "X.509 proxy", "Instead of a token: the path of a proxy")
    ca_path: Line | None = shown(None, "Authorities", "A PEM file or folder. Default: /etc/grid-security/certificates")
    cache_url: Line | None = shown(None, "Sandbox cache", "What PANDACACHE_URL would be. Default: the PanDA server")
    behind_load_balancer: bool = shown(False, "Behind a load balancer", "Its servers share one sandbox cache")
    idds_url: Line | None = shown(None, "iDDS server", "What IDDS_HOST would be. Default: the one that PanDA relays to")
    queue: Line | None = shown(None, "Queue", "The PanDA queue, for jobs that set no resources.queue")
    command_jobs: Literal["grid", "local"] = shown("grid", "Command jobs", "local runs them on the worker")
    request_timeout: Seconds = shown(120, "Request timeout", "How long to wait for each reply")
    # For command jobs that run on the worker, as on a ``local`` connection.
    work_dir: Line | None = None
    cpus: PositiveInt | None = shown(None, "CPUs", "How many the command jobs on the worker may use. Default: all")


class Connection:
    """Validated, with no I/O."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.extras = extras = endpoint.settings(PandaSettings)
        self.token = (endpoint.password or "").strip() or None
        self._login = endpoint.login
        what = f"Connection {endpoint.conn_id!r}"
        if not endpoint.host:
            raise InvalidStage(f"{what} has no host. Set the PanDA server, as in https://panda.example.org:25443.")
        self.url = _server_url(endpoint.host, endpoint.port, what)
        self.cache_url = _server_url(extras.cache_url, None, what) if extras.cache_url else self.url
        self.host = urlsplit(self.url).netloc
        given = [self.token, extras.oidc_file, extras.x509_file]
        if sum(each is not None for each in given) != 1:
            raise InvalidStage(f"{what} needs exactly one of: an OIDC token as its password, oidc_file, x509_file.")
        if not extras.x509_file and not extras.vo:
            raise InvalidStage(f"{what} has a token but no vo. Set it to what PANDA_AUTH_VO would be.")
        self._defaults = extras.model_dump(include=set(_Shared.model_fields), exclude_defaults=True)

    def options(self, given: Mapping[str, object]) -> Options:
        for key in given.keys() & _RENAMED.keys():
            raise InvalidStage(f"resources.options has {key}. Set {_RENAMED[key]} instead.")
        return validated(Options, {**self._defaults, **given}, "resources.options")

    def prefix(self, options: Options) -> str:
        return options.name or f"user.{plain(self._login or _local_user(), 32)}.airflow"


def plain(text: str, limit: int) -> str:
    """iDDS pastes names unquoted into a shell line and a URL."""
    return safe_name(text, limit) or "x"


def _local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container can run under an id that has no name.
        return "unknown"


def _server_url(host: str, port: int | None, what: str) -> str:
    try:
        parts = urlsplit(host if "://" in host else f"https://{host}")
        address = f"{parts.netloc}:{port}" if port and not parts.port else parts.netloc
    except ValueError as error:
        raise InvalidStage(f"{what} has an address that is not a URL: {error}.") from None
    if parts.scheme != "https" or not parts.hostname or parts.username:
        raise InvalidStage(f"{what} must name its servers as https://host:port, since credentials are sent to them.")
    return f"https://{address}{parts.path.rstrip('/') or '/server/panda'}"
