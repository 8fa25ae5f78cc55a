"""The parts that connection forms share."""

from typing import Any, NamedTuple


class Form(NamedTuple):
    conn_type: str
    #: What its classes' names begin with.
    prefix: str
    title: str
    fields: dict[str, Any]
    behaviour: dict[str, Any]


def field(label: str, description: str, kind: str = "string", **schema: Any) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


SITE_FIELDS = {
    "job_defaults": field(
        "Job defaults", 'JSON that every job starts from: {"resources": {"account": "a1"}}', "object"
    ),
    "min_poll_interval": field(
        "Minimum poll interval", "Seconds between scheduler queries, at least. Default 2", "number"
    ),
    "outage_limit": field("Outage limit", "Seconds for which an outage is waited out. Default 86400", "number"),
    "grace_period": field("Grace period", "Seconds to wait for evidence that shows late. Default 60", "number"),
    "max_submitted": field("Most submitted jobs", "The site's cap on your queued and running jobs", "integer"),
    "job_url": field("Job page", "A link to each job's own page, with {id} for the scheduler's id"),
}

TRANSPORT_FIELDS = {
    "transport": field("Transport", "ssh, openssh or local. Default: ssh, or local with no host"),
    "key_file": field("Key file", "The path of a private key, on every worker and triggerer"),
    "private_key_passphrase": field("Key passphrase", "For an encrypted key", format="password"),
    "host_key": field("Host key", "The login node's public key. Default: look in ~/.ssh/known_hosts"),
    "known_hosts": field("Known hosts", "Another file than ~/.ssh/known_hosts; jump hosts are checked in it"),
    "proxy_jump": field("Jump host", "[user@]host[:port], as for ssh -J"),
    "login_setup": field("Login setup", "Shell lines to run before the scheduler's commands", format="multiline"),
}

BATCH_FIELDS = {
    **TRANSPORT_FIELDS,
    "work_dir": field("Work folder", "Where stage folders go; the nodes must see it. Default ~/.airflow-hpc"),
    "commands": field("Commands", 'Other paths for the scheduler\'s commands: {"name": "/path"}', "object"),
    "login_shell": field("Login shell", "true or false: use your login's environment. Default true"),
    "arrays": field("Arrays", "true or false: send like jobs as one array. Default true"),
    **SITE_FIELDS,
}

LOGIN_NODE = {
    "hidden-fields": ["schema"],
    "relabeling": {"host": "Login node", "login": "User name"},
    "placeholders": {"host": "login.example.org; empty for this machine", "port": "22"},
}
