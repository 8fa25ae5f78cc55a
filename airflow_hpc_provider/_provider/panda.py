"""The form of a ``panda`` connection."""

from airflow_hpc_provider._provider.forms import SITE_FIELDS, Form, field

_FIELDS = {
    "vo": field("VO", "What PANDA_AUTH_VO would be. Needed with a token"),
    "token_file": field("Token file", "Instead of a token: the path of one that is kept fresh"),
    "proxy_file": field("X.509 proxy", "Instead of a token: the path of a proxy, on every worker and triggerer"),
    "ca_path": field("Authorities", "A PEM file or hashed folder. Default: /etc/grid-security/certificates"),
    "name": field("Name prefix", "Begins all names. Default: user.<user name>.airflow"),
    "cloud": field("Cloud", "The PanDA cloud"),
    "queue": field("Queue", "The PanDA queue, for jobs that set no resources.queue"),
    "working_group": field("Working group", "The tasks' working group"),
    "task_vo": field("Task VO", "The tasks' own VO. Default wlcg"),
    "init_env": field("Initial environment", "Shell lines to run before each grid job", format="multiline"),
    "command_jobs": field("Command jobs", "grid, or local to run commands and scripts on the worker. Default grid"),
    "cache_url": field("Sandbox cache", "What PANDACACHE_URL would be. Default: the PanDA server"),
    "idds_url": field("iDDS server", "What IDDS_HOST would be. Default: the one that PanDA relays to"),
    "request_timeout": field("Request timeout", "Seconds to wait for each reply. Default 120", "number"),
    **SITE_FIELDS,
}

_BEHAVIOUR = {
    "hidden-fields": ["schema"],
    "relabeling": {"host": "PanDA server", "login": "User name", "password": "OIDC token"},
    "placeholders": {"host": "https://panda.example.org:25443/server/panda"},
}

FORM = Form("panda", "Panda", "PanDA", _FIELDS, _BEHAVIOUR)
