"""The form of a ``slurm`` connection."""

from airflow_hpc_provider._provider.forms import BATCH_FIELDS, LOGIN_NODE, Form

FORM = Form("slurm", "Slurm", "Slurm", BATCH_FIELDS, LOGIN_NODE)
