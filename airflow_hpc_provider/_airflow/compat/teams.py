"""With ``[core] multi_team``, DAGs belong to teams, and each team has connections and variables of its own."""

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any

from airflow.configuration import conf
from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.team import Team
from airflow.models.variable import Variable
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.execution_time.context import _preset_connections
from sqlalchemy import select

from airflow_hpc_provider._airflow.compat.database import in_pieces, new_session

_team: ContextVar[str | None] = ContextVar("team", default=None)


def are_on() -> bool:
    return conf.getboolean("core", "multi_team")


def names() -> list[str]:
    if not are_on():
        return []
    with new_session() as session:
        return sorted(session.scalars(select(Team.name)))


def of_dags(dag_ids: Collection[str]) -> dict[str, str | None]:
    """Leaves out the DAGs that have none."""
    found: dict[str, str | None] = {}
    for some in in_pieces(dag_ids) if are_on() else ():
        found |= DagModel.get_dag_id_to_team_name_mapping(some)
    return found


@contextlib.contextmanager
def acting_for(team: str | None) -> Iterator[None]:
    """Outside a task, hooks then find the connections that the team's tasks find."""
    connections, name = _preset_connections.set(_Connections(team) if team else None), _team.set(team)
    try:
        yield
    finally:
        _preset_connections.reset(connections)
        _team.reset(name)


def variable(key: str) -> Any:
    """As the tasks of the team that we are acting for find it."""
    return Variable.get(key, team_name=_team.get())


class _Connections(dict[str, Any]):
    def __init__(self, team: str) -> None:
        self._team = team

    def __contains__(self, conn_id: object) -> bool:
        with contextlib.suppress(AirflowNotFoundException):
            self[str(conn_id)] = Connection.get_connection_from_secrets(str(conn_id), team_name=self._team)
            return True
        return False
