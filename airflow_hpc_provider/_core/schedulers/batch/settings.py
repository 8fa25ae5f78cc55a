"""What a connection to a command-line scheduler says."""

from typing import Annotated

from pydantic import Field, PositiveInt

from airflow_hpc_provider._core.model.site import FromJson, shown
from airflow_hpc_provider._core.model.specs import Line
from airflow_hpc_provider._core.schedulers.refusals import RefusalSettings
from airflow_hpc_provider._core.transports.settings import TransportSettings


class BatchSettings(TransportSettings):
    login_shell: bool = shown(True, "Login shell", "Give commands and jobs the environment of your login")
    work_dir: Line = shown("~/.airflow-hpc", "Work folder", "Where stage folders go; the nodes must see it")
    commands: Annotated[dict[str, Line], FromJson] = shown({}, "Commands", 'Other paths for them: {"name": "/path"}')
    arrays: bool = shown(True, "Arrays", "Send like jobs as one array")


class SlurmSettings(BatchSettings):
    cluster: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = shown(None, "Cluster", "For --clusters")


class LocalSettings(BatchSettings):
    cpus: PositiveInt | None = shown(None, "CPUs", "How many the jobs may use together. Default: all")


class UniSchedulerSettings(RefusalSettings, BatchSettings):
    max_array_size: PositiveInt | None = shown(None, "Largest array", "Default: 5000 from version 6.2, else 1")
    gpus_per_host: bool = shown(True, "GPUs count for each host", "false if -gpgpu counts for the whole job")
    header_template: Line | None = shown(None, "Header template", "A file on the workers that begins each job's script")
