"""A ``clusterx`` connection."""

from typing import Annotated

from pydantic import Field, PositiveInt

from airflow_hpc_provider._core.model.field_types import Line, Seconds
from airflow_hpc_provider._core.model.site import shown
from airflow_hpc_provider._core.schedulers.refusals import RefusalSettings
from airflow_hpc_provider._core.transports.settings import TransportSettings

_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class ClusterxSettings(RefusalSettings, TransportSettings):
    python: Line = shown("python3", "Python", "An interpreter on that host with your site's clusterx")
    work_dir: Line | None = shown(None, "Shared folder", "One that jobs see under the same path. Outputs need it")
    call_timeout: Seconds = shown(60, "Call timeout", "How long one call of clusterx may take")
    keep_proxy: bool = shown(False, "Keep proxy variables", "They break clusterx's calls at most sites")
    list_size: PositiveInt = shown(100, "Listing size", "How many jobs to fetch in one listing, at least")
    lookup_tries: PositiveInt = shown(6, "Lookup tries", "How often to look for a job after a submit error")
    lookup_interval: Seconds = shown(5, "Lookup interval", "The time between those looks")
    log_delay: Seconds = shown(10, "Log delay", "How long the end of a job's log is awaited")
    max_name_length: Annotated[int, Field(ge=24)] | None = shown(None, "Longest job name", "Default 50; 32 on ssp")
    rank_variable: _Variable | None = shown(None, "Rank variable", "Default NODE_RANK, MLP_ROLE_INDEX or RANK")
