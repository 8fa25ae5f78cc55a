"""The one list of schedulers. Every Airflow command reads it, so it imports nothing but settings."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_hpc_provider._core.model.site import Settings, Site
from airflow_hpc_provider._core.schedulers.batch.settings import LocalSettings, SlurmSettings, UniSchedulerSettings
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings
from airflow_hpc_provider._core.schedulers.clusterx.settings import ClusterxSettings
from airflow_hpc_provider._core.schedulers.gridengine.settings import GridEngineSettings
from airflow_hpc_provider._core.schedulers.htcondor.settings import HTCondorSettings
from airflow_hpc_provider._core.schedulers.lsf.settings import LsfSettings
from airflow_hpc_provider._core.schedulers.panda.settings import PandaSettings
from airflow_hpc_provider._core.schedulers.pbs.settings import PbsSettings
from airflow_hpc_provider._core.transports.settings import SshSettings

_LOGIN_NODE = {
    "hidden-fields": ["schema"],
    "relabeling": {"host": "Login node", "login": "User name"},
    "placeholders": {"host": "login.example.org; empty for this machine", "port": "22"},
}
_BOHRIUM = {
    "hidden-fields": ["schema", "login", "port"],
    "relabeling": {"host": "API host", "password": "Access key"},
    "placeholders": {"host": "open.bohrium.com"},
}
_PANDA = {
    "hidden-fields": ["schema"],
    "relabeling": {"host": "PanDA server", "login": "User name", "password": "OIDC token"},
    "placeholders": {"host": "https://panda.example.org:25443/server/panda"},
}


class Registration(NamedTuple):
    #: What its classes' names begin with.
    prefix: str
    title: str
    #: The models whose shown fields make its connection's form.
    settings: tuple[type[Settings], ...]
    #: What that form makes of Airflow's own fields.
    behaviour: dict[str, Any] = _LOGIN_NODE

    @property
    def extras(self) -> set[str]:
        models: tuple[type[Settings], ...] = (*self.settings, Site)
        fields = (field for model in models for field in model.model_fields.items())
        return {name for key, info in fields for name in getattr(info.validation_alias, "choices", [key])}


#: By connection type, which is also the name of its modules in ``hooks``, ``operators`` and the rest.
SCHEDULERS = {
    "slurm": Registration("Slurm", "Slurm", (SshSettings, SlurmSettings)),
    "pbs": Registration("Pbs", "PBS", (SshSettings, PbsSettings)),
    "lsf": Registration("Lsf", "LSF", (SshSettings, LsfSettings)),
    "unischeduler": Registration("UniScheduler", "UniScheduler", (SshSettings, UniSchedulerSettings)),
    "gridengine": Registration("GridEngine", "Grid Engine", (SshSettings, GridEngineSettings)),
    "htcondor": Registration("HTCondor", "HTCondor", (SshSettings, HTCondorSettings)),
    "local": Registration("Local", "Local processes (HPC)", (SshSettings, LocalSettings)),
    "clusterx": Registration("Clusterx", "Clusterx", (SshSettings, ClusterxSettings)),
    "bohrium": Registration("Bohrium", "Bohrium", (BohriumSettings,), _BOHRIUM),
    "panda": Registration("Panda", "PanDA", (PandaSettings,), _PANDA),
}

# Too unlike their successors for a guess by spelling.
_FORMER = {"proxy_jump": "jump_host", "app_key": "app_secret", "token_file": "oidc_file", "proxy_file": "x509_file"}


def unknown_extras(conn_type: str | None, extra: Mapping[str, Any], used_by: str | None) -> str | None:
    """Names those that nothing would read, and the remedy.

    Any scheduler may use any connection, so the extras of ``used_by`` count too; if that is not known, everyone's.
    """
    anyones = set().union(*(each.extras for each in SCHEDULERS.values()))
    known = set().union(*(SCHEDULERS[name].extras for name in (conn_type, used_by) if name in SCHEDULERS))
    allowed = known if used_by in SCHEDULERS else anyones
    # Airflow's form saves the untouched fields of every type that was chosen in it, and a check box as false.
    unknown = [
        key
        for key, value in extra.items()
        if key not in allowed and value not in (None, "", {}, []) and not (value is False and key in anyones)
    ]
    if conn_type not in SCHEDULERS:
        # The rest are another provider's business.
        unknown = [key for key in unknown if _FORMER.get(key) in allowed]
    if not unknown:
        return None
    said = []
    for key in unknown:
        close = [_FORMER[key]] if _FORMER.get(key) in allowed else difflib.get_close_matches(key.lower(), known, n=1)
        said.append(repr(key) + "".join(f" (did you mean {name!r}?)" for name in close))
    return (
        f"the unknown extra {', and '.join(said)}. Rename or remove it. "
        f"The extras are: {', '.join(sorted(known or allowed))}."
    )
