"""A ``bohrium`` connection."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from airflow_hpc_provider._core.model.field_types import Line, Memory, Seconds
from airflow_hpc_provider._core.model.site import Endpoint, Settings, shown
from airflow_hpc_provider.exceptions import InvalidStage

HOST = "open.bohrium.com"
OLDER_HOST = "openapi.dp.tech"
JOB_PAGE = "https://bohrium.dp.tech/jobs/detail/{id}"

_KEY = re.compile(r"[!-~]+")


def base_url(address: str, scheme: str | None = None, port: int | None = None) -> str:
    """A host, or a URL, as the start of other URLs."""
    try:
        parts = urlsplit(address if "://" in address else f"{scheme or 'https'}://{address}")
        place = f"{parts.netloc}:{port}" if port and parts.port is None else parts.netloc
    except ValueError:
        raise ValueError("is not a host or a URL") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[@?#\s]", address):
        raise ValueError("must be a host, or an http(s) URL with no credentials or query")
    return f"{parts.scheme}://{place}{parts.path.rstrip('/')}"


def _key(value: str) -> str:
    if not _KEY.fullmatch(value.strip()):
        raise ValueError("must be one word of plain ASCII; paste it again")
    return value.strip()


def _local(value: str) -> str:
    if "://" in value:
        raise ValueError("must be a folder on the worker; give an output a download_to to send it to a URL")
    return value


def _names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


MachineTypes = Annotated[tuple[Line, ...], BeforeValidator(_names)]
_Url = Annotated[str, AfterValidator(base_url)]
_Folder = Annotated[Line, AfterValidator(_local)]


class BohriumSettings(Settings):
    project_id: PositiveInt | None = shown(None, "Project", "The project that pays, unless a job has an account")
    image: Line | None = shown(None, "Image", "The full address of the image for jobs that name none")
    machine_type: MachineTypes = shown((), "Machine type", "Such as c2_m4_cpu. Of several, the first that fits")
    platform: Line = shown("ali", "Platform", "Whose machines to use")

    api_version: Literal["v1", "v4"] | None = shown(None, "API version", "Default: v1 on openapi.dp.tech, else v4")
    sandbox: bool = shown(False, "Sandbox", "Use the sandbox's job routes")
    app_secret: Annotated[str, AfterValidator(_key)] | None = shown(None, "App key", "For an app", format="password")
    storage_url: _Url = shown("https://tiefblue.dp.tech", "Storage host", "For when Bohrium names none")
    request_timeout: Seconds = shown(60, "Request timeout", "How long a silence ends a request")
    parallel_requests: Annotated[int, Field(ge=1, le=64)] = shown(8, "Parallel requests", "For one stage")
    part_size: Memory = shown(50 * 1024**2, "Upload part size", "A larger upload goes in parts", kind="size")

    grouped: bool = shown(True, "Job groups", "Put a stage's jobs in a group, and poll that")
    output_log: bool = shown(True, "Live log", "Read running jobs' output")
    results_dir: _Folder = shown("~/.airflow-hpc/bohrium", "Results folder", "Where the worker unpacks results")
    keep_archive: bool = shown(True, "Keep archives", "Keep each job's result zip")
    max_result_size: Memory = shown(100 * 1024**3, "Largest result", "Of one job, packed or unpacked", kind="size")


def address_of(endpoint: Endpoint) -> str:
    try:
        return base_url(endpoint.host or HOST, endpoint.schema, endpoint.port).removesuffix("/openapi")
    except ValueError as error:
        raise InvalidStage(f"The host of connection {endpoint.conn_id!r} {error}.") from None


def access_key_of(endpoint: Endpoint) -> str:
    if not endpoint.password:
        raise InvalidStage(f"Connection {endpoint.conn_id!r} has no access key. Put your Bohrium key in its password.")
    try:
        return _key(endpoint.password)
    except ValueError as error:
        raise InvalidStage(f"The access key of connection {endpoint.conn_id!r} {error}.") from None
