"""The form of a ``clusterx`` connection."""

from airflow_hpc_provider._provider.forms import LOGIN_NODE, SITE_FIELDS, TRANSPORT_FIELDS, Form, field
from airflow_hpc_provider._provider.refusals import REFUSAL_FIELDS

_FIELDS = {
    **TRANSPORT_FIELDS,
    "python": field("Python", "An interpreter on that host with your site's clusterx. Default python3"),
    "work_dir": field("Shared folder", "A folder that jobs see under the same path. Without it, there are no outputs"),
    **SITE_FIELDS,
    "call_timeout": field("Call timeout", "Seconds for one call of clusterx. Default 60", "number"),
    "keep_proxy": field("Keep proxy variables", "They break clusterx's calls at most sites", "boolean"),
    "list_size": field("Listing size", "How many jobs to fetch in one listing, at least. Default 100", "integer"),
    "lookup_tries": field("Lookup tries", "How often to look for a job after a submit error. Default 6", "integer"),
    "lookup_interval": field("Lookup interval", "Seconds between those looks. Default 5", "number"),
    "log_delay": field("Log delay", "Seconds for which the end of a job's log is awaited. Default 10", "number"),
    "max_name_length": field("Longest job name", "Default 50", "integer"),
    "rank_variable": field("Rank variable", "Numbers a job's nodes. Default NODE_RANK, MLP_ROLE_INDEX or RANK"),
    **REFUSAL_FIELDS,
}

FORM = Form("clusterx", "Clusterx", "Clusterx", _FIELDS, LOGIN_NODE)
