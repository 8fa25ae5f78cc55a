"""Which backend a try has."""

from airflow_hpc_provider._core.engine.backends.base import Backend
from airflow_hpc_provider._core.engine.backends.direct import Direct
from airflow_hpc_provider._core.engine.backends.packed import Packed
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.schedulers.base import Scheduler


def backend_for(scheduler: Scheduler, ledger: Ledger) -> Backend:
    return Packed(scheduler, ledger, ledger.rules.pack) if ledger.rules.pack else Direct(scheduler, ledger)
