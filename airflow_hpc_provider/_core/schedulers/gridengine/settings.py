"""What a connection to Grid Engine says. Each site names its own resources."""

from typing import Annotated

from pydantic import Field

from airflow_hpc_provider._core.model.site import shown
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings

_Name = Annotated[str, Field(pattern=r"^[\w.*+-]+$")]


class GridEngineSettings(BatchSettings):
    parallel_environment: _Name = shown("smp", "Parallel environment", "For jobs with several CPUs on one host")
    memory_resource: _Name = shown("h_vmem", "Memory resource", "Such as h_vmem, h_rss, mem_free or m_mem_free")
    memory_per_slot: bool = shown(True, "Memory counts for each slot", "false if it counts for the whole job")
    gpu_resource: _Name = shown("gpu", "GPU resource", "The resource by which the site hands out GPUs")
