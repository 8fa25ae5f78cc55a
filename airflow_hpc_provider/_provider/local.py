"""The form of a ``local`` connection."""

from airflow_hpc_provider._provider.forms import BATCH_FIELDS, LOGIN_NODE, Form, field

_FIELDS = {
    **BATCH_FIELDS,
    "cpus": field("CPUs", "How many the jobs may use together. Default: all", "integer"),
}

FORM = Form("local", "Local", "Local processes (HPC)", _FIELDS, LOGIN_NODE)
