"""The form of a ``slurm`` connection."""

from airflow_hpc_provider._provider.forms import BATCH_FIELDS, LOGIN_NODE, Form, field

_FIELDS = {**BATCH_FIELDS, "cluster": field("Cluster", "For --clusters. Default: the login node's own")}

FORM = Form("slurm", "Slurm", "Slurm", _FIELDS, LOGIN_NODE)
