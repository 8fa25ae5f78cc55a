"""Tells the stages that this Airflow began from those that came with a copy of another's database.

All that is in a database is copied with it. So a deployment is known by its database's address and server, and by its
``base_url``. Each one that uses a database leaves a Variable there, which says when it began to.
"""

import contextlib
import hashlib
import json
import time

from airflow.sdk import Variable

from airflow_hpc_provider._airflow.compat import cli_process, database, variables
from airflow_hpc_provider.exceptions import HpcError

_PREFIX = "hpc_deployment_"
_DESCRIPTION = "When this Airflow began to use this database. It cancels no HPC job from before then by itself."


def register(now: float) -> float:
    """When this deployment began to use its database, which is ``now`` if it has not said so yet."""
    name = _own_name()
    if name not in (rows := variables.read([name])):
        with contextlib.suppress(HpcError):
            variables.add(name, str(now), _DESCRIPTION)
        rows = variables.read([name])
    return float(rows[name].text) if name in rows else now


def inherited_until() -> float:
    """For a command: the time until which another deployment had this database, or zero. Changes nothing."""
    times = {name: float(row.text) for name, row in variables.read(variables.names(_PREFIX)).items()}
    own = times.pop(_own_name(), time.time())
    return own if any(other < own for other in times.values()) else 0


def inherited_until_for_task() -> float:
    """A task cannot know the database's address. The newest deployment is taken to be its own."""
    times = [float(Variable.get(name)) for name in Variable.keys(_PREFIX)]
    return max(times) if len(times) > 1 else 0


def _own_name() -> str:
    return _PREFIX + hashlib.sha256(json.dumps([database.identity(), cli_process.base_url()]).encode()).hexdigest()[:16]
