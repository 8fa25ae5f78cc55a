"""A ``bohrium`` connection."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from airflow_hpc_provider._core.model.site import Endpoint, Settings
from airflow_hpc_provider._core.model.specs import Line, Memory, Seconds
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


class BohriumSettings(Settings):
    project_id: PositiveInt | None = None
    image: Line | None = None
    machine_type: MachineTypes = ()
    platform: Line = "ali"

    api_version: Literal["v1", "v4"] | None = None
    sandbox: bool = False
    app_key: Annotated[str, AfterValidator(_key)] | None = Field(default=None, repr=False)
    storage_url: Annotated[str, AfterValidator(base_url)] = "https://tiefblue.dp.tech"
    request_timeout: Seconds = 60
    parallel_requests: Annotated[int, Field(ge=1, le=64)] = 8
    part_size: Memory = 50 * 1024**2

    grouped: bool = True
    output_log: bool = True
    results_dir: Annotated[Line, AfterValidator(_local)] = "~/.airflow-hpc/bohrium"
    keep_archive: bool = True
    max_result_size: Memory = 100 * 1024**3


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
