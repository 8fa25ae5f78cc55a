"""Calls Slurm's programs on the right cluster, whatever the user's own defaults."""

from collections.abc import Callable
from typing import NamedTuple

from airflow_hpc_provider._core.transports.shell import quote

# Those defaults would filter or reshape the replies, and squeue cuts long lists of elements short.
_PLAIN = (
    'unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}" "${!SINFO_@}"; export SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0'
)
_FOR_SBATCH = "unset SBATCH_WAIT SBATCH_ARRAY_INX SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT"


class Commands(NamedTuple):
    program: Callable[[str], str]
    #: The connection's.
    cluster: str | None

    def run(self, name: str, cluster: str | None = None) -> str:
        """The start of a command. With no ``cluster``, it is for the one that jobs go to unless they name another."""
        cluster = self.cluster if cluster is None else cluster
        usual = '${SBATCH_CLUSTERS:+"--clusters=${SBATCH_CLUSTERS%%,*}"}'
        where = usual if cluster is None else cluster and quote(f"--clusters={cluster}")
        return f"{_FOR_SBATCH if name == 'sbatch' else _PLAIN}; {self.program(name)} {where}"
