"""What a connection to a command-line scheduler says."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from airflow_hpc_provider._core.model.field_types import Line, Text
from airflow_hpc_provider._core.model.site import FromJson, shown
from airflow_hpc_provider._core.schedulers.refusals import RefusalSettings
from airflow_hpc_provider._core.transports.settings import TransportSettings


class BatchSettings(TransportSettings):
    login_shell: bool = shown(True, "Login shell", "Give commands and jobs the environment of your login")
    work_dir: Line = shown("~/.airflow-hpc", "Work folder", "Where stage folders go; the nodes must see it")
    commands: Annotated[dict[str, Line], FromJson] = shown({}, "Commands", 'Other paths for them: {"name": "/path"}')
    arrays: bool = shown(True, "Arrays", "Send like jobs as one array")


def _rest_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(?:/[^\s?#]*)?", text := text.strip()) or not urlsplit(text).hostname:
        raise ValueError("must be an http(s) URL with no credentials or query, such as https://slurm.example.org:6820")
    # The version is ours to agree on.
    return re.sub(r"/slurm/v0\.0\.\d+$", "", text.rstrip("/"))


class SlurmSettings(BatchSettings):
    cluster: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = shown(None, "Cluster", "For --clusters")
    rest_url: Annotated[str, AfterValidator(_rest_url)] | None = shown(
        None, "REST API", "slurmrestd's address, to use in place of Slurm's commands. The password is then the token"
    )
    token_command: Text | None = shown(None, "Token command", "Runs on Airflow's side, and prints a token for the API")

    @model_validator(mode="after")
    def _fits_the_api(self) -> Self:
        if self.token_command and not self.rest_url:
            raise ValueError("token_command needs rest_url")
        if self.rest_url and (self.cluster or self.commands):
            raise ValueError("with rest_url, cluster and commands cannot be used; give that cluster's own rest_url")
        return self


class LocalSettings(BatchSettings):
    cpus: PositiveInt | None = shown(None, "CPUs", "How many the jobs may use together. Default: all")


class UniSchedulerSettings(RefusalSettings, BatchSettings):
    max_array_size: PositiveInt | None = shown(None, "Largest array", "Default: 5000 from version 6.2, else 1")
    gpus_per_host: bool = shown(True, "GPUs count for each host", "false if -gpgpu counts for the whole job")
    header_template: Line | None = shown(None, "Header template", "A file on the workers that begins each job's script")
