"""The form of a ``unischeduler`` connection."""

from airflow_hpc_provider._provider.forms import BATCH_FIELDS, LOGIN_NODE, Form, field
from airflow_hpc_provider._provider.refusals import REFUSAL_FIELDS

_FIELDS = {
    **BATCH_FIELDS,
    "max_array_size": field("Largest array", "1 for no arrays. Default: 5000 from version 6.2, else 1", "integer"),
    # Text, since a checkbox that is left alone would be saved as false.
    "gpus_per_host": field("GPUs count for each host", "false if -gpgpu counts for the whole job. Default true"),
    **REFUSAL_FIELDS,
}

FORM = Form("unischeduler", "UniScheduler", "UniScheduler", _FIELDS, LOGIN_NODE)
