"""What a connection to HTCondor says."""

from airflow_hpc_provider._core.model.site import shown
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings


class HTCondorSettings(BatchSettings):
    shared_folder: bool = shown(True, "Nodes see the work folder", "false to send each job's files with it")
