"""What a connection to LSF says."""

from airflow_hpc_provider._core.schedulers.batch.settings import BatchSettings
from airflow_hpc_provider._core.schedulers.refusals import RefusalSettings


class LsfSettings(RefusalSettings, BatchSettings):
    """A site's ``esub`` refuses jobs in words of its own, so those can be given."""
