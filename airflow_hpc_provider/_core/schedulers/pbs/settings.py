"""What a connection to PBS says."""

from airflow_hpc_provider._core.model.site import shown
from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.schedulers.refusals import RefusalSettings


class PbsSettings(RefusalSettings, BatchSettings):
    torque: bool = shown(False, "Torque", "true for Torque; false for OpenPBS and PBS Professional")
    throttles: bool = shown(True, "Array throttles", "false if PBS does not know max_run_subjobs")
