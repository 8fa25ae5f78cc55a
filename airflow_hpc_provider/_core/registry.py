"""The one list of schedulers. Every Airflow command reads it, so it imports nothing but settings."""

from typing import Any, NamedTuple

from airflow_hpc_provider._core.model.site import Settings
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
