"""The form of a ``bohrium`` connection."""

from airflow_hpc_provider._provider.forms import SITE_FIELDS, Form, field

_FIELDS = {
    "project_id": field("Project", "The number of the project that pays, unless a job has an account", "integer"),
    "image": field("Image", "The full address of the image for jobs that name none"),
    "machine_type": field("Machine type", "Such as c2_m4_cpu. Of several, with commas between, the first that fits"),
    "platform": field("Platform", "Default ali"),
    "api_version": field("API version", "v4 or v1. Default: v1 on openapi.dp.tech, otherwise v4"),
    "sandbox": field("Sandbox", "Use the sandbox's job routes", "boolean"),
    "app_key": field("App key", "Only for a Bohrium app", format="password"),
    "storage_url": field("Storage host", "For when Bohrium names none. Default https://tiefblue.dp.tech"),
    "results_dir": field("Results folder", "Where the worker unpacks results. Default ~/.airflow-hpc/bohrium"),
    "max_result_size": field("Largest result", "Of one job, packed or unpacked. Default 100GB"),
    "part_size": field("Upload part size", "A larger upload goes in parts of this size. Default 50MB"),
    "request_timeout": field("Request timeout", "Seconds of silence that end a request. Default 60", "number"),
    "parallel_requests": field("Parallel requests", "For one stage. Default 8", "integer"),
    # Text, because a check box that is unset would show as off.
    "keep_archive": field("Keep archives", "true or false: keep each job's result zip. Default true"),
    "output_log": field("Live log", "true or false: read running jobs' output. Default true"),
    "grouped": field("Job groups", "true or false: put a stage's jobs in a group, and poll that. Default true"),
    **SITE_FIELDS,
}
_BEHAVIOUR = {
    "hidden-fields": ["schema", "login", "port"],
    "relabeling": {"host": "API host", "password": "Access key"},
    "placeholders": {"host": "open.bohrium.com"},
}

FORM = Form("bohrium", "Bohrium", "Bohrium", _FIELDS, _BEHAVIOUR)
