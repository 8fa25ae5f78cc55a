"""A trigger that always crashes. Airflow's components import this folder as they start.

That also spares each forked worker and DAG parser the import of the provider, which is most of its work.
"""

from airflow_hpc_provider.operators.slurm import SlurmOperator
from airflow_hpc_provider.triggers.slurm import SlurmTrigger


class CrashingTrigger(SlurmTrigger):
    async def _watch(self, ledger):
        raise RuntimeError("this trigger is broken")


class CrashingOperator(SlurmOperator):
    trigger_class = CrashingTrigger
